"""A table's model has sums and weights for each column, which would show the few rows that stand out in one."""

import logging
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from fedloom.config.protections import Protections
from fedloom.protos import control_pb2 as pb
from fedloom.tasks.tabular import Csv
from fedloom.worker.job import Workload
from fedloom.worker.rules import SiteRule
from fedloom.worker.trainers.batch_plan import BatchPlan
from fedloom.worker.work import WorkOutput

log = logging.getLogger("fedloom")


class RareValues(SiteRule):
    """A client trains with gaps in a column of which its round meets fewer than `min_examples` values.

    Without masks, a trait that so few of the client's rows have is hidden too: a category, or the numbers in a column
    that is otherwise constant. Those rows get the commonest value, since a gap would show them just as well.
    """

    def __init__(self, workload: Workload, minimum: int) -> None:
        self._task = workload.task
        self._minimum = minimum
        self._masks = Protections.of(workload.job).masks
        self._warned: set[tuple[str, str]] = set()
        #: By client, in how many columns its latest training has had values hidden.
        self._hidden: dict[str, int] = {}

    def filter_data(self, data: Any, batch_plan: BatchPlan) -> Any:
        if not isinstance(self._task, Csv) or type(data) is not TensorDataset:
            return data
        inputs, *others = data.tensors
        used = torch.cat([indices for indices, _ in batch_plan.draws()]).unique()
        features = self._task.schema.features
        parts = list(inputs.split([column.width for column in features], dim=1))
        hidden = 0
        for at, column in enumerate(features):
            part = parts[at]
            changed = self._without_rare_categories(part) if column.codes else self._without_rare_numbers(part, used)
            if changed is not None:
                parts[at] = changed
                hidden += 1
                self._warn_once(batch_plan.client, column.name)
        self._hidden[batch_plan.client] = hidden
        return TensorDataset(torch.cat(parts, dim=1), *others) if hidden else data

    def _without_rare_numbers(self, column: Tensor, used: Tensor) -> Tensor | None:
        filled = column.isfinite()
        if 0 < filled[used].sum() < self._minimum:
            return torch.full_like(column, torch.nan)
        values = column[filled]
        if self._masks or not len(values):
            return None
        distinct, counts = values.unique(return_counts=True)
        others = len(values) - int(counts.max())
        if 0 < others < min(self._minimum, int(counts.max())):
            return column.masked_fill(filled, distinct[counts.argmax()])
        return None

    def _without_rare_categories(self, one_hot: Tensor) -> Tensor | None:
        if self._masks:
            return None
        # A row with a gap has no 1. That is a category too, since the weights' gradients add up to the bias's.
        with_gaps = torch.cat([one_hot, 1 - one_hot.sum(1, keepdim=True)], dim=1)
        counts = with_gaps.sum(0)
        rare = (counts > 0) & (counts < self._minimum)
        commonest = int(counts.argmax())
        rare[commonest] = False
        if not rare.any():
            return None
        with_gaps[:, commonest] += with_gaps[:, rare].sum(1)
        with_gaps[:, rare] = 0
        return with_gaps[:, :-1]

    def release(self, work: pb.Work, output: WorkOutput) -> WorkOutput:
        """The metrics line counts them. Under masks, even a zero leaves, since the master hears the counts' names."""
        if work.kind == pb.Work.TRAIN and isinstance(self._task, Csv):
            hidden = sum(self._hidden.pop(client, 0) for client in work.clients)
            if hidden or self._masks:
                output.result.counts["blanked_columns"] = hidden
        return output

    def _warn_once(self, client: str, column: str) -> None:
        if (client, column) in self._warned:
            return
        self._warned.add((client, column))
        log.warning(
            "client %r trains without the rare values of the column %r, which fewer than %d rows have "
            "(policy.min_examples)",
            client,
            column,
            self._minimum,
        )
