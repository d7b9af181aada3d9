"""The master as every rank sees it, through rank 0."""

from collections.abc import Callable
from typing import Any

from fedloom.model.tensors import Tensors
from fedloom.transport.channel import Disconnected
from fedloom.worker.executors.client import LocalClient
from fedloom.worker.executors.serial import Master
from fedloom.worker.executors.sharded.ranks import Ranks
from fedloom.worker.executors.sharded.slices import Slices


class Relay:
    """When the connection is lost, all ranks give up at the same point, so they are in step for the next one."""

    def __init__(self, ranks: Ranks, slices: Slices, master: Master) -> None:
        self._ranks, self._slices, self._master = ranks, slices, master
        self._end: Disconnected | None = None

    def _on_rank_0(self, call: Callable[[], Any]) -> Any:
        try:
            return None if self._ranks.rank or self._end else call()
        except Disconnected as end:
            self._end = end

    def together(self, call: Callable[[], Any] = lambda: None) -> Any:
        """Call on rank 0, and then raise on all ranks if the connection is lost."""
        result = self._on_rank_0(call)
        if any(self._ranks.poll(self._end is not None)):
            raise self._end or Disconnected()
        return result

    def begin(self, client: str) -> Tensors:
        return self._slices.scatter(self.together(lambda: self._master.begin(client)))

    def store(self, client: str, state: Tensors) -> None:
        # Only rank 0 knows whether a client counts, so the others cannot wait for it here.
        self._on_rank_0(lambda: self._master.store(client, state))

    def stepped(self, client: LocalClient) -> None:
        self.together(lambda: self._master.stepped(client))
