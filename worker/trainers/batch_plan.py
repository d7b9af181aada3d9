"""Which examples go into each batch of one client's round."""

import math
from collections.abc import Callable, Iterator, Sequence, Sized
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedloom.config.job import Job
from fedloom.errors import InputError
from fedloom.model.epochs import epochs_of
from fedloom.model.loader import Draw
from fedloom.model.seeding import derive, permutation, seed_all, series


class BatchPlan:
    """With `client.epochs`, each round shuffles anew.

    With `client.steps`, a client goes through one endless series of shuffles, and `position` is the batch at which
    this round begins.
    """

    def __init__(
        self, job: Job, round: int, client: str, examples: int, position: int, sampler: Callable[[], Any] | None = None
    ) -> None:
        """`sampler` makes the task's own order for one pass over the data. It may give None for a plain shuffle."""
        settings = job.client
        self.round = round
        self.client = client
        self.seed = derive(job.seed, "train", round, client)
        self._shuffle_seed = derive(job.seed, "order", client) if settings.steps else self.seed
        self._batch_size = settings.batch_size
        self._accumulate = settings.accumulate
        self._sampler = sampler
        self._examples = examples
        self._examples_per_pass = len(self._order(0)) if sampler else examples
        self._batches_per_pass = math.ceil(self._examples_per_pass / settings.batch_size)

        self._first = position if settings.steps else 0
        steps_per_pass = math.ceil(self._batches_per_pass / settings.accumulate)
        steps = settings.steps or epochs_of(job, client) * steps_per_pass
        #: How many batches each step accumulates. A step does not span two passes over the data.
        self.steps = [1] * steps if settings.accumulate == 1 else list(islice(self._step_sizes(), steps))
        #: The position at which the client's next round begins.
        self.end = self._first + sum(self.steps)

    def _step_sizes(self) -> Iterator[int]:
        position = self._first
        while True:
            left_in_pass = self._batches_per_pass - position % self._batches_per_pass
            size = min(self._accumulate, left_in_pass)
            yield size
            position += size

    def _order(self, pass_number: int) -> Tensor:
        seed = derive(self._shuffle_seed, "pass", pass_number)
        sampler = None
        if self._sampler:
            seed_all(seed)
            sampler = self._sampler()
        if sampler is None:
            return permutation(self._examples, seed)
        order = torch.tensor(list(sampler) if isinstance(sampler, Sized) else [])  # type: ignore[call-overload]
        has_other_length = pass_number > 0 and self._are_indices(order) and len(order) != self._examples_per_pass
        if has_other_length or not self._are_indices(order):
            raise InputError(
                f"make_sampler() must give indices from 0 to {self._examples - 1}, one by one and equally many in "
                "each pass, as a Sampler with __len__ or a list does."
            )
        return order

    def _are_indices(self, order: Tensor) -> bool:
        if order.dtype != torch.int64 or order.ndim != 1:
            return False
        return bool(order.min() >= 0 and order.max() < self._examples)

    def _batches(self, order_of: Callable[[int], Any]) -> Iterator[Any]:
        """The round's batches, cut from the last dimension of each pass's order."""
        size = self._batch_size
        pass_number, skipped = divmod(self._first, self._batches_per_pass)
        left = self.end - self._first
        while left:
            order = order_of(pass_number)
            starts = range(skipped * size, self._examples_per_pass, size)[:left]
            for start in starts:
                yield order[..., start : start + size]
            left -= len(starts)
            pass_number += 1
            skipped = 0

    def draws(self) -> Iterator[Draw]:
        """Each batch's indices, with the seed to load it under."""
        return zip(self._batches(self._order), series(self.seed, "load"), strict=False)

    def joined_draws(self) -> Iterator[Draw]:
        """Like `draws`, with all the batches that a step accumulates as one."""
        draws = self.draws()
        for size in self.steps:
            indices, seeds = zip(*islice(draws, size), strict=True)
            yield torch.cat(indices), seeds[0]

    @property
    def cuts(self) -> object:
        """It is equal for plans whose batches lie at the same places in their orders."""
        return self._examples_per_pass, self._first, self.end

    @staticmethod
    def side_by_side(plans: Sequence["BatchPlan"], offsets: Sequence[int]) -> Iterator[np.ndarray]:
        """For plans with equal `cuts`: each step's indices, as a row for each plan, plus its offset."""
        column = np.array(offsets)[:, None]

        def orders(pass_number: int) -> np.ndarray:  # which is quicker to cut than a tensor
            return torch.stack([plan._order(pass_number) for plan in plans]).numpy() + column

        return plans[0]._batches(orders)

    def has_single(self) -> bool:
        """Whether some batch may hold just one example."""
        return self._batch_size == 1 or self._examples_per_pass % self._batch_size == 1
