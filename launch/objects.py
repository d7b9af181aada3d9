"""What a Python program gives in place of names, such as classes: in a job, its overrides or a sweep's grid."""

import inspect
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic_core import PydanticSerializationError, to_jsonable_python
from torch import nn

from fedloom.aggregator import Aggregator
from fedloom.algorithm import Algorithm
from fedloom.analysis import Analysis
from fedloom.config.code import IN_MEMORY
from fedloom.errors import InputError
from fedloom.task import Task
from fedloom.tracker import Tracker

Source = str | os.PathLike[str] | Mapping[str, Any]
#: What no other process could import, by the name that stands for it in the job.
Objects = dict[str, Any]

_KINDS: dict[str, type] = {"task": Task, "algorithm": Algorithm, "analysis": Analysis}


def _name_of(given: Any) -> str:
    """The name by which another process would find a class or a function, if there is one."""
    if not (isinstance(given, type) or inspect.isfunction(given)):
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


def _makes_model(key: str, value: Any) -> bool:
    is_module = isinstance(value, type) and issubclass(value, nn.Module)
    return f".{key}".endswith(".task.model") and (is_module or inspect.isfunction(value))


def check_object(section: str, given: Any, options: Mapping[str, Any]) -> None:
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
        if _makes_model(f"{section}.{key}", value):
            continue
        try:
            to_jsonable_python(value)
        except PydanticSerializationError:
            advice = " Pass an instance of the task that holds it." if section == "task" else ""
            raise InputError(f"{section}.{key}: a job cannot hold a {type(value).__name__}.{advice}") from None


def _check_sections(job: Mapping[str, Any]) -> None:
    for section in _KINDS:
        options = dict(job[section]) if isinstance(job.get(section), Mapping) else {"name": job.get(section)}
        given = options.pop("name", None)
        _check_plain(section, options)
        if given is not None and not isinstance(given, str):
            check_object(section, given, options)


def _with_names(value: Any, objects: Objects, path: str = "") -> Any:
    if isinstance(value, Mapping):
        return {key: _with_names(item, objects, f"{path}.{key}") for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_with_names(item, objects, path) for item in value)
    if isinstance(value, Algorithm):
        check_object("algorithm", value, {})
    if isinstance(value, Aggregator):
        raise InputError("server.aggregate: give the class itself, with its arguments as keys beside 'name'")
    is_class = isinstance(value, type) and issubclass(value, Task | Algorithm | Analysis | Tracker | Aggregator)
    if not (is_class or isinstance(value, Task) or _makes_model(path, value)):
        return value
    name = _name_of(value)
    if name.startswith(IN_MEMORY) and objects.setdefault(name, value) is not value:
        raise InputError(
            f"two different objects are both called {name.removeprefix(IN_MEMORY)}, so their runs could not be told "
            "apart. Give each class a name of its own, or give one class and vary its keys."
        )
    return name


def take_objects(source: Source, changes: Any) -> tuple[Source, Any, Objects]:
    """The job and the changes to it, such as overrides, with names for their objects."""
    if isinstance(source, Mapping):
        _check_sections(source)
    objects: Objects = {}
    return _with_names(source, objects), _with_names(changes, objects), objects
