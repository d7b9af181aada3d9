"""What stays in a worker's memory from one client to the next."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from torch import Tensor

from fedloom.config.job import Job
from fedloom.evaluation.evaluator import Evaluator
from fedloom.evaluation.means import Loss
from fedloom.model.flat import FlatModel
from fedloom.model.loader import Loader
from fedloom.model.streams import Streams, streams_in_passes
from fedloom.task import Metric, Task, overrides
from fedloom.worker.trainers.batch_plan import BatchPlan
from fedloom.worker.trainers.capture import Compiled, Graphs


@dataclass
class TrainingContext:
    job: Job
    task: Task
    metrics: Mapping[str, Metric]
    #: The resident model, on which every client trains in turn.
    model: FlatModel
    loader: Loader
    compiled: Compiled | None = None
    graphs: Graphs | None = None
    #: The algorithm's `extra_loss`, if it has one.
    extra_loss: Callable[[Any, Any, Any], Tensor | float] | None = None
    #: Whether the round decides where a client goes on in its data. A stored position would show that it was sampled.
    position_by_round: bool = False
    #: Whether a user's code gets the batches. If not, those that a step accumulates need not be joined for it.
    shows_batches: bool = False
    #: The random generators that the task and the model hold.
    streams: Streams = field(init=False)
    #: One for all clients, so that the task's loss is probed once.
    loss: Loss = field(init=False)

    def __post_init__(self) -> None:
        self.streams = streams_in_passes(self.task, self.model.module)
        self.loss = Loss(self.task)
        self._has_sampler = overrides(self.task, "make_sampler")

    @cached_property
    def evaluator(self) -> Evaluator:
        """For an algorithm that scores a model on a client's data."""
        return Evaluator(self.job, self.task, self.model)

    def batch_plan(self, round: int, client: str, data: Any, position: int = 0) -> BatchPlan:
        sampler = partial(self.task.make_sampler, data) if self._has_sampler else None
        settings = self.job.client
        if settings.steps and self.position_by_round:
            position = (round - 1) * settings.steps * settings.accumulate
        return BatchPlan(self.job, round, client, len(data), position, sampler)
