"""Noticing that a pass changes Python's own objects, such as a counter on a layer or a list that a loss appends to.

A batched pass runs that code once for all its clients, and on tensors that must not outlast it. This looks at the
attributes of the task and the model, and at the globals and closures of their code. It cannot see into compiled code.
"""

import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset

from fedloom.model import torch_private
from fedloom.task import is_built_in

_MAX_DEPTH = 6
#: A longer container is taken for data. Only its length is watched.
_MAX_ITEMS = 256
_PLAIN = (str, bytes, int, float, type(None))
_CONTAINERS = (list, set, deque, dict)
_ABSENT = object()


def _is_library(code: Any) -> bool:
    package = str(getattr(code, "__module__", None)).partition(".")[0]
    return is_built_in(code) or package in ("torch", "numpy", "builtins", "abc", "typing", "logging")


def _items(container: Any) -> list[Any]:
    return [*container, *dict.values(container)] if isinstance(container, dict) else list(container)


def _held_by(cell: CellType) -> Any:
    with suppress(ValueError):  # it is empty
        return cell.cell_contents
    return _ABSENT


class PythonState:
    """What lies within reach of some objects, as it is now."""

    def __init__(self, owners: Iterable[Any], own: Iterable[Tensor]) -> None:
        """`own` are the tensors of which each client has its own. A pass may write them."""
        self._containers: list[tuple[Any, list[Any]]] = []
        self._lengths: list[tuple[Any, int]] = []
        self._globals: list[tuple[dict[str, Any], str, Any]] = []
        self._class_attributes: list[tuple[type, str, Any]] = []
        self._cells: list[tuple[CellType, Any]] = []
        self._versions: list[tuple[Tensor, int]] = []
        seen: dict[int, Any] = {id(tensor): tensor for tensor in own}
        level = list(owners)
        for _ in range(_MAX_DEPTH):
            deeper = []
            for value in level:
                if not isinstance(value, _PLAIN) and id(value) not in seen:
                    seen[id(value)] = value
                    deeper += self._note(value)
            level = deeper

    def _note(self, value: Any) -> list[Any]:
        """Gives the objects that it refers to."""
        if isinstance(value, Tensor):
            if not value.is_inference():
                self._versions.append((value, torch_private.version(value)))
            return []
        if isinstance(value, ModuleType | Dataset):
            return []
        if isinstance(value, _CONTAINERS):
            return self._note_container(value)
        if isinstance(value, tuple):
            return list(value[:_MAX_ITEMS])
        if isinstance(value, MethodType):
            return [value.__self__, value.__func__]
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        if isinstance(value, partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, FunctionType):
            return [] if _is_library(value) else self._note_function(value)
        if isinstance(value, type):
            return self._note_class(value)
        return [type(value), *self._note_attributes(value)]

    def _note_container(self, container: Any) -> list[Any]:
        if len(container) > _MAX_ITEMS:
            self._lengths.append((container, len(container)))
            return []
        self._containers.append((container, _items(container)))
        return _items(container)

    def _note_attributes(self, owner: Any) -> list[Any]:
        attributes = getattr(owner, "__dict__", None)
        if not isinstance(attributes, dict) or type(owner).__module__ == "logging":
            return []
        self._containers.append((attributes, _items(attributes)))
        return [value for name, value in attributes.items() if name != torch_private.BUFFER_TABLE]

    def _note_function(self, function: FunctionType) -> list[Any]:
        space = function.__globals__
        used = [(space, name, space[name]) for name in function.__code__.co_names if name in space]
        cells = [(cell, _held_by(cell)) for cell in function.__closure__ or ()]
        self._globals += used
        self._cells += cells
        return [*(value for *_, value in used), *(value for _, value in cells)]

    def _note_class(self, kind: type) -> list[Any]:
        own = [base for base in kind.__mro__ if not _is_library(base)]
        attributes = [(base, name, value) for base in own for name, value in vars(base).items()]
        self._class_attributes += attributes
        return [value for _, name, value in attributes if not name.startswith("__") or name == "__call__"]

    def _undos(self) -> Iterator[Callable[[], None]]:
        """For each change that can be undone, a function that does so."""
        for container, items in self._containers:
            if not (items or container):  # most of a module's tables are empty
                continue
            now = _items(container)
            if len(now) != len(items) or not all(map(operator.is_, now, items)):
                yield partial(_refill, container, items)
        for space, name, value in self._globals:
            if space.get(name, _ABSENT) is not value:
                yield partial(operator.setitem, space, name, value)
        for kind, name, value in self._class_attributes:
            if vars(kind).get(name, _ABSENT) is not value:
                yield partial(setattr, kind, name, value)
        for cell, value in self._cells:
            if _held_by(cell) is not value:
                yield partial(setattr, cell, "cell_contents", value)

    def has_changed(self) -> bool:
        if any(len(container) != length for container, length in self._lengths):
            return True
        return any(torch_private.version(tensor) != version for tensor, version in self._versions) or any(self._undos())

    def restore(self) -> bool:
        """Undo what has changed since, as far as that can be done. Gives whether anything had."""
        changed = self.has_changed()
        for undo in self._undos():
            undo()
        return changed


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        count = len(items) // 2
        for key, value in zip(items[:count], items[count:], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)
