"""What `fedloom run --check` says of `client.lockstep`."""

from collections.abc import Sequence

from fedloom.plan import LOCKSTEP_GROUP, Plan
from fedloom.worker.executor import Executor
from fedloom.worker.trainers.lockstep import choice, rehearsal, shared
from fedloom.worker.trainers.serial import needs_only_mean_delta

#: With fewer clients in a pass, vmap costs about what it saves.
_WORTHWHILE = 4


def hint(executor: Executor, plan: Plan, sizes: Sequence[int]) -> str | None:
    """For the plan's job, given some clients' `sizes`. Under `auto`, the plan takes the choice that a run would."""
    if plan.in_lockstep:
        return _if_insisting(executor, plan, [size for size in sizes if size])
    if not plan.chooses_lockstep:
        return None
    found = choice.choose(executor.workload, plan, executor.trainer.context)
    plan.choose_width([found.width])
    if found.width == 0:
        return None
    if reason := found.reason or plan.why_not_lockstep():
        return f"off, since {reason}"
    return f"on, with up to {plan.batch_size or found.width} clients in a group"


def _if_insisting(executor: Executor, plan: Plan, sizes: Sequence[int]) -> str:
    job = plan.job
    workload = executor.workload
    context = executor.trainer.context
    group = min(job.cohort_size(len(workload.ids)), plan.batch_size or LOCKSTEP_GROUP)
    reason, widths, may_share = rehearsal.examine(workload, context)
    sharing = may_share and needs_only_mean_delta(plan, executor.model) and shared.may_share(context, 1)
    one_step = job.client.epochs == 1 and max(sizes) <= job.client.batch_size
    width = widths.shared if sharing and one_step else widths.stacked
    together = 1 if reason else choice.clients_in_a_pass(sizes[: min(group, width)], job.client.batch_size)
    if together >= _WORTHWHILE:
        return f"likely to help, with about {together:.0f} clients in a pass"
    if width < _WORTHWHILE:
        return "unlikely to help, since the model and its batches are large"
    if group < _WORTHWHILE:
        return "unlikely to help, since its groups are small"
    return "unlikely to help, since few clients' batches have one size"
