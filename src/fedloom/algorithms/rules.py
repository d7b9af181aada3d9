"""Combinations of settings that have no meaning, refused before a run starts."""

from collections.abc import Callable

from fedloom.algorithm import Algorithm
from fedloom.config.job import Job
from fedloom.errors import InputError, require
from fedloom.model import optimizers
from fedloom.model.flat import FlatModel
from fedloom.model.layout import SEGMENTS


def needs_each_delta(job: Job) -> str | None:
    """The key, if any, for which the master must see each client's own delta."""
    keys = {
        "privacy": job.privacy,
        "server.clip": job.server.clip,
        "server.aggregate": job.server.aggregate.name != "mean",
    }
    return next((key for key, value in keys.items() if value), None)


def check_job(job: Job, algorithm: Algorithm) -> None:
    for key, optimizer in job.client.optimizers().items():
        optimizers.check(optimizer, key)
        if job.client.state != "reset" and optimizer.name == "lbfgs":
            raise InputError(f"{key}: lbfgs's history does not outlast a new global model. Use client.state: reset.")
        if job.client.state == "average" and optimizer.name == "sparseadam":
            raise InputError(f"{key}: sparseadam's state cannot be averaged. Use client.state: keep or reset.")
    optimizers.check(job.server.optimizer, "server.optimizer")

    single = needs_each_delta(job)
    if not algorithm.sends_weights and (single or job.compression):
        raise InputError(f"{single or 'compression'} acts on deltas, and {job.algorithm.name} sends none. Drop one.")
    if single and (job.cluster.group_size or 1) != 1:
        raise InputError(f"{single} needs each client's own delta, so groups of one. Remove cluster.group_size.")
    if single and job.client.state == "average":
        raise InputError(f"client.state: average would pass optimizer state around {single}. Use keep or reset.")
    weighted = job.server.weighting is not None and job.server.weighting.name != "uniform"
    if weighted and (job.privacy or job.server.aggregate.name != "mean"):
        raise InputError(f"with {single}, every client counts the same. Remove server.weighting.")
    if job.privacy:
        _check_privacy(job, algorithm)
    algorithm.check(job)


def _check_privacy(job: Job, algorithm: Algorithm) -> None:
    require("dp_accounting", "dp")
    if job.server.aggregate.name != "mean":
        raise InputError("privacy's noise is measured for a sum, not for server.aggregate. Drop one.")
    if job.server.clip:
        raise InputError("privacy.clip already bounds each delta. Remove server.clip.")
    if type(algorithm).select is not Algorithm.select:
        raise InputError("privacy needs its own secret sampling, but this algorithm chooses the cohort. Drop one.")
    if (job.stop.metric or "").startswith(("train.", "validation.")):
        raise InputError("stop.metric: privacy does not cover clients' metrics. Stop on a test metric.")
    if job.round.min_clients:
        raise InputError("with privacy, a cohort's size is random and secret. Remove round.min_clients.")


def check_model(job: Job, algorithm: Algorithm, model: Callable[[], FlatModel]) -> None:
    """The rules that need the model."""
    if not job.privacy:
        return
    if extra := sorted(algorithm.uploads().keys() - set(SEGMENTS)):
        raise InputError(f"privacy covers the delta alone, but this algorithm also sends '{extra[0]}'. Drop one.")
    for name, layer in model().module.train().named_modules():
        if layer.training and getattr(layer, "running_mean", None) is not None:
            raise InputError(
                f"privacy does not cover the statistics of the layer '{name}'. Use GroupNorm or LayerNorm."
            )
