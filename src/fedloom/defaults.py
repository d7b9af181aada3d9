"""The defaults that follow from the rest of a job and from its algorithm. The job itself has None for these keys."""

from typing import Any, Literal

from fedloom.algorithm import Algorithm, replaces
from fedloom.config.job import Job
from fedloom.config.training import Weighting


def has_own_models(job: Job, algorithm: Algorithm) -> bool:
    """Whether each client has a model of its own."""
    return bool(job.client.local or replaces(algorithm, "personalize"))


def state_at(job: Job, algorithm: Algorithm) -> Literal["site", "master"]:
    """Where clients' state is kept: `client.state_at`, or its default."""
    if job.client.state_at:
        return job.client.state_at
    if has_own_models(job, algorithm) or job.secure:
        return "site"  # the master must not see it
    if job.compression and job.compression.error_feedback:
        return "site"  # sending the residual would cost more bytes than compression saves
    return "master"


def weighting(job: Job, algorithm: Algorithm) -> Weighting:
    """How much each client counts: `server.weighting`, or its default."""
    if job.server.weighting:
        return job.server.weighting
    if job.server.clip:
        return Weighting(name="uniform")  # or a client could outweigh all others by claiming examples
    return Weighting(name=algorithm.weighting)


def resolved(job: Job, algorithm: Algorithm) -> dict[str, Any]:
    """The values in effect for all these keys, as JSON data."""
    return {
        "client.state_at": state_at(job, algorithm),
        "server.weighting": weighting(job, algorithm).model_dump(mode="json"),
    }
