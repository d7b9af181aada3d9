"""The `rpc` transport: the master calls each worker over `torch.distributed.rpc`.

`init_rpc` would make a world that shares an open TCPStore, and that nobody can join once a member has died.
So each process starts an agent that knows itself alone, and the master is told a worker's address when it joins.
A task therefore cannot call `init_rpc` itself.
"""

import os
import queue
import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.distributed import rpc

from fedloom.model import torch_private
from fedloom.transport.addresses import interface_addresses
from fedloom.transport.channel import Disconnected, Faulty, Outbox
from fedloom.transport.link import Link
from fedloom.transport.rendezvous import Rendezvous

_CALL_SECONDS = 120.0
_MAX_RANK = 2**15 - 1
_INTERFACE_VARIABLE = "TP_SOCKET_IFNAME"


class _Agent:
    """The process's one agent. It runs while a link needs it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0

    def acquire(self, address: str) -> bytes:
        """Start the agent if need be, and give the URL on which it listens."""
        with self._lock:
            if not self._users:
                self._start(address)
            self._users += 1
            return self._agent.url

    def _start(self, address: str) -> None:
        # By default, the agent would listen on whatever the host's name resolves to.
        names = {found: name for name, found in interface_addresses().items()}
        interface = None if _INTERFACE_VARIABLE in os.environ else names.get(address)
        if interface:
            os.environ[_INTERFACE_VARIABLE] = interface
        try:
            self._agent = torch_private.LoneAgent()
        finally:
            if interface:
                del os.environ[_INTERFACE_VARIABLE]

    def meet(self, session: int, url: bytes) -> Any:
        peer = rpc.WorkerInfo(f"worker{session}", 1 + session % _MAX_RANK)
        self._agent.meet(peer, url)
        return peer

    def release(self, peer: Any) -> None:
        with self._lock:
            if peer is not None:
                self._agent.forget(peer)
            self._users -= 1
            if not self._users:
                rpc.shutdown(graceful=False)
                del self._agent


_agent = _Agent()
#: On a worker, the chunks on their way in and out, by session.
_queues: dict[int, tuple[Outbox[Tensor], Outbox[Tensor]]] = {}


def _put(session: int, chunk: Tensor) -> bool:
    try:
        _queues[session][0].put(chunk)
    except (KeyError, Disconnected):
        return False
    return True


def _take(session: int) -> Tensor | None:
    queues = _queues.get(session)
    return next(queues[1], None) if queues else None


def _greet() -> bool:
    return True


def _fill(place: Tensor, chunk: Any) -> None:
    if chunk is None:
        raise Disconnected
    if not (isinstance(chunk, Tensor) and chunk.shape == place.shape and chunk.dtype == place.dtype):
        raise Faulty(f"it sent something else where {len(place)} bytes of a tensor were due")
    place.copy_(chunk)


class _Caller(Link):
    """The master's end."""

    def __init__(self, rendezvous: Rendezvous) -> None:
        self._session = rendezvous.session
        self._peer = None
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        rendezvous.channel.on_close(lambda: self._answers.put(None))
        url = rendezvous.store.get("rpc")
        _agent.acquire("127.0.0.1")  # nobody calls the master
        try:
            self._peer = _agent.meet(self._session, url)
            self._call(_greet, timeout=rendezvous.timeout.total_seconds())
        except BaseException:
            self.release()
            raise

    def _call(self, function: Callable[..., Any], *arguments: Any, timeout: float = _CALL_SECONDS) -> Any:
        try:
            rpc.rpc_async(self._peer, function, arguments, timeout=timeout).add_done_callback(self._answers.put)
            future = self._answers.get()
            if future is None:  # the channel has closed, which the next call must find too
                self._answers.put(None)
                raise Disconnected
            return future.wait()
        except RuntimeError as error:
            raise Disconnected(str(error).partition("\n")[0]) from None

    def _send(self, chunks: list[Tensor]) -> None:
        for chunk in chunks:
            # A copy, since a view would travel with all of its storage.
            if not self._call(_put, self._session, chunk.to("cpu", copy=True)):
                raise Disconnected

    def _receive(self, chunks: list[Tensor]) -> None:
        for chunk in chunks:
            _fill(chunk, self._call(_take, self._session))

    def release(self) -> None:
        _agent.release(self._peer)


class _Callee(Link):
    """A worker's end."""

    def __init__(self, rendezvous: Rendezvous) -> None:
        self._session = rendezvous.session
        url = _agent.acquire(rendezvous.address)
        self._in = Outbox[Tensor]()
        self._out = Outbox[Tensor]()
        _queues[self._session] = (self._in, self._out)
        rendezvous.channel.on_close(self._shut)
        try:
            rendezvous.store.set("rpc", url)
        except BaseException:
            self.release()
            raise

    def _shut(self) -> None:
        self._in.shut()
        self._out.shut()

    def _send(self, chunks: list[Tensor]) -> None:
        for chunk in chunks:
            self._out.put(chunk.to("cpu", copy=True))

    def _receive(self, chunks: list[Tensor]) -> None:
        for chunk in chunks:
            _fill(chunk, next(self._in, None))

    def release(self) -> None:
        self._shut()
        del _queues[self._session]
        _agent.release(None)


def RpcLink(rendezvous: Rendezvous) -> Link:
    if rendezvous.rank == 0:
        return _Caller(rendezvous)
    return _Callee(rendezvous)
