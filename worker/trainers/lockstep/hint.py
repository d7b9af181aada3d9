"""What `fedloom run --check` says of `client.lockstep`."""

import math
from collections.abc import Sequence

from fedloom.plan import LOCKSTEP_GROUP, Plan
from fedloom.refusals.check import first_refusal, setup_of
from fedloom.task import overrides
from fedloom.worker.executor import Executor
from fedloom.worker.trainers.lockstep import rehearsal, shared
from fedloom.worker.trainers.serial import needs_only_mean_delta

#: With fewer clients in a pass, vmap costs about what it saves.
_WORTHWHILE = 4


def _clients_in_a_pass(sizes: Sequence[int], batch_size: int) -> float:
    """On average over an epoch. Full batches share a pass, and a short one does with those of equal clients."""
    passes = max(sizes) // batch_size + len({size for size in sizes if size % batch_size})
    return sum(math.ceil(size / batch_size) for size in sizes) / passes


def hint(executor: Executor, plan: Plan, sizes: Sequence[int]) -> str | None:
    """For the plan's job, given some clients' `sizes`. None if the key is neither set nor likely to help."""
    job, served, sizes = plan.job, executor.workload, [size for size in sizes if size]
    group = min(job.cohort_size(len(served.ids)), job.cluster.group_size or LOCKSTEP_GROUP)
    # A collate() of the task's own is likely to pad each batch to another shape.
    unlikely = group < _WORTHWHILE or overrides(served.task, "collate")
    if not job.client.lockstep and (
        unlikely or first_refusal(setup_of(job.replace({"client.lockstep": True}), plan.algorithm, served.task))
    ):
        return None
    reason, widths, may_share = rehearsal.examine(served, executor.trainer.context)
    sharing = (
        may_share and needs_only_mean_delta(plan, executor.model) and shared.may_share(executor.trainer.context, 1)
    )
    one_step = job.client.epochs == 1 and max(sizes) <= job.client.batch_size
    width = widths.shared if sharing and one_step else widths.stacked
    together = 1 if reason else _clients_in_a_pass(sizes[: min(group, width)], job.client.batch_size)
    if together >= _WORTHWHILE:
        advice = "" if job.client.lockstep else ". Try client.lockstep=true"
        return f"likely to help, with about {together:.0f} clients in a pass{advice}"
    if not job.client.lockstep:
        return None
    why = "its groups are small" if group < _WORTHWHILE else "few clients' batches have one size"
    return f"unlikely to help, since {'the model and its batches are large' if width < _WORTHWHILE else why}"
