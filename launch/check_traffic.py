"""The part of `fedloom run --check` that says how many bytes a round will move."""

from collections.abc import Sequence

from fedloom.aggregation.download import Download
from fedloom.aggregation.pipeline import Need, Pipeline
from fedloom.master.spans import span_sizes
from fedloom.master.work import cut
from fedloom.model.tensors import Tensors, payload
from fedloom.report.wording import byte_size, counted


def _model_bytes(plan: Pipeline, broadcast: Tensors) -> int:
    """What a worker receives for each new global model."""
    size = payload(broadcast)
    # From round 2 on, averaged optimizer state comes down with the model. It is the largest of the added uploads.
    added = [upload for name, upload in plan.uploads(1).items() if name not in plan.algorithm.uploads()]
    size += max((upload.size * upload.dtype.itemsize for upload in added), default=0)
    if download := plan.stage(Download):
        size -= download.saved_bytes()
    return size


def describe_round(plan: Pipeline, clients: Sequence[str], broadcast: Tensors, state_bytes: int) -> str:
    """`state_bytes` is what one client has stored with the master."""
    job = plan.job
    buffered = job.asynchronous
    cohort = buffered.buffer if buffered else job.cohort_size(len(clients))
    if cohort > len(clients):
        key = "asynchronous.buffer" if buffered else "clients_per_round"
        return f"{key} is {cohort}, so other workers must bring more clients"
    if plan.needs(Need.CLIENT_STATE) and plan.state_at == "master":
        state_bytes += broadcast["parameters"].nbytes  # the residual

    groups = [members for _, members in cut({0: clients[:cohort]}, 1 if buffered else plan.group_size)]
    uploads = len(span_sizes(len(groups))) if plan.workers_merge(1) else len(groups)
    up = sum(plan.wire_bytes(1, len(members)) for members in groups[:uploads]) + cohort * state_bytes

    workers = min(max(1, job.cluster.workers), len(groups))
    models = cohort if buffered else workers  # in a buffered round, nearly every client has a version of its own
    down = models * _model_bytes(plan, broadcast) + cohort * state_bytes

    limit = ""
    if uploads < len(groups) and job.cluster.workers > 2:
        limit = "at least "  # workers that share a sum's groups upload them apart
    elif any(upload.reduce == "each" for upload in plan.uploads(1).values()):
        limit = "at most "
    return f"{counted(cohort, 'client')}, {limit}{byte_size(up)} up and {byte_size(down)} down"
