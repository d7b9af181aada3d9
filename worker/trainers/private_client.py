"""A client that trains by DP-SGD. The algorithm gets nothing of its data but noisy gradients, one for each step."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from functools import cached_property
from itertools import islice, tee
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedloom.dpsgd.gradients import ClippedSum
from fedloom.dpsgd.persons import all_rows
from fedloom.dpsgd.rules import KEY
from fedloom.dpsgd.spending import DpSgd
from fedloom.dpsgd.traces import Traces, buffer_digests, check_unchanged
from fedloom.errors import UnskippableError
from fedloom.model.advice import advise
from fedloom.model.devices import autocast
from fedloom.model.loader import Draw
from fedloom.model.noise import key_for, uniform
from fedloom.model.seeding import derive, seed_all
from fedloom.model.streams import seeded
from fedloom.model.tensors import Tensors
from fedloom.worker.trainers.batch_plan import BatchPlan
from fedloom.worker.trainers.client import LocalClient
from fedloom.worker.trainers.context import TrainingContext
from fedloom.worker.trainers.private_passes import OneByOne, Sample, choose_passes


def _misuse(what: str) -> UnskippableError:
    return UnskippableError(
        f"with {KEY}, the algorithm may take only client.backward(batch) from the data, once for each of "
        f"client.batches(), and this one {what}. Use another algorithm, or remove privacy."
    )


class Pass(NamedTuple):
    output: Any
    target: Any
    loss: Tensor


def forward_and_loss(context: TrainingContext, batch: Any, client: LocalClient | None) -> Pass:
    """With a `client`, the loss includes the algorithm's extra loss."""
    output, target = context.task.forward(context.model.module, batch)
    loss = context.task.loss(output, target)
    if not (isinstance(loss, Tensor) and loss.numel() == 1):
        raise UnskippableError("the task's loss() must give a tensor of one number")
    if client and context.extra_loss:
        loss = loss + context.extra_loss(client, batch, output)
    return Pass(output, target, loss.reshape(()))


class _HiddenExamples:
    """Stands for the client's data, and for each of its batches."""

    def __getitem__(self, index: object) -> Any:
        raise _misuse("reads the examples themselves")


class PrivateClient(LocalClient):
    def __init__(
        self,
        context: TrainingContext,
        dp_sgd: DpSgd,
        message: Tensors,
        data: Any,
        batch_plan: BatchPlan,
        tick: Callable[[], None],
        padding_rows: Mapping[int, int],
    ) -> None:
        super().__init__(context, message, data, batch_plan, lambda _: tick())
        self._data = data
        self.data = _HiddenExamples()
        self._clip_norm = dp_sgd.settings.bound
        self._expected_batch = dp_sgd.expected_batch(self.examples)
        self.cost = dp_sgd.round_cost(self.examples)
        self._padding_rows = padding_rows

    def begin(self, key: bytes) -> None:
        """Start from the first step, with the batches and the noise that `key` gives."""
        self._key = key
        self.steps = 0
        self.clipped_at = -1
        self.scratch = {}
        self.counts = Counter()
        #: The step's loaded batches, and how many examples each of its units has.
        self._batch: tuple[list[Any], list[int]] | None = None
        self._buffers_before: dict[str, str] | None = None
        #: How many gradients of single examples or persons were not finite.
        self.dropped = 0
        vars(self).pop("optimizer", None)  # the next use makes a new one

    def key_for(self, purpose: str) -> bytes:
        return key_for(self._key, purpose)

    def _secret_seed(self, *purpose: object) -> int:
        return int.from_bytes(key_for(self._key, *purpose)[:8]) >> 1

    def _sample(self, step: int) -> Sample:
        """A Poisson sample of the examples or persons. It may be empty."""
        is_chosen = uniform(key_for(self._key, "batch", step), self.examples) < self.cost.rate
        return self._passes.sample(is_chosen.nonzero().view(-1))

    def _draws(self, samples: Iterator[Sample]) -> Iterator[Draw]:
        for step, sample in enumerate(samples):
            for rows in sample.batches:
                yield rows, self._secret_seed("load", step, int(rows[0]))

    def batches(self) -> Iterator[Any]:
        if self.steps:
            raise _misuse("goes through the batches twice")
        self._buffers_before = buffer_digests(self.model.module)
        # The loader reads ahead through one copy of the steps' samples.
        ahead, samples = tee(map(self._sample, range(self.cost.count)))
        loaded = self._context.loader.load(all_rows(self._data), self._draws(ahead))
        with closing(loaded):
            for sample in samples:
                self._batch = [one.batch for one in islice(loaded, len(sample.batches))], sample.counts
                self.steps += 1
                seed_all(derive(self.seed, self.steps), self.model.device)
                yield _HiddenExamples()
                self._tick(self)

    def loss(self, batch: Any) -> Tensor:
        raise _misuse("asks for a batch's loss")

    def evaluate(self, weights: Tensors | None = None, data: Any = None) -> dict[str, float]:
        raise _misuse("scores a model")

    def fresh_copy(self) -> LocalClient:
        raise _misuse("trains a second model")

    def backward(self, batch: Any) -> Tensor:
        """Leave the noisy mean of the clipped gradients. No noise covers the loss, so NaN stands in for it."""
        sample = self._batch
        self._batch = None
        if sample is None:
            raise _misuse("takes two gradients in one step")
        for parameter in self.model.trained:
            parameter.grad = None
        total = ClippedSum(self._passes.parameters, self._clip_norm)
        traces = Traces(self.model.module)
        seed = self._secret_seed("pass", self.steps)
        seed_all(seed, self.model.device)
        with seeded(self._context.streams, seed):
            try:
                self._passes.add(total, *sample, traces)
            except Exception as error:
                advise(error, self._context.job)
                raise
        traces.check()
        self.dropped += total.dropped
        # The generators' state would tell the algorithm how large the batch was.
        seed_all(derive(self.seed, "after", self.steps), self.model.device)
        total.finish(self.cost.noise, key_for(self._key, "noise", self.steps), self._expected_batch, self._padding_rows)
        if self._settings.clip:
            self._clip(self._settings.clip)
            self.clipped_at = self.steps
        return torch.tensor(torch.nan, device=self.model.device)

    def check_buffers(self) -> None:
        """Refuse a model whose buffers changed in training, since no noise covers them."""
        if self._buffers_before is not None:
            check_unchanged(self._buffers_before, buffer_digests(self.model.module))

    @cached_property
    def _passes(self) -> OneByOne:
        client = weakref.proxy(self)  # a cycle would keep the optimizer's state alive
        context = self._context

        def loss_of(batch: Any) -> Tensor:
            with autocast(context.job, context.model.device):
                return forward_and_loss(context, batch, client).loss

        return choose_passes(context, self._data, loss_of, self.seed, self.id if self.round == 1 else None)
