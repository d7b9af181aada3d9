"""A few examples on which to try a task before it trains: a client's own, or made-up ones of the same shapes."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedloom.model.seeding import seed_all
from fedloom.model.streams import seeded, streams_of
from fedloom.model.tensors import map_tensors

#: The examples in a batch that is tried.
_SIZE = 8
#: For each kind of made-up batch: its least whole number, and whether its floats are whole too. One kind may suit
#: labels, and another flags or lengths.
_KINDS = ((0, False), (0, True), (1, False))


def read(data: Any, count: int) -> list[Any]:
    """At most `count` examples, from all over the data set, since it may be sorted by label."""
    seed_all(0)
    indices = torch.linspace(0, len(data) - 1, min(count, len(data)), dtype=torch.float64).long().tolist()
    with seeded(streams_of({"data": data}), 0), torch.no_grad():
        return [data[index] for index in indices]


def batches_of(examples: Sequence[Any]) -> list[Sequence[Any]]:
    """Batches of at least two examples, each of which draws from the whole list."""
    if len(examples) == 1:
        return [[*examples, *examples]]
    count = math.ceil(len(examples) / _SIZE)
    return [examples[start::count] for start in range(count)]


def made_up(example: Any) -> Iterator[list[Any]]:
    """Some batches of examples that have none of this one's numbers."""
    generator = torch.Generator().manual_seed(0)
    for least, whole in _KINDS:
        tensor_like = partial(_tensor_like, generator, least, whole)
        yield [map_tensors(tensor_like, example, partial(_leaf_like, tensor_like)) for _ in range(_SIZE)]


def _tensor_like(generator: torch.Generator, least: int, whole: bool, tensor: Tensor) -> Tensor:
    values = torch.rand(tensor.shape, generator=generator)
    if whole or not tensor.is_floating_point():
        values = values.round() + least
    return values.to(tensor.dtype)


def _leaf_like(tensor_like: Callable[[Tensor], Tensor], leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "biuf":
        array = tensor_like(torch.from_numpy(np.zeros(leaf.shape, leaf.dtype))).numpy()
        return array if isinstance(leaf, np.ndarray) else array[()]
    if type(leaf) in (bool, int, float):
        kind = type(leaf)
        zero = torch.tensor(kind())
        return kind(tensor_like(zero))
    return leaf
