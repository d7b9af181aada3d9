"""The part of `fedloom run --check` that says how many bytes a round will move."""

from collections.abc import Sequence

from fedloom.aggregation.formats import bytes_of
from fedloom.aggregation.tree import cut
from fedloom.model.tensors import Tensors, payload
from fedloom.plan import Plan
from fedloom.report.wording import byte_size
from fedloom.site import Site
from fedloom.system.text import counted


def _model_bytes(plan: Plan, broadcast: Tensors) -> int:
    """What a worker receives for each new global model."""
    size = payload(broadcast)
    # From round 2 on, averaged optimizer state comes down with the model. It is the largest of the added uploads.
    added = [upload for name, upload in plan.uploads(1).items() if name not in plan.algorithm.uploads()]
    size += max((upload.size * upload.dtype.itemsize for upload in added), default=0)
    if plan.download:
        size -= plan.download.saved_bytes(broadcast["parameters"])
    return size


def describe_round(plan: Plan, clients: Sequence[str], broadcast: Tensors, state_bytes: int, message_bytes: int) -> str:
    """`state_bytes` is what one client has stored, and `message_bytes` what the algorithm sends to it alone."""
    job = plan.job
    buffered = plan.buffering
    cohort = buffered.buffer if buffered else job.cohort_size(len(clients))
    if cohort > len(clients):
        key = "asynchronous.buffer" if buffered else "clients_per_round"
        return f"{key} is {cohort}, so other workers must bring more clients"
    if plan.state_stays_at_site:
        state_bytes = 0  # it does not travel

    groups = cut({Site("", [], {}): clients[:cohort]}, 1 if buffered else plan.group_size(1, cohort))
    subtrees = [[] for _ in groups] if buffered else plan.subtrees(1, groups)
    # One worker takes the largest subtree each time.
    uploads = []
    at = 0
    while at < len(groups):
        if subtrees[at]:
            uploads.append(bytes_of(plan.uploads(1)))
        else:
            uploads.append(plan.format.wire_bytes(1, len(groups[at].clients)))
        at += max(subtrees[at], default=1)
    up = sum(uploads) + cohort * state_bytes

    workers = min(max(1, job.cluster.workers), len(groups))
    models = cohort if buffered else workers  # in a buffered round, nearly every client has a version of its own
    down = models * _model_bytes(plan, broadcast) + cohort * (state_bytes + message_bytes)

    limit = ""
    if len(uploads) < len(groups) and job.cluster.workers > 1:
        limit = "at least "  # several workers take smaller subtrees, to end together
    elif plan.has_several_models or any(upload.reduce == "each" for upload in plan.uploads(1).values()):
        limit = "at most "
    return f"{counted(cohort, 'client')}, {limit}{byte_size(up)} up and {byte_size(down)} down"
