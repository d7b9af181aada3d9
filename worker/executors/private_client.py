"""A client that trains by DP-SGD. The algorithm gets nothing of its data but noisy gradients, one for each step."""

import logging
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import cached_property
from itertools import chain, islice, tee
from typing import Any

import torch
from torch import Tensor

from fedloom.dpsgd.gradients import ClippedSum, most_together
from fedloom.dpsgd.rules import KEY
from fedloom.dpsgd.spending import expected_batch, round_cost
from fedloom.errors import UnskippableError
from fedloom.evaluation.means import cancels_class_weights
from fedloom.model import torch_private
from fedloom.model.advice import advise
from fedloom.model.devices import autocast
from fedloom.model.loader import Draw, Loaded
from fedloom.model.noise import digest, key_for, pieces_of, uniform
from fedloom.model.seeding import derive, seed_all
from fedloom.model.streams import seeded
from fedloom.model.tensors import Tensors, tensors_in
from fedloom.task import overrides
from fedloom.worker.executors.client import LocalClient, Plan, Resident

log = logging.getLogger("fedloom")


def _misuse(what: str) -> UnskippableError:
    return UnskippableError(
        f"with {KEY}, the algorithm may take only client.backward(batch) from the data, once for each of "
        f"client.batches(), and this one {what}. Use another algorithm, or remove privacy."
    )


def _check_unchanged(before: Mapping[str, object], after: Mapping[str, object]) -> None:
    """Only the optimizer may change the model. Whatever a pass writes there has no noise."""
    for name, now in after.items():
        if before.get(name) != now:
            raise UnskippableError(
                f"with {KEY}, no layer may keep anything of the examples, and a forward pass changed '{name}'. "
                "Give it fixed values that do not come from the data, or use a layer such as LayerNorm."
            )


def _begin_alike(one: Any, other: Any) -> bool:
    """Whether two batches have the same tensors for their first example."""
    pairs = zip(tensors_in(one), tensors_in(other), strict=False)
    return all(a.shape == b.shape and (not a.ndim or a[:1].equal(b[:1])) for a, b in pairs)


class _Hidden:
    """Stands for the client's data, and for each of its batches."""

    def __getitem__(self, index: object) -> Any:
        raise _misuse("reads the examples themselves")


