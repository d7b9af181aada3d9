"""From a round's uploads, one group at a time, to what the algorithm updates the model with."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from fedloom.algorithm import Upload
from fedloom.algorithms.fold import Fold
from fedloom.algorithms.weighting import Weight
from fedloom.model.tensors import Tensors

_SLICE = 1 << 20


def clip_norm(delta: Tensor, bound: float) -> None:
    """Scale `delta` in place so that its norm is at most `bound`."""
    # In float64, where the square of a hostile value cannot overflow.
    norm = math.hypot(*(float(torch.linalg.vector_norm(part, dtype=torch.float64)) for part in delta.split(_SLICE)))
    if norm > bound:
        factor = bound / norm * (1 - 1e-6)  # so that rounding cannot carry it past the bound
        for part in delta.split(_SLICE):
            part.copy_(part.double() * factor)


class Mean:
    def __init__(self, uploads: Mapping[str, Upload], spare: Tensors) -> None:
        self._fold = Fold(uploads, spare)

    def add(self, tensors: Tensors, weight: Weight) -> None:
        """The tensors are valid during the call alone."""
        self._fold.add(tensors, weight)

    def result(self) -> Tensors:
        """Empty when there is nothing to update the model with."""
        return self._fold.tensors
