"""What a job lets out of a site, and in which kind. `worker/door.py` holds a site to it, and `site show` prints it.

It follows from the job's keys alone, so a person can read it before any of the job's code runs.
"""

from collections.abc import Iterator
from enum import Flag, StrEnum, auto
from typing import NamedTuple

from fedloom.config.job import Job, Named
from fedloom.config.protections import Protections
from fedloom.config.training import Privacy


class Kind(Flag):
    PLAIN = 0
    #: The master can open it only in a sum over several sites.
    MASKED = auto()
    #: It has noise of differential privacy, for which the site's ledger has paid.
    NOISY = auto()

    def __str__(self) -> str:
        return " and ".join(str(kind.name).lower() for kind in self) or "plain"


class Subject(StrEnum):
    """What a release is of."""

    SIZES = "sizes"
    UPDATE = "update"
    #: The metrics and counts of training. They leave beside the update, and in its kind.
    TRAINING = "training"
    STATE = "state"
    VALIDATION = "validation"
    PERSONAL = "personal"
    PERSONAL_TEST = "personal_test"
    HOLDOUT = "holdout"
    TEST = "test"
    STATISTICS = "statistics"


class Declaration(NamedTuple):
    subject: Subject
    kind: Kind
    #: For the person who approves the job.
    text: str


Declarations = dict[Subject, Declaration]

#: What a built-in algorithm uploads, where that is not the plain delta.
_UPLOADS = {
    "fedkseed": "a number for each random direction, from the losses of the batches that tried it",
    "ifca": "each client's cluster, its two lowest losses, and the change that training made to that cluster's model",
    "local": "nothing of the model",
    "scaffold": "the change that training made to the model, and the change of the client's control variate",
}
_REGRESSION = "the numbers of rows with and without a gap, each column's sum and whether it has only 0 and 1"
_AT_ESTIMATES = "At coefficients that the master chooses: the log-likelihood, its gradient and its second derivatives"
#: What a built-in analysis adds up.
_ANALYSES = {
    "glm": f"{_REGRESSION}. {_AT_ESTIMATES}, which are weighted sums of the products of two columns",
    "cox": f"{_REGRESSION}, and the number of events. {_AT_ESTIMATES}. No time leaves",
    "kaplan_meier": "the number of rows with a gap, and each group's events and censorings in each analysis.step",
}
#: The built-in algorithms under which each client has a model of its own.
_PERSONAL = ("ditto", "ifca", "local")


def declare(job: Job, stats: bool = False, may_shard: bool = False) -> Declarations:
    """What has no declaration here never leaves.

    With `stats`, the job is one of `fedloom stats`. If a worker `may_shard` its model, the master may leave the test to
    the workers although the job does not say so.
    """
    protections = Protections.of(job)
    if job.analysis:
        found = _of_analysis(job.analysis, protections)
    else:
        found = _of_stats(protections) if stats else _of_training(job, protections, may_shard)
    return {declaration.subject: declaration for declaration in found}


def _masks(protections: Protections) -> Kind:
    return Kind.MASKED if protections.masks else Kind.PLAIN


def _noise(protections: Protections) -> Kind:
    return Kind.NOISY if protections.noise_at_site else Kind.PLAIN


def _of_stats(protections: Protections) -> Iterator[Declaration]:
    text = (
        "Of all clients together, each time the master asks: the numbers of clients and of examples, the examples in "
        "each class, and policy.min_examples. For each column that a table's task reads: its gaps, and its "
        "categories' counts or mean, deviation and bins. Nothing is trained."
    )
    if privacy := protections.noise_at_site:
        cost = f"ε = {privacy.epsilon:.3g}" if privacy.epsilon else f"one step with the noise {privacy.noise:g}"
        text += f" All but the numbers of clients and of examples have noise, which costs {cost}."
    yield Declaration(Subject.STATISTICS, _masks(protections) | _noise(protections), text)


def _of_analysis(analysis: Named, protections: Protections) -> Iterator[Declaration]:
    what = _ANALYSES.get(analysis.name, "whatever the analysis's code adds up, for any question of the master")
    text = f"Of all clients together: policy.min_examples, and {what}. Nothing is trained."
    yield Declaration(Subject.STATISTICS, _masks(protections), text)


def _of_training(job: Job, protections: Protections, may_shard: bool) -> Iterator[Declaration]:
    if protections.noise_in_shares:
        yield _noisy_sum(job, protections.noise_in_shares)
        return
    masks = _masks(protections)
    noise = _noise(protections)
    yield Declaration(Subject.SIZES, masks, _sizes(protections))
    if job.rounds:  # else the job only scores a model
        yield Declaration(Subject.UPDATE, masks | noise, " ".join(_update(job, protections)))
    if job.rounds and not noise:
        yield Declaration(Subject.TRAINING, masks, " ".join(_training(job, protections)))
    if job.rounds and not (protections.keeps_state or masks):
        text = "Each client's stored state, with any tensors of its own, since client.state_at is not site."
        yield Declaration(Subject.STATE, noise, text)
    if job.eval.every:
        yield from _of_evaluation(job, protections, may_shard)