class PrivateClient(LocalClient):
    def __init__(self, resident: Resident, message: Tensors, data: Any, plan: Plan, tick: Callable[[], None]) -> None:
        super().__init__(resident, message, data, plan, lambda _: tick())
        job, self._data, self.data = resident.job, data, _Hidden()
        assert job.privacy is not None
        self._privacy, self._expected = job.privacy, expected_batch(job, self.examples)
        self.cost = round_cost(job, self.examples)

    def begin(self, key: bytes) -> None:
        """Start from the first step, with the batches and the noise that `key` gives."""
        self._key, self.steps, self.clipped_at, self.scratch, self.counts = key, 0, -1, {}, Counter()
        self._batch: list[Loaded] | None = None
        self._buffers_before: dict[str, str] | None = None
        self.dropped = 0
        vars(self).pop("optimizer", None)

    def _secret_seed(self, *purpose: object) -> int:
        return int.from_bytes(key_for(self._key, *purpose)[:8]) >> 1

    def _draws(self, step: int, size: int) -> list[Draw]:
        """A Poisson sample, in parts of at most `size` examples. It may be empty."""
        chosen = (uniform(key_for(self._key, "batch", step), self.examples) < self.cost.rate).nonzero().view(-1)
        parts = chosen.split(size) if len(chosen) else ()
        return [(part, self._secret_seed("load", step, int(part[0]))) for part in parts]

    def batches(self) -> Iterator[Any]:
        if self.steps:
            raise _misuse("goes through the batches twice")
        self._buffers_before = self._buffers()
        size = min(self._settings.batch_size, most_together(self.model.trained)) if self._together else 1
        ahead, samples = tee(self._draws(step, size) for step in range(self.cost.count))
        loaded = self._resident.loader.load(self._data, (draw for sample in ahead for draw in sample))
        with closing(loaded):
            for sample in samples:
                self._batch = list(islice(loaded, len(sample)))
                self.steps += 1
                seed_all(derive(self.seed, self.steps), self.model.device)
                yield _Hidden()
                self._tick(self)

    def loss(self, batch: Any) -> Tensor:
        raise _misuse("asks for a batch's loss")

    def _twin(self) -> LocalClient:
        raise _misuse("trains a second model")

    def backward(self, batch: Any) -> Tensor:
        """No noise covers the loss, so it gives NaN."""
        parts, self._batch = self._batch, None
        if parts is None:
            raise _misuse("takes two gradients in one step")
        for parameter in self.model.trained:
            parameter.grad = None
        total, before = self._new_sum(), self._versions()
        seed_all(seed := self._secret_seed("pass", self.steps), self.model.device)
        with seeded(self._resident.streams, seed):
            for part in parts:
                self._add(total, part.batch, self._together)
        _check_unchanged(before, self._versions())
        total.finish(self.cost.noise, key_for(self._key, "noise", self.steps), self._expected)
        self.dropped += total.dropped
        seed_all(derive(self.seed, "after", self.steps), self.model.device)  # its state would tell the batch's size
        if self._settings.clip:
            self._clip(self._settings.clip)
            self.clipped_at = self.steps
        return torch.tensor(torch.nan, device=self.model.device)

    def _new_sum(self) -> ClippedSum:
        return ClippedSum(self.model.module, self.model.trained, self._loss_of, self._privacy.clip)

    def _add(self, total: ClippedSum, batch: Any, together: bool) -> None:
        try:
            (total.add_together if together else total.add_alone)(batch)
        except Exception as error:
            advise(error, self._resident.job)
            raise

    def _loss_of(self, batch: Any) -> Tensor:
        task, extra_loss = self._resident.task, self._resident.extra_loss
        with autocast(self._resident.job, self.model.device):
            output, target = task.forward(self.model.module, batch)
            loss = task.loss(output, target)
            if not (isinstance(loss, Tensor) and loss.numel() == 1):
                raise UnskippableError("the task's loss() must give a tensor of one number")
            return (loss + extra_loss(self, batch, output) if extra_loss else loss).reshape(())

    def _versions(self) -> dict[str, object]:
        """Cheap enough for each step. A buffer can also change without a trace here, so `_buffers` has its values."""
        tensors = chain(self.model.module.named_parameters(), self.model.module.named_buffers())
        return {name: (id(tensor), torch_private.version(tensor)) for name, tensor in tensors}

    def _buffers(self) -> dict[str, str]:
        return {name: digest(pieces_of({name: buffer})) for name, buffer in self.model.module.named_buffers()}

    def check_buffers(self) -> None:
        """After the last step."""
        if self._buffers_before is not None:
            _check_unchanged(self._buffers_before, self._buffers())

    @cached_property
    def _together(self) -> bool:
        """Whether `vmap` can take many examples at once. It is tried for each client, so no other affects the bits."""
        draws = [(torch.tensor(rows), self.seed) for rows in ([0], [0, 0], [0, self.examples - 1])]
        before = self._versions()
        with torch.no_grad():
            alone, same, mixed = (part.batch for part in self._resident.loader.load(self._data, draws))
        self._refuse_cancelled_weights(alone)
        self._refuse_mixing(alone, same, mixed)
        _check_unchanged(before, self._versions())
        if overrides(self._resident.task, "collate"):  # it may pad or mix, so it gets one example at a time
            return False
        with seeded(self._resident.streams, self.seed):
            self._add(self._new_sum(), alone, together=False)  # an error here is the task's own, and not vmap's
        try:
            with warnings.catch_warnings(), seeded(self._resident.streams, self.seed):
                warnings.filterwarnings("error", "There is a performance drop")
                self._new_sum().add_together(mixed)
        except Exception as error:
            if torch_private.is_out_of_memory(error):
                raise
            if self.round == 1:
                log.info("client %r takes its examples one at a time, since vmap says: %.200s", self.id, error)
            return False
        return True

    @contextmanager
    def _probing(self) -> Iterator[None]:
        job, device = self._resident.job, self.model.device
        seed_all(self.seed, device)
        try:
            with torch.no_grad(), seeded(self._resident.streams, self.seed), autocast(job, device):
                yield
        except Exception as error:
            advise(error, job)
            raise

    def _refuse_cancelled_weights(self, alone: Any) -> None:
        task = self._resident.task
        with self._probing():
            cancelled = cancels_class_weights(task, *task.forward(self.model.module, alone))
        if cancelled:
            raise UnskippableError(
                f"with {KEY}, each example has a loss of its own, and cross-entropy divides that by its class weight. "
                "To keep the weights, give it reduction='none' and take the mean."
            )

    def _first_output(self, batch: Any) -> Tensor:
        with self._probing():
            output, _ = self._resident.task.forward(self.model.module, batch)
        return next(tensors_in(output), torch.zeros(())).double()

    def _refuse_mixing(self, *batches: Any) -> None:
        """Of one example, and of it with each of two others. Batches of one would hide mixing, and learn nonsense."""
        if overrides(self._resident.task, "collate") and not _begin_alike(*batches[1:]):
            return  # the difference may be its padding
        alone, one, other = map(self._first_output, batches)
        by_example = alone.shape[:1] == (1,) and one.shape == other.shape == (2, *alone.shape[1:])
        if by_example and not one[0].allclose(other[0], 1e-3, 1e-5, equal_nan=True):
            raise UnskippableError(
                f"with {KEY}, no layer may mix examples, and this model's output for one depends on the others in "
                "its batch. Replace what works across the batch, as by GroupNorm or LayerNorm."
            )
