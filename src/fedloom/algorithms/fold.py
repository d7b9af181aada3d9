"""Reducing uploads in a fixed order: clients into a group on a worker, groups into a round on the master."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fedloom.algorithm import Upload
from fedloom.algorithms.weighting import Weight
from fedloom.model.tensors import Tensors


class Fold:
    """A weighted sum is held divided by its weight so far. That takes one pass for each addition and none
    at the end, cannot overflow, and leaves a single client's delta exactly as it was."""

    def __init__(self, uploads: Mapping[str, Upload], spare: Tensors) -> None:
        """`spare` holds memory from an earlier fold, which is faster to use again than to allocate."""
        self.tensors: Tensors = {}
        self.weight = Weight()
        self._uploads, self._spare = uploads, spare

    def add(self, tensors: Mapping[str, Tensor], weight: Weight) -> None:
        self.weight += weight
        for name, tensor in tensors.items():
            if name not in self.tensors:
                self.tensors[name] = self._place_for(name, tensor).copy_(tensor)
            elif self._uploads[name].reduce == "mean":
                self.tensors[name].lerp_(tensor, weight / self.weight)
            elif self._uploads[name].reduce == "sum":
                self.tensors[name].add_(tensor)
            else:
                torch.maximum(self.tensors[name], tensor, out=self.tensors[name])

    def _place_for(self, name: str, tensor: Tensor) -> Tensor:
        spare = self._spare.get(name)
        if spare is None or (spare.shape, spare.dtype) != (tensor.shape, tensor.dtype):
            spare = self._spare[name] = torch.empty_like(tensor)
        return spare
