"""Random generators that a data set, model or task holds itself.

Unless it is seeded, such a generator repeats its draws in each new loader process. Without loader processes, its draws
depend on what the worker did before. A generator that is made later, or that lives in compiled code, is not found.
"""

import random
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache, partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from fedloom.model.seeding import derive
from fedloom.task import Task

_GENERATORS = (np.random.RandomState, np.random.Generator, torch.Generator, random.Random)
_LEAVES = (torch.Tensor, np.ndarray, str, bytes, int, float, type(None), type, ModuleType, random.SystemRandom)
_SEEDED_ANYWAY = (torch.default_generator, random.seed.__self__, np.random.rand.__self__)  # type: ignore[attr-defined]
#: How many objects deep a generator may lie. Data sets and lists do not count, since libraries nest those freely.
_MAX_DEPTH = 8
#: A longer container is taken for data, unless it begins with a data set or a generator.
_MAX_ITEMS = 64

#: Generators by the path to them, which is the same in every process.
Streams = dict[str, Any]


def _globals_used_by(function: FunctionType) -> list[tuple[Mapping[str, Any], str]]:
    """The global generators that a function uses, each as its namespace and its name."""
    space = function.__globals__
    return [(space, name) for name in function.__code__.co_names if isinstance(space.get(name), _GENERATORS)]


@lru_cache(1024)
def _shared_by(kind: type) -> list[tuple[Mapping[str, Any], str]]:
    """A class's own generators, and the global ones that its methods use."""
    places: list[tuple[Mapping[str, Any], str]] = []
    for space in map(vars, kind.__mro__):
        for name, value in space.items():
            if isinstance(value, _GENERATORS):
                places.append((space, name))
            elif isinstance(value, FunctionType):
                places += _globals_used_by(value)
    return places


def _parts(value: Any) -> list[tuple[Any, Any]]:
    """What an object refers to, each part with its name or index."""
    if isinstance(value, list | tuple | dict):
        items = dict.values(value) if isinstance(value, dict) else value
        if len(items) > _MAX_ITEMS and not isinstance(next(iter(items)), (Dataset, *_GENERATORS)):
            return []
        return list(enumerate(items))
    if isinstance(value, FunctionType):
        empty_cell = CellType()
        captured = [cell.cell_contents for cell in value.__closure__ or () if cell != empty_cell]
        used = [(name, space[name]) for space, name in _globals_used_by(value)]
        return [*enumerate(captured), *used]
    if isinstance(value, MethodType):
        return [("self", value.__self__)]
    if isinstance(value, partial):
        return list(enumerate([value.func, value.args, value.keywords]))
    attributes = getattr(value, "__dict__", {})
    shared = [(name, space[name]) for space, name in _shared_by(type(value))]  # type: ignore[arg-type]
    return [*attributes.items(), *shared]


def streams_of(owners: Mapping[str, Any]) -> Streams:
    """The generators within reach of these objects' attributes."""
    found: Streams = {}
    seen = set(map(id, _SEEDED_ANYWAY))
    waiting = deque((path, value, False, 0) for path, value in owners.items())
    while waiting:
        path, value, in_task, depth = waiting.popleft()
        if id(value) in seen or depth == _MAX_DEPTH:
            continue
        if in_task and isinstance(value, Dataset):  # a task may hold every client's data, which is too much
            continue
        seen.add(id(value))
        if isinstance(value, _GENERATORS):
            while path in found:  # an object's generator may hide its class's, as in MONAI's transforms
                path += "'"
            found[path] = value
            continue
        in_task = in_task or isinstance(value, Task)
        if not isinstance(value, Dataset | list | tuple):
            depth += 1
        parts = [(key, part) for key, part in _parts(value) if not isinstance(part, _LEAVES)]
        waiting.extend((f"{path}.{key}", part, in_task, depth) for key, part in parts)
    return found


def streams_in_passes(task: Task, module: torch.nn.Module) -> Streams:
    """The generators that `forward`, the loss or a layer may draw from."""
    layers = {f"model.{path}": layer for path, layer in module.named_modules()}
    return streams_of({"task": task} | layers)


def _reseed(generator: Any, seed: int) -> Any:
    """Seed the generator, and return a function that restores its state."""
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        undo: Any = partial(setattr, bits, "state", bits.state)
        bits.state = type(bits)(seed).state
    elif isinstance(generator, np.random.RandomState):
        undo = partial(generator.set_state, generator.get_state(legacy=False))
        generator.seed(seed & 0xFFFFFFFF)
    elif isinstance(generator, torch.Generator):
        undo = partial(generator.set_state, generator.get_state())
        generator.manual_seed(seed)
    else:
        undo = partial(generator.setstate, generator.getstate())
        generator.seed(seed)
    return undo


@contextmanager
def seeded(streams: Streams, seed: int) -> Iterator[None]:
    """Each generator gets its state back afterwards, since the task may yet split its data with it."""
    undos = [_reseed(generator, derive(seed, path)) for path, generator in streams.items()]
    try:
        yield
    finally:
        for undo in undos:
            undo()
