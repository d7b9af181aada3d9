"""Training and evaluating on batches that the ranks share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import tee
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from fedloom.evaluation.evaluator import Evaluator, shard
from fedloom.evaluation.metrics import Meter, Reading, Totals
from fedloom.model.loader import Draw, Loader
from fedloom.model.seeding import derive
from fedloom.worker.executors.client import LocalClient
from fedloom.worker.executors.sharded.model import ShardedModel

if TYPE_CHECKING:
    from fedloom.worker.executors.sharded.executor import ShardedSite


@dataclass(frozen=True)
class Portion:
    """A rank's part of a batch. A rank that gets no example must still run, on one that does not count."""

    batch: Any
    counts: bool


class PortionLoader(Loader):
    def __init__(self, site: "ShardedSite") -> None:
        super().__init__(site.task, site.ranks.device, site.job.cluster.loader_workers)
        self._rank, self._count = (site.ranks.rank, site.ranks.count) if site.model.splits_batches else (0, 1)

    def _portion(self, draw: Draw) -> Draw:
        indices, seed = draw
        own: Any = shard(indices, self._rank, self._count)  # type: ignore[arg-type]
        return own if len(own) else indices[:1], derive(seed, self._rank) if self._rank else seed

    def load(self, dataset: Dataset, draws: Iterable[Draw]) -> Iterator[Portion]:
        to_load, to_count = tee(draws)
        for batch, (indices, _) in zip(super().load(dataset, map(self._portion, to_load)), to_count, strict=True):
            yield Portion(batch, self._rank < len(indices))


def _pooled(site: "ShardedSite", totals: Totals) -> Totals:
    return site.ranks.pool(totals) if site.model.splits_batches else totals


class ShardedClient(LocalClient):
    model: ShardedModel
    _site: "ShardedSite"

    def __init__(self, site: "ShardedSite", *arguments: Any) -> None:
        super().__init__(site, *arguments)
        self.message = site.own_message
        self._pooled: Totals | None = None

    def pool_totals(self) -> None:
        """After training. Until then, progress reports show rank 0's part."""
        self._pooled = _pooled(self._site, self.totals())

    def totals(self) -> Totals:
        return self._pooled or super().totals()

    def _weighs(self, batch: list[Any]) -> bool:
        return True

    def _forward(self, part: Portion) -> tuple[Tensor, Any, Reading | None]:
        beside_loss: list[Any] = []

        def forward() -> Tensor:
            loss, *beside_loss[:] = LocalClient._forward(self, part.batch)
            return loss

        loss = self.model.run(forward)
        count, reading = beside_loss if part.counts else (0, None)
        return loss, count, reading

    def _conclude(self, weighted: Any, counted: Any) -> tuple[Tensor, Any]:
        # A mean of the ranks' means would be wrong: they hold different counts.
        self.model.collect_gradients()
        ranks, dtype = self._site.ranks, self.model.layout.dtype()
        sums = torch.stack([torch.as_tensor(value, device=ranks.device).to(dtype) for value in (weighted, counted)])
        loss, count = super()._conclude(*ranks.total(sums))
        return loss, count / ranks.count

    def _overflowed(self) -> bool:
        return any(self._site.ranks.poll(super()._overflowed()))

    def _clip(self, bound: float) -> None:
        torch.nn.utils.clip_grads_with_norm_(self.model.parameters, bound, self.model.gradient_norm())


class ShardedEvaluator(Evaluator):
    def __init__(self, site: "ShardedSite", tick: Callable[[], None]) -> None:
        super().__init__(site.job, site.task, site.model, tick)
        self._site, self._loader = site, site.loader

    def _measure(self, dataset: Any, seed: int, starts: Sequence[int]) -> Totals:
        return _pooled(self._site, super()._measure(dataset, seed, starts))

    def _read(self, batch: Portion, meter: Meter) -> None:
        def forward() -> Tensor:
            Evaluator._read(self, batch.batch, meter if batch.counts else Meter({}))
            return torch.zeros(())

        self._site.model.run(forward)
