"""The columns that `csv` standardizes, under DP-SGD: their sums are noisy ones, which a client adds in round 1."""

import logging
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fedloom.dpsgd.accountant import Steps
from fedloom.dpsgd.scaling import noisy_sums
from fedloom.system.text import some_of
from fedloom.task import is_built_in
from fedloom.worker.trainers.context import TrainingContext

_ROWS_AT_ONCE = 4096

log = logging.getLogger("fedloom")


class NoisyScaling:
    def __init__(self, context: TrainingContext) -> None:
        """Keeps the model from adding up what it sees. Only a built-in task is known to give it its first inputs."""
        self._context = context
        layers: Iterable[Any] = context.model.module.modules() if is_built_in(type(context.task)) else ()
        self._layer: Any = next((layer for layer in layers if hasattr(layer, "adds_up")), None)
        self.columns = 0
        self._has_warned = False
        if self._layer is not None:
            self._layer.adds_up = False
            self.columns = self._layer.sums.shape[1]

    def add(self, data: Any, cost: Steps, key: bytes) -> None:
        """The client has paid `cost` for it."""
        sums = self._layer.sums
        sums += noisy_sums(self._cells(data), cost, key).to(sums.device)

    def _cells(self, data: Any) -> Tensor:
        draws = ((rows, 0) for rows in torch.arange(len(data)).split(_ROWS_AT_ONCE))
        return torch.cat(
            [loaded.batch[0][:, : self.columns].cpu() for loaded in self._context.loader.load(data, draws)]
        )

    def warn_of_unscaled(self) -> None:
        """For the global model, once it has all clients' sums."""
        task: Any = self._context.task
        mean, square = self._layer.sums[1:] / self._layer.sums[0]
        has_spread = (square > mean.square()).tolist()
        unscaled = [column.name for column, known in zip(task.schema.features, has_spread, strict=False) if not known]
        if unscaled and not self._has_warned:
            self._has_warned = True
            log.warning(
                "the model does not use %s, since the noise hides the values. Give task.scale for such a column",
                some_of(unscaled),
            )
