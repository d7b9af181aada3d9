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
from fedloom.worker.work import PreparedClient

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

    def _load(self, prepared: PreparedClient) -> Iterator[Loaded]:
        return self._loader.load(prepared.client.data, prepared.batch_plan.draws())

    def load_ahead(self, prepared: PreparedClient) -> None:
        """Load a small client's batches now, so that the master knows whose data it was that hung or crashed."""
        if self._loader.slices(prepared.client.data):
            return
        rest, held, size = self._load(prepared), [], 0
        while size < _HELD_BYTES and (loaded := next(rest, None)):
            held.append(loaded)
            size += sum(tensor.nbytes for tensor in tensors_in(loaded.batch))
        self._begun[prepared.client.id] = chain(held, rest)

    def steps(self, clients: Sequence[PreparedClient]) -> Iterator[list[Part]]:
        """Those with more steps must come first. A step's parts cover the clients that have yet to finish."""
        sets = [prepared.client.data for prepared in clients]
        alike = all(map(self._loader.slices, sets)) and len(set(map(_form, sets))) == 1
        if alike and all(sum(tensor.nbytes for tensor in data.tensors) <= _HELD_BYTES for data in sets):
            return self._from_tensors(clients, sets)
        return self._from_batches(clients)

    def _from_batches(self, clients: Sequence[PreparedClient]) -> Iterator[list[Part]]:
        sources = [self._begun.pop(prepared.client.id, self._load(prepared)) for prepared in clients]
        while step := [loaded for source in sources if (loaded := next(source, None))]:
            parts, start = [], 0
            for (examples, _), alike in groupby(step, lambda loaded: (loaded.examples, signature(loaded.batch))):
                batches = [loaded.batch for loaded in alike]
                parts.append(Part(slice(start, start := start + len(batches)), stacked(batches), examples))
            yield parts

    def _from_tensors(self, clients: Sequence[PreparedClient], sets: Sequence[TensorDataset]) -> Iterator[list[Part]]:
        """All their examples lie end to end on the device, so that a part's batch takes one lookup."""
        columns = zip(*(data.tensors for data in sets), strict=True)
        joined = to_device([torch.cat(column) for column in columns], self._device)
        offsets = accumulate((prepared.client.examples for prepared in clients), initial=0)
        sources = [prepared.batch_plan.indices(offset) for prepared, offset in zip(clients, offsets, strict=False)]
        while step := [indices for source in sources if (indices := next(source, None)) is not None]:
            parts, start = [], 0
            for examples, alike in groupby(step, len):
                indices = to_device(torch.from_numpy(np.concatenate(list(alike))), self._device)
                batch = [tensor.index_select(0, indices).unflatten(0, (-1, examples)) for tensor in joined]
                parts.append(Part(slice(start, start := start + len(indices) // examples), batch, examples))
            yield parts


def _form(data: TensorDataset) -> object:
    return tuple((tensor.shape[1:], tensor.dtype, tensor.device) for tensor in data.tensors)
