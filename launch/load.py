"""From a job file, or a Python program's dict and objects, to a program that has passed every check without data."""

import copy
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from torch import nn

from fedloom import algorithms, analyses, tasks
from fedloom.aggregation.rules import remember_aggregators
from fedloom.algorithm import Algorithm
from fedloom.analysis import Analysis
from fedloom.config import defaults
from fedloom.config.code import IN_MEMORY
from fedloom.config.components import Component, by_worker, find_class, load_component
from fedloom.config.job import Job, Named
from fedloom.config.jobfile import JobFile, Overrides, load_job
from fedloom.config.own_model import split_name, with_own_model
from fedloom.errors import InputError, user_code
from fedloom.launch.objects import Source, check_object, take_objects
from fedloom.model.devices import parse_device
from fedloom.model.layout import LAST_LAYER
from fedloom.plan import own_aggregator
from fedloom.program import Program
from fedloom.refusals.check import check_job
from fedloom.report.tracking import load_trackers, remember_trackers
from fedloom.system.forks import watching_imports
from fedloom.task import Task

T = TypeVar("T")

log = logging.getLogger("fedloom")


@dataclass(frozen=True)
class _Instance(Component[Any]):
    """A task that a Python program has made itself."""

    instance: Any = None

    def build(self, worker: int = 0) -> Any:
        # A run trains the modules that the task holds, and the next run must find them as they were.
        modules = {key: value for key, value in vars(self.instance).items() if isinstance(value, nn.Module)}
        if not modules:
            return self.instance
        twin = copy.copy(self.instance)
        vars(twin).update(copy.deepcopy(modules))
        return twin


def load(
    section: str, found: JobFile, kind: type[T], built_in: Mapping[str, str], objects: Mapping[str, Any]
) -> Component[T]:
    """`load_component`, also for what `take_objects` took."""
    spec = getattr(found.job, section)
    written = found.words[section] if isinstance(found.words.get(section), Mapping) else {}
    if str(spec.options.get("model")).startswith(IN_MEMORY):
        raise InputError("task.model: this task takes no function or class. Override its model() in a subclass.")
    if not spec.name.startswith(IN_MEMORY):
        return load_component(section, spec, kind, built_in, found.base, written=written)
    model, task = split_name(spec.name)
    name = (model or spec.name).removeprefix(IN_MEMORY)
    given = objects.get(model or spec.name)
    if given is None or found.job.cluster.workers:
        otherwise = "" if given is None else ", or set cluster.workers to 0"
        key = "task.model" if model else f"{section}.name"
        raise InputError(
            f"{section}: this {name} exists only in the Python process that made it, so no other can import it. "
            f"Move the class to a file and give {key} as my_{section}.py:{name}{otherwise}."
        )
    if model:
        _, task_class, _ = find_class(section, task, kind, built_in, found.base("task.name"))
        given = with_own_model(task_class, given, f"{name}@{task}", given.__module__)
    check_object(section, given, spec.options)
    if isinstance(given, type):
        return load_component(section, spec, kind, built_in, found.base, given, written)
    return _Instance(section, spec.name, type(given), {}, instance=given)


def warn_of_unseen_edits(job: Job) -> None:
    """Running a notebook's cell again would otherwise give the old model without a word."""
    made = [name.removeprefix(IN_MEMORY) for name in (job.task.name, job.algorithm.name) if name.startswith(IN_MEMORY)]
    if made and any(job.out.glob("checkpoints/round-*")):
        log.warning(
            "%s holds a run, which is kept even if %s has changed since. To start again, pass overwrite=True.",
            job.out,
            " or ".join(made),
        )


def _load_analysis(found: JobFile, spec: Named, objects: Mapping[str, Any]) -> Component[Analysis]:
    """Its `max_sums` goes into the job, where a site can read it without running any code."""
    options = spec.options
    given = options.pop("max_sums", None)
    found = replace(found, job=found.job.replace({"analysis": {"name": spec.name, **options}}))
    component = load("analysis", found, Analysis, analyses.BUILT_IN, objects)  # type: ignore[type-abstract]
    declared = {"max_sums": component.build().max_sums}
    if given not in (None, declared["max_sums"]):
        raise InputError(f"analysis.max_sums is {declared['max_sums']}, as its class declares. Remove it from the job.")
    # An option that has its default is not given to the constructor.
    return replace(component, options=component.options | declared, defaults=component.defaults | declared)


