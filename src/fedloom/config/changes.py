"""What it means for a run when its job changes, in a fork or a resume. `was` is the job that it had until then."""

from collections.abc import Callable

from fedloom.config.job import Job
from fedloom.config.training import ClientOptimizer
from fedloom.errors import InputError

#: The advice that ends a fork's refusal.
USE_INIT = "To start from its weights alone, use init."
#: Keys that say what the stored state means.
_FIXED = (
    "init",
    "client.local",
    "eval.holdout",
    "privacy.unit",
    "asynchronous.buffer",
    "asynchronous.concurrency",
    "asynchronous.max_staleness",
)
#: Sections that a fork and its first run must both have, or neither.
_BOTH_OR_NEITHER = ("privacy", "asynchronous", "simulate")
#: The keys under `compression` that keep a residual.
_WITH_RESIDUAL = ("error_feedback", "download")


def check_features_of_fork(job: Job, was: Job) -> None:
    for key in _BOTH_OR_NEITHER:
        if (getattr(job, key) is None) != (getattr(was, key) is None):
            raise InputError(f"a fork cannot add or remove {key}, which must hold for all its rounds. {USE_INIT}")
    if job.privacy and was.privacy and job.privacy.is_simulated != was.privacy.is_simulated:
        raise InputError(f"a fork cannot add or remove privacy.seed, under which no round is private. {USE_INIT}")
    if job.secure != was.secure:
        raise InputError(
            f"a fork cannot add or remove server.aggregate: secure, under which sites hide their sizes. {USE_INIT}"
        )
    for key in _WITH_RESIDUAL:
        if getattr(was.compression, key, False) and not getattr(job.compression, key, False):
            raise InputError(
                f"a fork cannot drop compression.{key}, since the part of the updates that has not been sent yet "
                f"would be lost. {USE_INIT}"
            )


def keys_fixed_in_fork(job: Job) -> list[str]:
    """The keys that a fork must leave as they were, whatever its algorithm."""
    if job.protects_examples():  # the master keeps only the ε so far, which holds for one δ
        return [*_FIXED, "privacy.delta"]
    return list(_FIXED)


def check_optimizer_of_fork(job: Job, was: Job, round: int, state_names: Callable[[ClientOptimizer], set[str]]) -> None:
    """Raises unless clients can go on with the state that they had in `round`. `state_names` names an optimizer's."""
    new = job.client
    old = was.client
    if "reset" in (new.state, old.state):
        return
    fits = (
        new.state == old.state
        and new.has_switched(round) == old.has_switched(round)
        and state_names(new.optimizer_at(round)) == state_names(old.optimizer_at(round))
    )
    if not fits:
        raise InputError(
            "the clients' stored optimizer state does not fit the fork's settings. Keep client.state and the "
            f"kind of optimizer, or change it by client.switch: {{round: {round + 1}, optimizer: ...}}."
        )


def scores_are_comparable(job: Job, was: Job) -> bool:
    """False if other clients are evaluated now, or other models of theirs."""
    return job.eval.clients == was.eval.clients and job.eval.finetune == was.eval.finetune


def free_keys_that_decide(job: Job) -> list[str]:
    """The keys that may usually change on a resume, but decide this job's result."""
    weighting = job.server.weighting
    if weighting and weighting.metric:  # the weights then come from an evaluation
        return ["eval.holdout", "eval.batch_size"]
    return ["eval.holdout"]
