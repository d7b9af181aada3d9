"""Weighted means in a fixed order: of clients into a group on a worker, and of groups into a round on the master."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fedloom.algorithm import Upload
from fedloom.config.job import Weighting
from fedloom.evaluation.direction import lower_is_better
from fedloom.model.tensors import Recycler, Tensors


@dataclass(frozen=True)
class Weight:
    """`size · exp(exponent)`, kept apart since exp(metric / temperature) overflows."""

    size: float = 0.0
    exponent: float = -math.inf

    def __add__(self, other: "Weight") -> "Weight":
        if not (self.size and other.size):
            return self if self.size else other
        top = max(self.exponent, other.exponent)
        return Weight(self._at(top) + other._at(top), top)

    def __truediv__(self, whole: "Weight") -> float:
        return self._at(whole.exponent) / whole.size

    def _at(self, exponent: float) -> float:
        return self.size * math.exp(self.exponent - exponent)


def weight_of(weighting: Weighting, examples: int, score: float) -> Weight:
    if weighting.name == "softmax":
        sign = -1 if lower_is_better(weighting.metric or "", weighting.mode) else 1
        return Weight(1.0, sign * score / weighting.temperature)
    return Weight(float(examples) if weighting.name == "examples" else 1.0, 0.0)


def total(weights: Iterable[Weight]) -> Weight:
    return sum(weights, Weight())


class Fold:
    """A weighted sum is held divided by its weight so far. That takes one pass for each addition and none
    at the end, cannot overflow, and leaves a single client's delta exactly as it was."""

    def __init__(self, uploads: Mapping[str, Upload], memory: Recycler) -> None:
        self.tensors: Tensors = {}
        self._uploads, self._memory, self._weight = uploads, memory, Weight()

    def add(self, tensors: Mapping[str, Tensor], weight: Weight) -> None:
        self._weight += weight
        for name, tensor in tensors.items():
            if name not in self.tensors:
                self.tensors[name] = self._memory.empty(name, tensor.shape, tensor.dtype, tensor.device).copy_(tensor)
            elif self._uploads[name].reduce == "mean":
                self.tensors[name].lerp_(tensor, weight / self._weight)
            elif self._uploads[name].reduce == "sum":
                self.tensors[name].add_(tensor)
            else:
                torch.maximum(self.tensors[name], tensor, out=self.tensors[name])
