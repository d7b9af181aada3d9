"""A job's pipeline, and the refusal of settings that do not combine."""

import pkgutil
from collections.abc import Callable

from fedloom.aggregation.clipping import Clip
from fedloom.aggregation.download import Download
from fedloom.aggregation.pipeline import Aggregator, Need, Pipeline, Stage
from fedloom.aggregation.privacy import NoisyMean
from fedloom.aggregation.robust import ClippedMean
from fedloom.aggregation.staleness import Discount
from fedloom.algorithm import Algorithm, replaces
from fedloom.config.job import Job
from fedloom.config.training import AGGREGATORS, COMPRESSIONS
from fedloom.dpsgd import rules as dpsgd
from fedloom.errors import InputError
from fedloom.model import optimizers
from fedloom.model.flat import FlatModel
from fedloom.model.layout import SEGMENTS, Layout

_OF_CLIENTS = ("train.", "validation.", "personal.")


def build_pipeline(job: Job, algorithm: Algorithm, layout: Callable[[], Layout]) -> Pipeline:
    stages: list[Stage] = [Discount(job)] if job.asynchronous else []
    stages += [Clip(job)] if job.server.clip else []
    if job.compression is not None:
        codec = pkgutil.resolve_name(COMPRESSIONS[job.compression.name])(job)
        stages += [codec, Download(codec)] if job.compression.download else [codec]
    return Pipeline(algorithm, layout, stages, _aggregator(job))


def _aggregator(job: Job) -> Aggregator:
    if job.protects_clients():
        return NoisyMean(job)
    if job.server.clip and job.server.aggregate.name == "mean":
        return ClippedMean(job)
    return pkgutil.resolve_name(AGGREGATORS[job.server.aggregate.name])(job)


def _no_model_yet() -> Layout:
    raise InputError("the algorithm's check() runs before there is a model. Use self.layout in start() instead.")


def check_job(job: Job, algorithm: Algorithm) -> None:
    """The rules that need no model."""
    for place, optimizer in job.client.optimizers().items():
        optimizers.check(optimizer, place)
        if job.client.state != "reset" and optimizer.name == "lbfgs":
            raise InputError(f"{place}: lbfgs's history does not outlast a new global model. Use client.state: reset.")
        if job.client.state == "average" and optimizer.name == "sparseadam":
            raise InputError(f"{place}: sparseadam's state cannot be averaged. Use client.state: keep or reset.")
    optimizers.check(job.server.optimizer, "server.optimizer")

    if job.protects_examples():
        dpsgd.check_job(job, algorithm)
    pipeline = build_pipeline(job, algorithm, _no_model_yet)
    if (key := pipeline.needs(Need.DELTAS)) and not algorithm.sends_weights:
        raise InputError(f"{key} acts on deltas, and {job.algorithm.name} sends none. Drop one.")
    if key := pipeline.needs(Need.SINGLE_DELTAS):
        if (job.cluster.group_size or 1) != 1:
            raise InputError(f"{key} needs each client's own delta, so groups of one. Remove cluster.group_size.")
        if job.client.state == "average":
            raise InputError(f"client.state: average would pass optimizer state around {key}. Use keep or reset.")
        if algorithm.needs_plain_mean:
            raise InputError(f"{algorithm.needs_plain_mean}. Use fedavg or fedprox, or remove {key}.")
    if (key := pipeline.needs(Need.GROUPS_OF_ONE)) and (job.cluster.group_size or 1) != 1:
        raise InputError(f"{key} acts on each client's own delta, so on groups of one. Remove cluster.group_size.")
    if (key := pipeline.needs(Need.EQUAL_WEIGHTS)) and job.server.weighting and pipeline.weighting.name != "uniform":
        raise InputError(f"with {key}, every client counts the same. Remove server.weighting.")
    if (key := pipeline.needs(Need.NO_OTHER_UPLOADS)) and (job.stop.metric or "").startswith(_OF_CLIENTS):
        raise InputError(f"stop.metric: {key} does not cover clients' metrics. Stop on a test metric.")
    _check_own_models(job, algorithm)
    for part in pipeline.parts:
        part.check(algorithm)
    algorithm.check(job)


def _check_own_models(job: Job, algorithm: Algorithm) -> None:
    key = "client.local" if job.client.local else "eval.finetune" if job.eval.finetune else None
    if key and not algorithm.sends_weights:
        raise InputError(f"{key} changes weights that {job.algorithm.name} rebuilds by itself. Drop one.")
    if job.client.local and job.client.state == "average":
        raise InputError("client.state: average has no mean for the tensors of client.local. Use keep or reset.")
    if job.client.local and (job.stop.metric or "").startswith(("test.", "validation.")):
        raise InputError("stop.metric: with client.local, only clients' own models are scored. Use personal.accuracy.")
    if job.eval.finetune and not job.eval.every:
        raise InputError("eval.finetune needs evaluations, and eval.every is 0. Raise it, or remove the key.")
    if job.client.cuda_graphs and replaces(algorithm, "extra_loss"):
        raise InputError("client.cuda_graphs would replay the first client's extra_loss() for all. Remove the key.")


def check_model(pipeline: Pipeline, model: Callable[[], FlatModel]) -> None:
    """The rules that need the model, which is built only if one does."""
    if pipeline.job.client.local and not model().parameters and not replaces(pipeline.algorithm, "uploads"):
        raise InputError("client.local leaves no parameter to share. To train each client alone, use algorithm: local.")
    if pipeline.job.protects_examples():
        dpsgd.check_layers(model().module)
    key = pipeline.needs(Need.NO_OTHER_UPLOADS)
    if key and (extra := sorted(pipeline.algorithm.uploads().keys() - set(SEGMENTS))):
        raise InputError(f"{key} covers the delta alone, but this algorithm also sends '{extra[0]}'. Drop one.")
    for part in pipeline.parts:
        if Need.DELTAS in part.needs:
            part.check_uploads(pipeline.algorithm.uploads())
        part.check_model(model)
