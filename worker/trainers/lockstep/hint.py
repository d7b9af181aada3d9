"""What `fedloom run --check` says of `client.lockstep`."""

import math
from collections.abc import Sequence

from fedloom.plan import LOCKSTEP_GROUP, Plan
from fedloom.refusals.check import first_refusal, setup_of
from fedloom.task import overrides
from fedloom.worker.executor import Executor
from fedloom.worker.job import Workload
from fedloom.worker.trainers.lockstep import rehearsal, shared
from fedloom.worker.trainers.serial import needs_only_mean_delta

#: With fewer clients in a pass, vmap costs about what it saves.
_WORTHWHILE = 4


def _clients_in_a_pass(sizes: Sequence[int], batch_size: int) -> float:
    """On average over an epoch. Full batches share a pass, and a short one does with those of equal clients."""
    passes = max(sizes) // batch_size + len({size for size in sizes if size % batch_size})
    return sum(math.ceil(size / batch_size) for size in sizes) / passes


def _could_be_tried(workload: Workload, plan: Plan, group: int) -> bool:
    """For a job without lockstep: whether it may have it, and has a chance to gain."""
    # A collate() of the task's own is likely to pad each batch to another shape.
    if group < _WORTHWHILE or overrides(workload.task, "collate"):
        return False
    in_lockstep = plan.job.replace({"client.lockstep": True})
    return first_refusal(setup_of(in_lockstep, plan.algorithm, workload.task)) is None


def hint(executor: Executor, plan: Plan, sizes: Sequence[int]) -> str | None:
    """For the plan's job, given some clients' `sizes`. None if the key is neither set nor likely to help."""
    job = plan.job
    workload = executor.workload
    context = executor.trainer.context
    sizes = [size for size in sizes if size]
    group = min(job.cohort_size(len(workload.ids)), job.cluster.group_size or LOCKSTEP_GROUP)
    if not (plan.in_lockstep or _could_be_tried(workload, plan, group)):
        return None

    reason, widths, may_share = rehearsal.examine(workload, context)
    sharing = may_share and needs_only_mean_delta(plan, executor.model) and shared.may_share(context, 1)
    one_step = job.client.epochs == 1 and max(sizes) <= job.client.batch_size
    width = widths.shared if sharing and one_step else widths.stacked
    together = 1 if reason else _clients_in_a_pass(sizes[: min(group, width)], job.client.batch_size)
    if together >= _WORTHWHILE:
        advice = "" if plan.in_lockstep else ". Try client.lockstep=true"
        return f"likely to help, with about {together:.0f} clients in a pass{advice}"
    if not plan.in_lockstep:
        return None
    if width < _WORTHWHILE:
        return "unlikely to help, since the model and its batches are large"
    if group < _WORTHWHILE:
        return "unlikely to help, since its groups are small"
    return "unlikely to help, since few clients' batches have one size"
