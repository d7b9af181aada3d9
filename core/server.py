"""The master's state, as an algorithm sees it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fedloom import optimizers
from fedloom.flat import FlatModel
from fedloom.job import Job
from fedloom.layout import Layout
from fedloom.seeding import derive, sample
from fedloom.tensors import Tensors, prefixed, under


class Server:
    def __init__(self, job: Job, model: Callable[[], FlatModel], layout: Callable[[], Layout]) -> None:
        #: The round in progress, from 1.
        self.round = 0
        #: The roster, sorted.
        self.clients: Sequence[str] = ()
        #: Checkpointed. Change it in `start` and `update` alone, since a round may be cut short before that.
        self.state: Tensors = {}
        #: JSON values to add to this round's metrics line.
        self.log: dict[str, Any] = {}
        #: Gives the master's own model, building it if need be. In `start`, it is the starting model.
        self.model = model
        self._job = job
        self._layout = layout
        self._optimizer: torch.optim.Optimizer | None = None
        self._restored: Tensors = {}

    def sample(self, count: int) -> list[str]:
        """A uniform sample of the roster that depends on the seed and the round alone."""
        return sample(self.clients, count, derive(self._job.seed, "cohort", self.round))

    def step(self, delta: Tensor) -> None:
        """Step the server optimizer on `state["parameters"]`, with the flat `delta` as its gradient."""
        settings, layout = self._job.server, self._layout()
        views = layout.split(self.state["parameters"])
        if self._optimizer is None:
            self._optimizer = optimizers.build(settings.optimizer, [nn.Parameter(view) for view in views])
            optimizers.import_state(self._optimizer, self._layout().names(), self._restored)
            self._restored = {}
        group = self._optimizer.param_groups[0]
        group["lr"] = self._optimizer.defaults["lr"] * settings.schedule.factor(self.round)
        for parameter, view, gradient in zip(group["params"], views, layout.split(delta), strict=True):
            parameter.data, parameter.grad = view, gradient
        optimizers.step(self._optimizer)
        for parameter in group["params"]:
            parameter.grad = None

    def snapshot(self) -> Tensors:
        """Everything to checkpoint. Not a copy."""
        kept = optimizers.export_state(self._optimizer, self._layout().names()) if self._optimizer else self._restored
        return prefixed("state", self.state) | prefixed("optimizer", kept)

    def restore(self, snapshot: Mapping[str, Tensor]) -> None:
        self.state, self._restored = under("state", snapshot), under("optimizer", snapshot)
        self._optimizer = None
