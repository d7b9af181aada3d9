"""A client that trains by DP-SGD. The algorithm gets nothing of its data but noisy gradients, one for each step."""

import logging
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from functools import cached_property
from itertools import islice, tee
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedloom.dpsgd.gradients import ClippedSum, most_together
from fedloom.dpsgd.rules import KEY
from fedloom.dpsgd.spending import DpSgd
from fedloom.dpsgd.traces import Traces, buffer_digests, check_unchanged
from fedloom.errors import UnskippableError
from fedloom.model import torch_private
from fedloom.model.advice import advise
from fedloom.model.devices import autocast
from fedloom.model.loader import Draw, Loaded
from fedloom.model.noise import key_for, uniform
from fedloom.model.seeding import derive, seed_all
from fedloom.model.streams import seeded
from fedloom.model.tensors import Tensors
from fedloom.task import overrides
from fedloom.worker.trainers.batch_plan import BatchPlan
from fedloom.worker.trainers.client import LocalClient
from fedloom.worker.trainers.context import TrainingContext

log = logging.getLogger("fedloom")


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
        self._batch: list[Loaded] | None = None
        self._buffers_before: dict[str, str] | None = None
        #: How many gradients of single examples were not finite.
        self.dropped = 0
        vars(self).pop("optimizer", None)  # the next use makes a new one

    def _secret_seed(self, *purpose: object) -> int:
        return int.from_bytes(key_for(self._key, *purpose)[:8]) >> 1

    def _draws(self, step: int, size: int) -> list[Draw]:
        """A Poisson sample, in parts of at most `size` examples. It may be empty."""
        is_chosen = uniform(key_for(self._key, "batch", step), self.examples) < self.cost.rate
        chosen = is_chosen.nonzero().view(-1)
        parts = chosen.split(size) if len(chosen) else ()
        return [(part, self._secret_seed("load", step, int(part[0]))) for part in parts]

    def batches(self) -> Iterator[Any]:
        if self.steps:
            raise _misuse("goes through the batches twice")
        self._buffers_before = buffer_digests(self.model.module)
        size = min(self._settings.batch_size, most_together(self.model.trained)) if self._together else 1
        # The loader reads ahead through one copy of the steps' samples.
        ahead, samples = tee(self._draws(step, size) for step in range(self.cost.count))
        loaded = self._context.loader.load(self._data, (draw for sample in ahead for draw in sample))
        with closing(loaded):
            for sample in samples:
                self._batch = list(islice(loaded, len(sample)))
                self.steps += 1
                seed_all(derive(self.seed, self.steps), self.model.device)
                yield _HiddenExamples()
                self._tick(self)

    def loss(self, batch: Any) -> Tensor:
        raise _misuse("asks for a batch's loss")

    def fresh_copy(self) -> LocalClient:
        raise _misuse("trains a second model")

    def backward(self, batch: Any) -> Tensor:
        """Leave the noisy mean of the clipped gradients. No noise covers the loss, so NaN stands in for it."""
        parts = self._batch
        self._batch = None
        if parts is None:
            raise _misuse("takes two gradients in one step")
        for parameter in self.model.trained:
            parameter.grad = None
        total = self._new_sum()
        traces = Traces(self.model.module)
        seed = self._secret_seed("pass", self.steps)
        seed_all(seed, self.model.device)
        with seeded(self._context.streams, seed):
            for part in parts:
                self._add(total, part.batch)
                traces.wipe()
        traces.check()
        self.dropped += total.dropped
        # The generators' state would tell the algorithm how large the batch was.
        seed_all(derive(self.seed, "after", self.steps), self.model.device)
        total.finish(self.cost.noise, key_for(self._key, "noise", self.steps), self._expected_batch, self._padding_rows)
        if self._settings.clip:
            self._clip(self._settings.clip)
            self.clipped_at = self.steps
        return torch.tensor(torch.nan, device=self.model.device)

    def _new_sum(self) -> ClippedSum:
        return ClippedSum(self.model.module, self.model.trained, self._loss_of, self._clip_norm)

    def _add(self, total: ClippedSum, batch: Any) -> None:
        try:
            if self._together:
                total.add_together(batch)
            else:
                total.add_alone(batch)
        except Exception as error:
            advise(error, self._context.job)
            raise

    def _loss_of(self, batch: Any) -> Tensor:
        with autocast(self._context.job, self.model.device):
            return forward_and_loss(self._context, batch, self).loss

    def check_buffers(self) -> None:
        """Refuse a model whose buffers changed in training, since no noise covers them."""
        if self._buffers_before is not None:
            check_unchanged(self._buffers_before, buffer_digests(self.model.module))

    @cached_property
    def _together(self) -> bool:
        """Whether `vmap` can take many examples at once. It is tried for each client, so no other affects the bits."""
        if overrides(self._context.task, "collate"):  # it may pad or mix, so it gets one example at a time
            return False
        with torch_private.hooks_suspended(self.model.trained):
            if torch_private.has_gradient_hooks(self.model.module):  # vmap may not call a layer's hook
                return False
        with torch.no_grad():
            (pair,) = self._context.loader.load(self._data, [(torch.tensor([0, self.examples - 1]), self.seed)])
        traces = Traces(self.model.module)
        try:
            with warnings.catch_warnings(), seeded(self._context.streams, self.seed):
                warnings.filterwarnings("error", "There is a performance drop")
                self._new_sum().add_together(pair.batch)
        except Exception as error:
            if torch_private.is_out_of_memory(error):
                raise
            if self.round == 1:
                log.info("client %r takes its examples one at a time, since vmap says: %.200s", self.id, error)
            return False
        finally:
            traces.wipe()
        traces.check()
        return True
