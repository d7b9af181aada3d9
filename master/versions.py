"""Publishing the global model as versions, which never change.

A version is no copy: it shares its memory with the server's state. Before the server steps, the version is closed. If a
session is still sending it then, the server moves to new memory instead.
"""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial

from fedloom.aggregation.work import NO_MODEL, Version
from fedloom.algorithm import Server, replaces
from fedloom.errors import user_code
from fedloom.master.stepping import StreamedStep
from fedloom.model.seeding import derive, seed_all
from fedloom.model.tensors import Tensors, payload
from fedloom.plan import Plan
from fedloom.transport.channel import Disconnected


class _SharedTensors:
    def __init__(self, tensors: Tensors) -> None:
        self._tensors: Tensors | None = tensors
        self._readers = 0
        self._lock = threading.Lock()

    @contextmanager
    def open(self) -> Iterator[Tensors]:
        with self._lock:
            tensors = self._tensors
            if tensors is None:  # only work that was taken back long ago can ask for it
                raise Disconnected
            self._readers += 1
        try:
            yield tensors
        finally:
            with self._lock:
                self._readers -= 1

    def close(self) -> Tensors:
        """Gives the tensors that are still being read."""
        with self._lock:
            in_use = self._tensors if self._readers else None
            self._tensors = None
        return in_use or {}


def _open_after(step: StreamedStep, shared: _SharedTensors) -> AbstractContextManager[Tensors]:
    step.wait()
    return shared.open()


class Versions:
    def __init__(self, plan: Plan, server: Server) -> None:
        self._plan = plan
        self._server = server
        self._shared = _SharedTensors({})
        self.newest = NO_MODEL

    def publish(self, step: StreamedStep | None = None) -> None:
        """Make the version that is evaluated now and trained on next, so that a worker fetches it once for both."""
        plan = self._plan
        server = self._server
        if replaces(plan.algorithm, "broadcast"):  # the usual one draws nothing
            seed_all(derive(plan.job.seed, "broadcast", server.round))
        with user_code("the algorithm's broadcast()"):
            tensors = plan.algorithm.broadcast(server) | plan.optimizer_state.broadcast(server)
        checksum = plan.download.publish(server, tensors) if plan.download else ""
        self._shared = _SharedTensors(tensors)
        self.newest = Version(self._shared.open, payload(tensors), checksum)
        if step:
            when_whole = partial(_open_after, step, self._shared)
            self.newest = replace(self.newest, open=when_whole, open_early=self._shared.open, parts=step.parts)

    def close_newest(self) -> None:
        """Call it before anything changes the server's state."""
        in_use = {tensor.untyped_storage().data_ptr() for tensor in self._shared.close().values()}
        if not in_use:
            return
        state = self._server.state
        for name, tensor in list(state.items()):
            if tensor.untyped_storage().data_ptr() in in_use:
                state[name] = tensor.clone()
