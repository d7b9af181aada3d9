"""How rank 0 keeps the other ranks in step with it. Each rank has an executor, and makes the same calls on it."""

import gc
import hashlib
import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from fedloom.errors import InputError
from fedloom.worker.job import Workload
from fedloom.worker.trainers.sharded.ranks import Ranks
from fedloom.worker.trainers.sharded.sockets import Leader

#: The first byte of an order: to open an executor, to start it, or to run a piece of work.
OPEN = b"o"
START = b"s"
WORK = b"w"


class Orders:
    def __init__(self, ranks: Ranks, leader: Leader | None = None) -> None:
        """Only rank 0 has a `leader`. On the other ranks, giving an order does nothing."""
        self.ranks = ranks
        self._leader = leader

    def _give(self, order: bytes) -> None:
        if self._leader:
            self._leader.order(order)

    def _together(self) -> AbstractContextManager[None]:
        return self._leader.together() if self._leader else nullcontext()

    @contextmanager
    def on_all_ranks(self, order: bytes) -> Iterator[None]:
        """The other ranks run the block too. On rank 0, an error of theirs is raised from it."""
        self._give(order)
        with self._together():
            yield

    @contextmanager
    def opening(self, settings: str, index: int, run: str, leader_first: bool) -> Iterator[None]:
        """The other ranks open their executors while the block runs, or with `leader_first` after it."""
        gc.collect()  # FSDP's cycles hold on to an earlier executor's model
        order = OPEN + json.dumps([settings, index, run]).encode()
        if not leader_first:
            self._give(order)
        yield
        if leader_first:
            self._give(order)

    def compare_ranks(self, model: object, workload: Workload) -> None:
        """Refuse ranks that differ in their clients, or in this description of their model."""
        held = json.dumps([model, workload.ids, workload.sizes])
        with self._together():
            digests = self.ranks.exchange(hashlib.sha256(held.encode()).digest())
        if len(set(digests)) > 1:
            raise InputError("this worker's ranks differ in their model or clients. Give all the same job and files.")
