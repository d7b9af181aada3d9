"""Cutting what the master sends into each rank's slice, and joining what the ranks send back."""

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
    size = -(-length // count)
    start = min(length, rank * size)
    return tensor.narrow(dim, start, min(size, length - start))


class Slices:
    """Knows three kinds of tensor by their names: flat ones that are laid out `like_parameters`, an optimizer's
    "prefix/parameter/key", and all others, which each rank has whole. Whole ones are in rank 0's host memory."""

    def __init__(
        self, ranks: Ranks, whole: Layout, dims: Mapping[str, int | None], like_parameters: Collection[str]
    ) -> None:
        self._ranks, self._dims = ranks, dims
        self._flat = {*like_parameters, *(f"algorithm/{name}" for name in like_parameters)}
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
        return self._entries.get(name.partition("/")[2].rpartition("/")[0]) if tensor.ndim else None

    def _cut(self, name: str, tensor: Tensor, rank: int) -> Tensor:
        if owner := self._owner(name, tensor):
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
            for name, tensor in (self._ranks.receive(rank) if rank else own).items():
                self._paste(whole, name, tensor, rank)
        return whole
