"""The batches of a stack's clients, step by step."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import TensorDataset

from fedloom.model.batched import signature, stacked
from fedloom.model.loader import Loaded, Loader
from fedloom.model.tensors import tensors_in, to_device
from fedloom.worker.executors.serial import Member

#: The most bytes of a client's data that are copied or loaded before its steps.
_HELD_BYTES = 4 << 20


class Part(NamedTuple):
    """Neighbours in a stack whose batches have one shape, so that they can share a pass."""

    rows: slice
    batch: Any
    #: In each one's batch.
    examples: int


class Feed:
    def __init__(self, loader: Loader, device: torch.device) -> None:
        self._loader, self._device = loader, device
        self._begun: dict[str, Iterator[Loaded]] = {}

    def _load(self, member: Member) -> Iterator[Loaded]:
        return self._loader.load(member.client.data, member.plan.draws())

    def load_ahead(self, member: Member) -> None:
        """Load a small client's batches now, so that the master knows whose data it was that hung or crashed."""
        if self._loader.slices(member.client.data):
            return
        rest, held, size = self._load(member), [], 0
        while size < _HELD_BYTES and (loaded := next(rest, None)):
            held.append(loaded)
            size += sum(tensor.nbytes for tensor in tensors_in(loaded.batch))
        self._begun[member.client.id] = chain(held, rest)

    def steps(self, members: Sequence[Member]) -> Iterator[list[Part]]:
        """Those with more steps must come first. A step's parts cover the members that have yet to finish."""
        sets = [member.client.data for member in members]
        alike = all(map(self._loader.slices, sets)) and len(set(map(_form, sets))) == 1
        if alike and all(sum(tensor.nbytes for tensor in data.tensors) <= _HELD_BYTES for data in sets):
            return self._from_tensors(members, sets)
        return self._from_batches(members)

    def _from_batches(self, members: Sequence[Member]) -> Iterator[list[Part]]:
        sources = [self._begun.pop(member.client.id, self._load(member)) for member in members]
        while step := [loaded for source in sources if (loaded := next(source, None))]:
            parts, start = [], 0
            for (examples, _), alike in groupby(step, lambda loaded: (loaded.examples, signature(loaded.batch))):
                batches = [loaded.batch for loaded in alike]
                parts.append(Part(slice(start, start := start + len(batches)), stacked(batches), examples))
            yield parts

    def _from_tensors(self, members: Sequence[Member], sets: Sequence[TensorDataset]) -> Iterator[list[Part]]:
        """All their examples lie end to end on the device, so that a part's batch takes one lookup."""
        columns = zip(*(data.tensors for data in sets), strict=True)
        joined = to_device([torch.cat(column) for column in columns], self._device)
        offsets = accumulate((member.client.examples for member in members), initial=0)
        sources = [member.plan.indices(offset) for member, offset in zip(members, offsets, strict=False)]
        while step := [indices for source in sources if (indices := next(source, None)) is not None]:
            parts, start = [], 0
            for examples, alike in groupby(step, len):
                indices = to_device(torch.from_numpy(np.concatenate(list(alike))), self._device)
                batch = [tensor.index_select(0, indices).unflatten(0, (-1, examples)) for tensor in joined]
                parts.append(Part(slice(start, start := start + len(indices) // examples), batch, examples))
            yield parts


def _form(data: TensorDataset) -> object:
    return tuple((tensor.shape[1:], tensor.dtype, tensor.device) for tensor in data.tensors)
