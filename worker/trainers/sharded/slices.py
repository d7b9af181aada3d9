"""Cutting what the master sends into each rank's slice, and joining what the ranks send back."""

import math
from collections.abc import Collection, Iterator, Mapping

import torch
from torch import Tensor

from fedloom.model.layout import Entry, Layout
from fedloom.model.tensors import Tensors
from fedloom.worker.trainers.sharded.ranks import Ranks


def slice_of(tensor: Tensor, dim: int | None, rank: int, count: int) -> Tensor:
    """A view, cut where DTensor's `Shard` cuts: the last ranks may get less, or nothing."""
    if dim is None:
        return tensor
    length = tensor.shape[dim]
    size = math.ceil(length / count)
    start = min(length, rank * size)
    return tensor.narrow(dim, start, min(size, length - start))


class Slices:
    """It tells three kinds of tensor by their names, and whole ones are in rank 0's host memory.

    - A flat tensor that is `parameter_shaped` is cut as the parameters are.
    - An optimizer's state, named "prefix/parameter/key", is cut as its parameter is.
    - Each rank has any other tensor whole.
    """

    def __init__(
        self, ranks: Ranks, whole: Layout, dims: Mapping[str, int | None], parameter_shaped: Collection[str]
    ) -> None:
        self._ranks = ranks
        self._dims = dims
        self._flat = {*parameter_shaped, *(f"algorithm/{name}" for name in parameter_shaped)}
        self._entries = {entry.name: entry for entry in whole.entries["parameters"]}
        self._size = whole.sizes["parameters"]
        outline = torch.empty(self._size, device="meta")
        self._sizes = [sum(part.numel() for part in self._parts(outline, rank)) for rank in range(ranks.count)]

    def _parts(self, flat: Tensor, rank: int) -> Iterator[Tensor]:
        for name, entry in self._entries.items():
            yield slice_of(entry.view(flat), self._dims[name], rank, self._ranks.count)

    def _pairs(self, whole: Tensor, sliced: Tensor, rank: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Matching views of a whole flat tensor and of a rank's."""
        parts = list(self._parts(whole, rank))
        for part, stretch in zip(parts, sliced.split([part.numel() for part in parts]), strict=True):
            yield part, stretch.view(part.shape)

    def _owner(self, name: str, tensor: Tensor) -> Entry | None:
        """The parameter whose optimizer state this is. A scalar, such as a step counter, is not cut."""
        if tensor.ndim == 0:
            return None
        parameter = name.partition("/")[2].rpartition("/")[0]
        return self._entries.get(parameter)

    def _cut(self, name: str, tensor: Tensor, rank: int) -> Tensor:
        owner = self._owner(name, tensor)
        if owner:
            return slice_of(tensor, self._dims[owner.name], rank, self._ranks.count)
        if name not in self._flat:
            return tensor
        sliced = tensor.new_empty(self._sizes[rank])
        for part, stretch in self._pairs(tensor, sliced, rank):
            stretch.copy_(part)
        return sliced

    def _paste(self, whole: Tensors, name: str, tensor: Tensor, rank: int) -> None:
        owner = self._owner(name, tensor)
        if not owner and name not in self._flat:
            whole.setdefault(name, tensor.cpu())
            return
        if name not in whole:
            whole[name] = torch.zeros(owner.shape if owner else self._size, dtype=tensor.dtype)
        if owner:
            slice_of(whole[name], self._dims[owner.name], rank, self._ranks.count).copy_(tensor)
        else:
            for part, stretch in self._pairs(whole[name], tensor, rank):
                part.copy_(stretch)

    def scatter(self, whole: Tensors) -> Tensors:
        """This rank's slices of rank 0's tensors, on its device."""
        ranks = self._ranks
        if ranks.rank:
            own = ranks.receive(0)
        else:
            for rank in range(1, ranks.count):
                ranks.send(rank, {name: self._cut(name, tensor, rank) for name, tensor in whole.items()})
            own = {name: self._cut(name, tensor, 0) for name, tensor in whole.items()}
        return {name: tensor.to(ranks.device) for name, tensor in own.items()}

    def gather(self, own: Tensors) -> Tensors:
        """The whole tensors on rank 0, and nothing on the others."""
        whole: Tensors = {}
        if self._ranks.rank:
            self._ranks.send(0, own)
            return whole
        for rank in range(self._ranks.count):
            slices = own if rank == 0 else self._ranks.receive(rank)
            for name, tensor in slices.items():
                self._paste(whole, name, tensor, rank)
        return whole
