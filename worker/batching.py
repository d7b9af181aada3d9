"""Which examples a client trains on at each step of a round."""

import math
from collections.abc import Iterator
from itertools import count, islice

from fedloom.job import Job
from fedloom.loading import Draw
from fedloom.seeding import derive, permutation


class Plan:
    """With `client.epochs`, each round shuffles anew. With `client.steps`, a client goes on through
    one endless series of shuffles, from the `position`th batch."""

    def __init__(self, job: Job, round: int, client: str, examples: int, position: int) -> None:
        settings = job.client
        self._size, self._examples, self._accumulate = settings.batch_size, examples, settings.accumulate
        self._per_pass = math.ceil(examples / settings.batch_size)
        self.seed = derive(job.seed, "train", round, client)
        self._shuffle_seed = derive(job.seed, "order", client) if settings.steps else self.seed
        self._first = position if settings.steps else 0
        #: How many batches each step accumulates. A step does not span two passes over the data.
        self.steps = list(islice(self._step_sizes(), settings.steps or self._epoch_steps(settings.epochs or 1)))
        self.end = self._first + sum(self.steps)

    def _epoch_steps(self, epochs: int) -> int:
        return epochs * math.ceil(self._per_pass / self._accumulate)

    def _step_sizes(self) -> Iterator[int]:
        at = self._first
        while True:
            yield (size := min(self._accumulate, self._per_pass - at % self._per_pass))
            at += size

    def draws(self) -> Iterator[Draw]:
        first_pass, skipped = divmod(self._first, self._per_pass)
        orders = (permutation(self._examples, derive(self._shuffle_seed, "pass", n)) for n in count(first_pass))
        batches = (order[at : at + self._size] for order in orders for at in range(0, self._examples, self._size))
        for index, indices in enumerate(islice(batches, skipped, skipped + self.end - self._first)):
            yield indices, derive(self.seed, "load", index)

    def has_single(self) -> bool:
        """Whether some batch may hold just one example."""
        return self._size == 1 or self._examples % self._size == 1
