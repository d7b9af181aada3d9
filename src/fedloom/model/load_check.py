"""Checks that `Algorithm.load` and `Task.start` change only what a model file holds.

Otherwise the saved model would not be the one that was scored.
"""

from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from fedloom.errors import UnskippableError
from fedloom.model import torch_private
from fedloom.model.flat import FlatModel
from fedloom.model.hashes import Hashes, has_values, quick_hash
from fedloom.model.layout import SEGMENTS
from fedloom.model.snapshot import ModuleSnapshot
from fedloom.system.text import some_of
from fedloom.task import Task, is_built_in


def _content(value: Any, depth: int = 2) -> Any:
    """A summary that is equal for equal values. It looks `depth` steps into containers and objects."""
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and has_values(value):
        return quick_hash(value)
    if isinstance(value, bool | int | float | str):
        return repr(value)
    if depth and isinstance(value, list | tuple):
        return [_content(item, depth - 1) for item in value]
    if depth and isinstance(value, dict):
        return {key: _content(item, depth - 1) for key, item in value.items()}
    if depth and hasattr(value, "__dict__") and not callable(value):  # such as a config
        return _content(vars(value), depth)
    return id(value)


def _attributes(module: nn.Module) -> dict[str, Any]:
    """What the layers hold beside their parameters, buffers and modes. That includes their hooks."""
    found = {}
    for path, layer in module.named_modules():
        tables = (torch_private.own_parameters(layer), torch_private.own_buffers(layer))
        for name, value in vars(layer).items():
            if name != "training" and not any(value is table for table in tables):
                found[f"{path}.{name}".lstrip(".")] = _content(value)
    return found


def _scratch(module: nn.Module) -> dict[str, Any]:
    """The buffers that are not persistent."""
    return {
        f"{path}.{name}".lstrip("."): _content(torch_private.own_buffers(layer).get(name))
        for path, layer in module.named_modules()
        for name in sorted(torch_private.non_persistent(layer))
    }


def _changed(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    return [name for name in after if name not in before or before[name] != after[name]]


class Unsaved:
    """The parts of a model whose changes no model file would get, as they are now."""

    def __init__(self, model: FlatModel) -> None:
        self._frozen = Hashes(model.named("frozen"))
        self._attributes = _attributes(model.module)
        self._scratch = _scratch(model.module)

    def scratch_since(self, earlier: "Unsaved") -> list[str]:
        return _changed(earlier._scratch, self._scratch)

    def frozen_since(self, earlier: "Unsaved") -> list[str]:
        return self._frozen.changed_since(earlier._frozen)

    def attributes_since(self, earlier: "Unsaved") -> list[str]:
        return _changed(earlier._attributes, self._attributes)


#: Each model as it was before its first load.
_first: WeakKeyDictionary[FlatModel, Unsaved] = WeakKeyDictionary()


def load_checked(model: FlatModel, load: Callable[[], None]) -> None:
    """Call `load` twice, and compare. Processes differ in how often they load, so no load may depend on the last."""
    snapshot = ModuleSnapshot(model.module)
    before = Unsaved(model)
    first = _first.setdefault(model, before)
    load()
    after = Unsaved(model)
    if change := snapshot.other_structure():
        raise UnskippableError(f"the algorithm's load() rebuilt the model: {change}. Build it in the task's model().")
    # A load may undo what training or personalize() has changed, so a return to the first state is allowed.
    names = [name for name in after.frozen_since(before) if name in after.frozen_since(first)]
    if names:
        raise UnskippableError(
            f"the algorithm's load() changed the frozen {some_of(names)}, so the saved model would not be the one "
            "that is scored. Have the model keep that change in a buffer, with register_buffer(), and load that."
        )
    names = [name for name in after.attributes_since(before) if name in after.attributes_since(first)]
    if names:
        raise UnskippableError(
            f"the algorithm's load() set the model's plain attribute {some_of(names)}, which no model file holds. "
            "If the model's output depends on it, make it a buffer. If only training does, set it in train()."
        )
    once = Hashes(model.named(*SEGMENTS))
    load()
    twice = Hashes(model.named(*SEGMENTS))
    if names := twice.changed_since(once):
        raise UnskippableError(
            f"the algorithm's load() gives another {some_of(names)} when it is called again with the same message. "
            "Have broadcast() send the whole value, and load() assign it."
        )


def start_checked(model: FlatModel, task: Task) -> None:
    """Call the task's `start`, which must leave the frozen weights alone.

    A master that does not evaluate never calls it, and yet saves those weights.
    """
    if is_built_in(task.start):
        task.start(model.module)
        return
    before = Hashes(model.named("frozen"))
    task.start(model.module)
    if names := Hashes(model.named("frozen")).changed_since(before):
        raise UnskippableError(
            f"the task's start() changed the frozen {some_of(names)}, so the saved model would not be the one that "
            "is scored. Make that change in model(), or in the file that 'init' names."
        )