def _terms(privacy: Privacy, *keys: str) -> str:
    """Those of the keys that are set, with their values."""
    values = {key: getattr(privacy, key) for key in keys}
    return ", ".join(f"{key} {value:g}" for key, value in values.items() if value)


def _noisy_sum(job: Job, privacy: Privacy) -> Declaration:
    """Under client-level privacy with masks, nothing else leaves."""
    text = f"In each of {job.rounds} rounds: the sum of the changes that clients made to the model, each clipped."
    if privacy.is_simulated:
        text += " The job is a simulation (privacy.seed), so the master can take its noise off."
        return Declaration(Subject.UPDATE, Kind.MASKED, text)
    terms = _terms(privacy, "noise", "epsilon", "delta")
    sites = f"any {job.round.min_sites} sites" if job.round.min_sites else "all sites of a sum"
    text += (
        f" It has this site's share of the noise that protects each client ({terms}). The shares of {sites} give the "
        "whole, so the guarantee holds only if no site sides with the master."
    )
    return Declaration(Subject.UPDATE, Kind.MASKED | Kind.NOISY, text)


def _sizes(protections: Protections) -> str:
    if protections.masks:
        text = "The number of examples, and how many clients have none."
        if protections.noise_at_site and not protections.noise_at_site.epsilon:
            text += " A bound on the ε spent leaves with no mask, and tells the smallest size within a factor of two."
        return text
    if protections.noise_at_site:
        return "Each client's number of examples, which the guarantee takes as public, and so its steps and its ε."
    return "Each client's number of examples and of steps."


def _update(job: Job, protections: Protections) -> Iterator[str]:
    client = job.client
    work = f"client.steps: {client.steps}" if client.steps else f"client.epochs: {client.epochs}"
    upload = _UPLOADS.get(job.algorithm.name, "the change that training made to the model")
    if ":" in job.algorithm.name:
        upload = "whatever the algorithm's code uploads"
    yield f"In each of {job.rounds} rounds: {upload} ({work}, in batches of {client.batch_size})."
    if privacy := protections.noise_at_site:
        terms = _terms(privacy, "clip", "noise", "epsilon", "delta")
        yield f"Each step has the noise of DP-SGD ({terms})."
    if job.task.name == "csv" and job.task.options.get("standardize", True) and job.algorithm.name != "local":
        but = "with noise, in round 1" if privacy else "unless too few of its cells are filled"
        yield f"It has each numeric column's count, sum and sum of squares, {but}."
    if protections.kept_tensors:
        yield f"The tensors that match {', '.join(protections.kept_tensors)} are not part of it."
    if client.state == "average":
        yield "It has the optimizer's state."
    if protections.masks:
        yield "With it: how many clients diverged or failed."


def _training(job: Job, protections: Protections) -> Iterator[str]:
    if protections.masks:
        yield "The metrics of that training."
        return
    yield "The metrics of each client's training, and whether it diverged."
    weighting = job.server.weighting
    if weighting and weighting.metric:
        yield f"Also its {weighting.metric} on its validation data."


def _how_often(every: int) -> str:
    return "after each round" if every == 1 else f"every {every} rounds"


def _holdout(job: Job) -> str:
    return (
        f"The same on all the data of {', '.join(job.eval.holdout)}, which will not train (eval.holdout). Sums with "
        "and without a site could be subtracted, so such a study has open updates and figures."
    )


def _of_evaluation(job: Job, protections: Protections, may_shard: bool) -> Iterator[Declaration]:
    kind = Kind.PLAIN if protections.open_figures else _masks(protections)
    whose = " for each client" if job.eval.per_client else ""
    every = f"At the start, {_how_often(job.eval.every)} and at the end: metrics{whose}"
    if not job.rounds:
        every = f"Nothing is trained. Of a model that the master sends: metrics{whose}"
    behind = "with the counts behind them and a confusion matrix"
    if protections.noise_at_site:
        kind |= Kind.NOISY
        behind = "with noisy counts behind them, and the exact number of examples"
    yield Declaration(Subject.VALIDATION, kind, f"{every} on the task's validation data, if it has any, {behind}.")
    if job.algorithm.name in _PERSONAL or ":" in job.algorithm.name or protections.has_own_models:
        yield Declaration(Subject.PERSONAL, kind, "The same of each client's own model, if it has one.")
        if job.eval.where != "master" and not protections.noise_at_site:
            yield Declaration(Subject.PERSONAL_TEST, kind, "The same of that model on the client's own test data.")
    if job.eval.holdout:
        yield Declaration(Subject.HOLDOUT, kind, _holdout(job))
    if job.tests_on_workers(may_shard):
        yield Declaration(Subject.TEST, kind, "The same on the task's test data, if it has any.")
