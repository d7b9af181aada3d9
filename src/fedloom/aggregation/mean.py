"""Weighted means in a fixed order: of clients into a group on a worker, and of groups into a round on the master."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fedloom.algorithm import Upload
from fedloom.config.training import Weighting
from fedloom.evaluation.direction import lower_is_better
from fedloom.model.tensors import Recycler, Tensors

#: Values that `merge` takes at once on a CPU, so that they stay in its cache.
_CACHED = 1 << 16
#: Values that `add_difference` takes at once. With fewer, the calls cost more than the cache saves.
_FUSED = 1 << 18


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


def merge(upload: Upload, total: Tensor, tensor: Tensor, share: float) -> None:
    """Add `tensor` to `total`, in a mean of which it has this `share`, with the same bits on any device.

    `lerp` would not do: whether it rounds between its product and its sum depends on the processor.
    """
    if upload.reduce == "sum":
        total.add_(tensor)
    elif upload.reduce == "max":
        torch.maximum(total, tensor, out=total)
    else:
        # It starts from the nearer end, as `lerp` does, or a value that hardly counts could round the other away.
        factor, size = torch.tensor(share if share < 0.5 else share - 1, dtype=total.dtype), len(total)
        scratch = total.new_empty(min(size, _CACHED if total.is_cpu else _CACHED << 8))
        for ours, theirs in zip(total.split(len(scratch)), tensor.split(len(scratch)), strict=True):
            step = torch.sub(theirs, ours, out=scratch[: len(ours)]).mul_(factor)
            torch.add(ours if share < 0.5 else theirs, step, out=ours)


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
            else:
                merge(self._uploads[name], self.tensors[name], tensor, 1)

    def add_difference(self, name: str, start: Tensor, end: Tensor, weight: Weight) -> None:
        """Add `start - end` to a mean, and set `end` to `start`. Each slice is read from memory once."""
        self._weight += weight
        if first := name not in self.tensors:
            self.tensors[name] = self._memory.empty(name, start.shape, start.dtype, start.device)
        tensors = (self.tensors[name], start, end)
        slices = zip(*(tensor.split(_FUSED) for tensor in tensors), strict=True) if len(start) > _FUSED else [tensors]
        for mean, old, new in slices:
            if first:
                torch.sub(old, new, out=mean)
            else:
                mean.lerp_(torch.sub(old, new, out=new), weight / self._weight)
            new.copy_(old)