def _for_analysis(found: JobFile, analysis: Component[Analysis]) -> JobFile:
    """The job with the columns that the analysis names. Its sums are small, so they need no link but the stream."""
    changes = {"analysis": analysis.plain(), "cluster.transport": "grpc"}
    words = dict(found.words)
    if found.job.task.name.lower() == "csv" and isinstance(words.get("task"), Mapping):
        with user_code("the analysis's task_keys()"):
            task_keys = analysis.build().task_keys
            changes["task"] = {"name": "csv", **task_keys(found.job.task.options)}
            words["task"] = task_keys(words["task"])
    return replace(found, job=found.job.replace(changes), words=words)


#: Papers name these as algorithms. Here each is a value of `server.optimizer`.
_SERVER_OPTIMIZERS = {
    "fedadam": "fedadam",
    "fedyogi": "fedyogi",
    "fedadagrad": "fedadagrad",
    "fedavgm": "{name: sgd, momentum: 0.9}",
}


def needs_workers(found: JobFile) -> bool:
    """Whether a job must keep its workers. Any other has the same bits in one process."""
    job = found.job
    if "cluster.workers" in found.given and not {"cluster", "cluster.workers"}.isdisjoint(found.overridden):
        return True  # the caller itself sets the key
    return job.depends_on_real_time or by_worker(job) or not job.cluster.one_process_per_worker


def in_one_process(found: JobFile) -> JobFile:
    return found.giving({"cluster.workers": 0})


def load_program(source: Source, overrides: Overrides = ()) -> Program:
    source, overrides, objects = take_objects(source, overrides)
    found = load_job(source, overrides)
    # A file's number of workers was not chosen for this call's objects.
    if objects and not isinstance(source, Mapping) and not needs_workers(found):
        found = in_one_process(found)
    return program_of(found, objects)


@watching_imports()
def program_of(found: JobFile, objects: Mapping[str, Any] = {}, federated: bool = False) -> Program:
    """`federated` says that the job is about to be offered to a federation."""
    if objects and "cluster.workers" not in found.given:
        found = in_one_process(found)
    parse_device(found.job.cluster.device)
    name = found.job.algorithm.name.lower()
    if name in _SERVER_OPTIMIZERS:
        optimizer = _SERVER_OPTIMIZERS[name]
        raise InputError(f"algorithm: {name} is FedAvg with a server optimizer. Write server.optimizer: {optimizer}")
    analysis = None
    if found.job.analysis:
        analysis = _load_analysis(found, found.job.analysis, objects)
        found = _for_analysis(found, analysis)
    task = load("task", found, Task, tasks.BUILT_IN, objects)  # type: ignore[type-abstract]
    algorithm = load("algorithm", found, Algorithm, algorithms.BUILT_IN, objects)
    if objects and found.job.cluster.workers:
        name = next(iter(objects)).removeprefix(IN_MEMORY)
        raise InputError(f"{name} exists only in this process. Move the class to a file, or set cluster.workers to 0.")
    remember_trackers(objects)
    trackers = [tracker.plain() for tracker in load_trackers(found)]
    job = found.job.replace({"task": task.plain(), "algorithm": algorithm.plain(), "log.trackers": trackers})
    if issubclass(algorithm.cls, algorithms.Local):
        job = defaults.with_local(job, "*")
    if issubclass(algorithm.cls, algorithms.FedRep):
        job = defaults.with_local(job, LAST_LAYER)
    if issubclass(algorithm.cls, algorithms.Pooled):
        job = defaults.for_pooled_baseline(job, found.given)
    job.require_extras()
    check_job(job, algorithm.build(), task.cls, federated)
    remember_aggregators(objects)
    aggregator = own_aggregator(job, found.base("server.aggregate.name"))
    if aggregator:
        job = job.replace({"server.aggregate": aggregator.plain()})
    return Program(job, task, algorithm, found.given, found.overridden, analysis=analysis, aggregator=aggregator)
