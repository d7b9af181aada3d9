"""Training and evaluating on batches that the ranks share."""

from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import tee
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset
from torch.utils.weak import WeakIdKeyDictionary

from fedloom.config.job import Job
from fedloom.errors import UnskippableError
from fedloom.evaluation.evaluator import Evaluator, Tick, shard
from fedloom.evaluation.means import Measured
from fedloom.evaluation.metrics import Meter, Reading, Totals
from fedloom.model.loader import Draw, Loaded, Loader
from fedloom.model.seeding import derive
from fedloom.model.tensors import Tensors, tensors_in
from fedloom.task import Task
from fedloom.worker.trainers.client import LocalClient
from fedloom.worker.trainers.sharded.model import ShardedModel
from fedloom.worker.trainers.sharded.ranks import Ranks


@dataclass(frozen=True)
class Portion:
    """A rank's part of a batch. A rank that gets no example must still run, on one that does not count."""

    batch: Any
    counts: bool


class PortionLoader(Loader):
    def __init__(self, job: Job, task: Task, model: ShardedModel, ranks: Ranks) -> None:
        super().__init__(task, ranks.device, job.cluster.loader_workers)
        self._rank = ranks.rank if model.splits_batches else 0
        self._count = ranks.count if model.splits_batches else 1

    def _portion(self, draw: Draw) -> Draw:
        indices, seed = draw
        own: Any = shard(indices, self._rank, self._count)  # type: ignore[arg-type]
        if len(own) == 0:
            own = indices[:1]
        if self._rank != 0:
            seed = derive(seed, self._rank)
        return own, seed

    def load(self, dataset: Dataset, draws: Iterable[Draw]) -> Generator[Portion, None, None]:
        to_load, to_count = tee(draws)
        for batch, (indices, _) in zip(super().load(dataset, map(self._portion, to_load)), to_count, strict=True):
            yield Portion(batch, self._rank < len(indices))


class ShardedClient(LocalClient):
    """One rank's part in a client's training. Whatever decides a step, all ranks work out together."""

    model: ShardedModel

    def __init__(self, ranks: Ranks, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._ranks = ranks
        self._pooled: Totals | None = None
        self._shared_unit: float | None = None
        #: Whether this rank's portion counts: in the latest batch, and in each that the algorithm still holds.
        self._latest_counts = True
        self._counts_of = WeakIdKeyDictionary()

    def pool_totals(self) -> None:
        """Add up the ranks' metrics after training. Until then, progress reports show rank 0's part."""
        self._pooled = self._ranks.pool(self.totals()) if self.model.splits_batches else None

    def totals(self) -> Totals:
        return self._pooled or super().totals()

    def evaluate(self, weights: Tensors | None = None, data: Any = None) -> dict[str, float]:
        raise UnskippableError("client.evaluate() needs a whole model. Use client.loss(), or remove cluster.parallel.")

    def _loaded(self, part: Portion) -> Loaded:
        self._latest_counts = part.counts
        for tensor in tensors_in(part.batch.batch):
            self._counts_of[tensor] = part.counts
        return part.batch

    def _new_part(self, batch: Any) -> Portion:
        """A batch with no tensor of an earlier one is taken to be made from the latest."""
        known = (self._counts_of[tensor] for tensor in tensors_in(batch) if tensor in self._counts_of)
        return Portion(super()._new_part(batch), next(known, self._latest_counts))

    def _weighs(self, batch: list[Any]) -> bool:
        return True

    def _unit(self, first: Measured) -> float:
        """All ranks must weigh alike, so each uses the unit of rank 0's first batch."""
        if self._shared_unit is None:
            own = float(super()._unit(first))
            units = self._ranks.exchange(repr(own).encode())
            self._shared_unit = float(units[0])
        return self._shared_unit

    def _forward(self, part: Portion) -> tuple[Measured, Reading | None]:
        results: list[Any] = []

        def forward() -> Tensor:
            results[:] = LocalClient._forward(self, part.batch)
            return results[0].loss

        loss = self.model.run(forward)
        measured, reading = results
        if not part.counts:
            return replace(measured, loss=loss, over=0), None
        return replace(measured, loss=loss), reading

    def _mean_and_divisor(self, loss_sum: Any, weight_sum: Any) -> tuple[Tensor, Any]:
        # A mean of the ranks' means would be wrong: they hold different counts.
        self.model.collect_gradients()
        ranks = self._ranks
        dtype = self.model.layout.dtype()
        sums = torch.stack([torch.as_tensor(value, device=ranks.device).to(dtype) for value in (loss_sum, weight_sum)])
        loss, count = super()._mean_and_divisor(*ranks.total(sums))
        return loss, count / ranks.count

    def _overflowed(self) -> bool:
        return any(self._ranks.poll(super()._overflowed()))

    def _clip(self, bound: float) -> None:
        torch.nn.utils.clip_grads_with_norm_(self.model.parameters, bound, self.model.gradient_norm())


class ShardedEvaluator(Evaluator):
    _model: ShardedModel
    _may_go_one_by_one = False  # all ranks must take the same number of passes

    def __init__(self, job: Job, task: Task, model: ShardedModel, ranks: Ranks, loader: PortionLoader) -> None:
        super().__init__(job, task, model)
        self._ranks = ranks
        self._loader = loader

    def _measure(self, dataset: Any, seed: int, starts: Sequence[int], tick: Tick) -> Totals:
        totals = super()._measure(dataset, seed, starts, tick)
        return self._ranks.pool(totals) if self._model.splits_batches else totals

    def _read(self, batch: Portion, meter: Meter) -> None:
        def forward() -> Tensor:
            Evaluator._read(self, batch.batch, meter if batch.counts else Meter({}))
            return torch.zeros(())

        self._model.run(forward)
