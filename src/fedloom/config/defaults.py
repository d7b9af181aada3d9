"""The values of keys that a job leaves open, where they follow from its other keys, its algorithm or its federation."""

import logging
from functools import cache
from typing import Any, Literal

from fedloom.config.job import Job
from fedloom.config.training import Weighting

SECURE_SUMS = {"server.aggregate.name": "secure"}

log = logging.getLogger("fedloom")


def state_at(job: Job, own_models: bool) -> Literal["site", "master"]:
    """Where clients' state is kept. `own_models` says that each client has a model of its own."""
    if job.client.state_at:
        return job.client.state_at
    if own_models or job.secure:
        return "site"  # the master must not see it
    if job.compression and job.compression.error_feedback:
        return "site"  # sending the residual would cost more bytes than compression saves
    return "master"


def weighting(job: Job, of_algorithm: str) -> Weighting:
    """How much each client counts. `of_algorithm` names the weighting that the algorithm prefers."""
    if job.server.weighting:
        return job.server.weighting
    if job.server.clip:
        return _named_weighting("uniform")  # or a client could outweigh all others by claiming examples
    return _named_weighting(of_algorithm)


@cache  # an algorithm may ask for each client
def _named_weighting(name: str) -> Weighting:
    return Weighting.model_validate({"name": name})


def resolved(job: Job, own_models: bool, algorithm_weighting: str) -> dict[str, Any]:
    """The values in effect for the two keys above, as JSON data."""
    return {
        "client.state_at": state_at(job, own_models),
        "server.weighting": weighting(job, algorithm_weighting).model_dump(mode="json"),
    }


def keys_from_rounds(job: Job) -> list[str]:
    """The keys that the job needs and leaves to their default, which is `rounds`."""
    keys = []
    for side in ("client", "server"):
        schedule = getattr(job, side).schedule
        if schedule.name == "cosine" and schedule.rounds is None:
            keys.append(f"{side}.schedule.rounds")
    if job.privacy and job.privacy.noise is None and job.privacy.rounds is None:
        keys.append("privacy.rounds")
    return keys


def with_local(job: Job, pattern: str) -> Job:
    """For an algorithm under which each client keeps these tensors, unless the job names others."""
    return job if job.client.local else job.replace({"client.local": [pattern]})


def for_pooled_baseline(job: Job, given: frozenset[str]) -> Job:
    """Under the algorithm `pooled`, the job is plain training. `given` are the keys that the user has set."""
    job = job.replace({"clients_per_round": 1.0})
    # As in plain training, the optimizer's state lasts. That of lbfgs cannot.
    if "client.state" not in given and job.client.optimizer.name != "lbfgs":
        job = job.replace({"client.state": "keep"})
    return job


def for_evaluation(job: Job) -> Job:
    """A run's job as one that only scores a model. Noise that follows from an ε then has one evaluation to cover."""
    job = job.replace({"rounds": 0, "eval.every": 1, "eval.generate": None})
    return job.replace({"privacy.rounds": 1}) if job.privacy and job.privacy.rounds else job


def in_a_federation(job: Job, given: frozenset[str]) -> dict[str, Any]:
    """The overrides that hold in every federation. `given` are the keys that the user has set."""
    return {
        "cluster.transport": job.cluster.transport if "cluster.transport" in given else "grpc",
        "cluster.parallel": None,
        "cluster.ranks": None,
        "client.state_at": job.client.state_at or "site",
    }


def chooses_aggregate(given: frozenset[str]) -> bool:
    """If not, a federation may add `SECURE_SUMS`."""
    return any(f"{key}.".startswith("server.aggregate.") for key in given)


def warn_of_keys_left_to_sites(job: Job) -> None:
    """For a job as the user wrote it, before `in_a_federation` has overridden them."""
    if job.cluster.parallel:
        log.warning(
            "each site decides whether it shards its model, with `fedloom site serve SITE cluster.parallel=%s`",
            job.cluster.parallel,
        )
