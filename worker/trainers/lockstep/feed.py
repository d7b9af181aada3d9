"""The batches of a stack's clients, step by step."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from fedloom.model.batched import signature, stacked
from fedloom.model.loader import Loaded, Loader
from fedloom.model.own_dropout import generators_of
from fedloom.model.seeding import derive
from fedloom.model.tensors import tensors_in, to_device
from fedloom.worker.trainers.batch_plan import BatchPlan
from fedloom.worker.work import PreparedClient

#: The most bytes of a client's data that are copied or loaded before its steps.
_HELD_BYTES = 4 << 20


class StackedBatch(NamedTuple):
    """The batches of neighbours in a stack. They have one shape, and so share a pass. A step has one or more parts."""

    rows: slice
    batch: Any
    #: The examples in each client's batch.
    examples: int
    #: Whether it is rows of tensors, so that none of the user's code has run to load it.
    is_sliced: bool = False
    #: For `OwnDropout`, if each client must drop what it would drop alone.
    generators: Tensor | None = None

    @property
    def inputs(self) -> tuple[Any, Tensor | None]:
        """All that a pass reads, beside the weights."""
        return self.batch, self.generators


class Feed:
    def __init__(self, loader: Loader, device: torch.device, own_dropout: bool = False) -> None:
        self._own_dropout = own_dropout
        self._loader = loader
        self._device = device
        self._loaded_ahead: dict[str, Iterator[Loaded]] = {}

    def _load(self, prepared: PreparedClient) -> Iterator[Loaded]:
        return self._loader.load(prepared.client.data, prepared.batch_plan.draws())

    def load_ahead(self, prepared: PreparedClient) -> None:
        """Load a small client's batches now, so that the master knows whose data it was that hung or crashed."""
        if self._loader.slices(prepared.client.data):
            return
        rest = self._load(prepared)
        held = []
        size = 0
        for loaded in rest:
            held.append(loaded)
            size += sum(tensor.nbytes for tensor in tensors_in(loaded.batch))
            if size >= _HELD_BYTES:
                break
        self._loaded_ahead[prepared.client.id] = chain(held, rest)

    def steps(self, clients: Sequence[PreparedClient]) -> Iterator[list[StackedBatch]]:
        """Each step's batches, for the clients that have yet to finish. Clients with more steps must come first."""
        sets = [prepared.client.data for prepared in clients]
        steps = self._from_tensors(clients, sets) if self._can_join(sets) else self._from_batches(clients)
        return _with_generators(steps, clients) if self._own_dropout else steps

    def _can_join(self, sets: Sequence[Any]) -> bool:
        """Whether the data sets are small, and made of tensors of one form."""
        if not all(map(self._loader.slices, sets)) or len(set(map(_form, sets))) != 1:
            return False
        return sum(tensor.nbytes for tensor in max(sets, key=len).tensors) <= _HELD_BYTES

    def _from_batches(self, clients: Sequence[PreparedClient]) -> Iterator[list[StackedBatch]]:
        sources = [self._loaded_ahead.pop(prepared.client.id, self._load(prepared)) for prepared in clients]
        for step in _side_by_side(sources):
            parts = []
            start = 0
            for (examples, _), alike in groupby(step, lambda loaded: (loaded.examples, signature(loaded.batch))):
                batches = [loaded.batch for loaded in alike]
                end = start + len(batches)
                parts.append(StackedBatch(slice(start, end), stacked(batches), examples))
                start = end
            yield parts

    def _from_tensors(
        self, clients: Sequence[PreparedClient], sets: Sequence[TensorDataset]
    ) -> Iterator[list[StackedBatch]]:
        """All their examples lie end to end on the device, so that a part's batch takes one lookup."""
        columns = zip(*(data.tensors for data in sets), strict=True)
        joined = to_device([torch.cat(column) for column in columns], self._device)
        offsets = accumulate((prepared.client.examples for prepared in clients), initial=0)
        placed = zip((prepared.batch_plan for prepared in clients), offsets, strict=False)
        blocks = [zip(*block, strict=True) for _, block in groupby(placed, lambda pair: pair[0].cuts)]
        for step in _side_by_side([BatchPlan.side_by_side(plans, starts) for plans, starts in blocks]):
            parts = []
            start = 0
            for examples, alike in groupby(step, lambda block: block.shape[1]):
                indices = to_device(torch.from_numpy(np.concatenate(list(alike), axis=None)), self._device)
                rows = len(indices) // examples
                batch = [tensor.index_select(0, indices).view(rows, examples, *tensor.shape[1:]) for tensor in joined]
                parts.append(StackedBatch(slice(start, start + rows), batch, examples, is_sliced=True))
                start += rows
            yield parts


def _with_generators(
    steps: Iterator[list[StackedBatch]], clients: Sequence[PreparedClient]
) -> Iterator[list[StackedBatch]]:
    for step, parts in enumerate(steps):
        seeds = [derive(prepared.batch_plan.seed, step) for prepared in clients[: parts[-1].rows.stop]]
        yield [part._replace(generators=generators_of(seeds[part.rows])) for part in parts]


def _side_by_side(sources: Sequence[Iterator[Any]]) -> Iterator[list[Any]]:
    """The next item of each source that has one, until none has."""
    while True:
        items = [next(source, None) for source in sources]
        step = [item for item in items if item is not None]
        if not step:
            return
        yield step


def _form(data: TensorDataset) -> object:
    return tuple((tensor.shape[1:], tensor.dtype, tensor.device) for tensor in data.tensors)
