"""Finding the class that `server.aggregate` names."""

import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedloom.aggregation.reducer import Reducer
from fedloom.aggregator import Aggregator
from fedloom.config.code import IN_MEMORY
from fedloom.config.components import Component, load_component
from fedloom.config.section import Named
from fedloom.config.training import Aggregate
from fedloom.errors import InputError

KEY = "server.aggregate"
_in_memory: dict[str, type[Aggregator]] = {}


def remember_aggregators(objects: Mapping[str, Any]) -> None:
    """For the runs of this process, take note of the rules that no name would find."""
    for name, given in objects.items():
        if isinstance(given, type) and issubclass(given, Aggregator):
            _in_memory[name] = given


def built_in_rule(name: str) -> type[Reducer] | type[Aggregator]:
    kind: type[Reducer] | type[Aggregator] = importlib.import_module(f"fedloom.aggregation.reducers.{name}").REDUCER
    return kind


def load_aggregator(rule: Aggregate, folder: Path) -> Component[Aggregator]:
    """Import the rule's class and check its keys. A worker never does so for its master's job."""
    known: Any = _in_memory.get(rule.name) if rule.is_own else built_in_rule(rule.name)
    if known is None and rule.name.startswith(IN_MEMORY):
        raise InputError(
            f"{KEY}: {rule.short_name} exists only in the Python process that made it. Move the class to a file, and "
            f"give {KEY}.name as my_rule.py:{rule.short_name}."
        )
    kind: Any = Aggregator
    return load_component(KEY, Named(name=rule.name, **rule.options), kind, {}, lambda _: folder, known)
