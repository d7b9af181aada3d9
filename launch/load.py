"""From a job file, or a Python program's dict and objects, to a program that has passed every check without data."""

import copy
import logging
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic_core import PydanticSerializationError, to_jsonable_python
from torch import nn

from fedloom import algorithms, tasks
from fedloom.algorithm import Algorithm
from fedloom.config import defaults
from fedloom.config.code import IN_MEMORY
from fedloom.config.components import Component, load_component
from fedloom.config.job import Job
from fedloom.config.jobfile import JobFile, Overrides, load_job
from fedloom.errors import InputError
from fedloom.model.devices import parse_device
from fedloom.model.layout import LAST_LAYER
from fedloom.program import Program
from fedloom.refusals.check import check_job
from fedloom.report.tracking import load_trackers
from fedloom.system.forks import watching_imports
from fedloom.task import Task

T = TypeVar("T")
Source = str | os.PathLike[str] | Mapping[str, Any]

_KINDS: dict[str, type] = {"task": Task, "algorithm": Algorithm}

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


def _name_of(given: Any) -> str:
    """The name by which another process would find a class, if there is one."""
    if not isinstance(given, type):
        return f"{IN_MEMORY}{type(given).__name__}"
    name = given.__name__
    module = sys.modules.get(given.__module__)
    file = getattr(module, "__file__", None)
    # A worker that imported the main script would start the run again.
    if not file or given.__module__ == "__main__" or getattr(module, name, None) is not given:
        return f"{IN_MEMORY}{name}"
    if file.endswith(".py") and not getattr(module, "__package__", None):
        return f"{Path(file).absolute()}:{name}"
    return f"{given.__module__}:{name}"


def _check_object(section: str, given: Any, options: Mapping[str, Any]) -> None:
    kind = _KINDS[section]
    is_subclass = isinstance(given, type) and issubclass(given, kind)
    is_task = kind is Task and isinstance(given, Task)
    if not (is_subclass or is_task):
        also = ", or an instance of one" if kind is Task else " (the class itself: each side makes its own instance)"
        raise InputError(f"{section}: {given!r:.80} is not a name or a subclass of fedloom.{kind.__name__}{also}")
    if options and not isinstance(given, type):
        raise InputError(f"task.{next(iter(options))}: an instance takes no keys. Give its class, or drop the key.")


def _check_plain(section: str, options: Mapping[str, Any]) -> None:
    for key, value in options.items():
        try:
            to_jsonable_python(value)
        except PydanticSerializationError:
            advice = " Pass an instance of the task that holds it." if section == "task" else ""
            raise InputError(f"{section}.{key}: a job cannot hold a {type(value).__name__}.{advice}") from None


def take_objects(source: Source) -> tuple[Source, dict[str, Any]]:
    """The job with names for its objects, and by section those objects that no name would find."""
    if not isinstance(source, Mapping):
        return source, {}
    job = dict(source)
    objects = {}
    for section in _KINDS:
        options = dict(job[section]) if isinstance(job.get(section), Mapping) else {"name": job.get(section)}
        given = options.pop("name", None)
        _check_plain(section, options)
        if given is not None and not isinstance(given, str):
            _check_object(section, given, options)
            job[section] = {"name": _name_of(given), **options}
            if job[section]["name"].startswith(IN_MEMORY):
                objects[section] = given
    cluster = job.get("cluster") or {}
    if objects and isinstance(cluster, Mapping):
        job["cluster"] = {"workers": 0, **cluster}
    return job, objects


def load(
    section: str, found: JobFile, kind: type[T], built_in: Mapping[str, str], objects: Mapping[str, Any]
) -> Component[T]:
    """`load_component`, also for what `take_objects` took."""
    spec = getattr(found.job, section)
    written = found.words[section] if isinstance(found.words.get(section), Mapping) else {}
    if not spec.name.startswith(IN_MEMORY):
        return load_component(section, spec, kind, built_in, found.base, written=written)
    name = spec.name.removeprefix(IN_MEMORY)
    given = objects.get(section)
    if given is None or found.job.cluster.workers:
        otherwise = "" if given is None else ", or set cluster.workers to 0"
        raise InputError(
            f"{section}: this {name} exists only in the Python process that made it, so no other can import it. "
            f"Move the class to a file and give {section}.name as my_{section}.py:{name}{otherwise}."
        )
    if isinstance(given, type):
        return load_component(section, spec, kind, built_in, found.base, given, written)
    _check_object(section, given, spec.options)  # overrides may have added keys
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


#: Papers name these as algorithms. Here each is a value of `server.optimizer`.
_SERVER_OPTIMIZERS = {
    "fedadam": "fedadam",
    "fedyogi": "fedyogi",
    "fedadagrad": "fedadagrad",
    "fedavgm": "{name: sgd, momentum: 0.9}",
}


def load_program(source: str | os.PathLike[str] | Mapping[str, Any], overrides: Overrides = ()) -> Program:
    source, objects = take_objects(source)
    return program_of(load_job(source, overrides), objects)


@watching_imports()
def program_of(found: JobFile, objects: Mapping[str, Any] = {}, federated: bool = False) -> Program:
    """`federated` says that the job is about to be offered to a federation."""
    parse_device(found.job.cluster.device)
    name = found.job.algorithm.name.lower()
    if name in _SERVER_OPTIMIZERS:
        optimizer = _SERVER_OPTIMIZERS[name]
        raise InputError(f"algorithm: {name} is FedAvg with a server optimizer. Write server.optimizer: {optimizer}")
    task = load("task", found, Task, tasks.BUILT_IN, objects)  # type: ignore[type-abstract]
    algorithm = load("algorithm", found, Algorithm, algorithms.BUILT_IN, objects)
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
    return Program(job, task, algorithm, found.given, found.overridden)
