"""The `gloo` and `nccl` transports: a two-rank process group for each worker, thrown away with it."""

import contextlib
import itertools
import os
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fedloom.model import torch_private
from fedloom.transport.channel import Channel, Disconnected
from fedloom.transport.environment import outlive_nccl_peers
from fedloom.transport.link import CHUNK_BYTES, Link
from fedloom.transport.rendezvous import Rendezvous

#: A transfer can stall while heartbeats still pass. A link on which no chunk moves for this long is dropped.
_CHUNK_TIMEOUT = timedelta(seconds=120)
_ABORT_SECONDS = 10.0
#: Chunks, for each connection.
_IN_FLIGHT = 4
_DATA_TAG = 0
_WAKE_TAG = 1
_ACK_TAG = 2
#: See `_post`. A connection seldom breaks in the middle of a smaller chunk, and then the timeout frees the thread.
_UNGUARDED_BYTES = 256 << 10

OnMoved = Callable[[Tensor], None]


def _byte() -> Tensor:
    return torch.zeros(1, dtype=torch.uint8)


def _abort(group: Any) -> None:
    with contextlib.suppress(RuntimeError):
        group.abort()


def nccl_group(store: dist.Store, rank: int, device: torch.device, timeout: timedelta) -> Any:
    """A group of two, which connects at its first operation, and whose errors do not end the process."""
    outlive_nccl_peers()
    c10d: Any = dist
    backend = c10d.ProcessGroupNCCL
    options = torch_private.group_options(backend, timeout)
    if backend.__name__ != "ProcessGroupNCCL2":
        return backend(store, rank, 2, options)
    # The implementation of torch 2.16 would take the GPU with the rank's number, and connect in its constructor.
    if hasattr(options, "lazy_init"):
        options.lazy_init = True
    return backend(store, rank, 2, options, device_id=device)


@contextlib.contextmanager
def _batch_scheduling() -> Iterator[None]:
    """Threads started inside push no other off its core when they wake, on Linux.

    gloo's thread spins while another holds the connection's lock, so it must not displace that one.
    """
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(AttributeError, OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


class GroupLink(Link):
    """Transfers run on the link's own thread, since neither a signal nor a closed channel ends a wait in torch."""

    def __init__(self, rendezvous: Rendezvous, wire: torch.device) -> None:
        """`wire` is where the chunks must be: the CPU for gloo, a GPU for NCCL."""
        self._wire = wire
        self._peer = 1 - rendezvous.rank
        self._connections = rendezvous.connections
        #: By whether they are sent: the connections of the chunks to come. Both ends count alike.
        self._turns = {sending: itertools.cycle(range(self._connections)) for sending in (False, True)}
        self._group: Any = None
        self._store = rendezvous.store  # C++ holds no reference to the Python half
        self._staging: Tensor | None = None
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._outcomes: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
        self._channel: Channel = rendezvous.channel
        self._channel.on_close(lambda: self._outcomes.put(Disconnected()))
        self._thread = threading.Thread(target=self._run_calls, name="fedloom-link", daemon=True)
        self._thread.start()
        try:
            # NCCL connects inside its first operation, with no limit. gloo's own limit comes first, with a cause.
            self._run(lambda: self._open(rendezvous), 1.5 * rendezvous.timeout.total_seconds())
        except BaseException:
            self.release()
            raise

    def _open(self, rendezvous: Rendezvous) -> None:
        c10d: Any = dist
        if self._wire.type == "cpu":
            interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
            where = {"interface": interface} if interface else {"hostname": rendezvous.address}
            with _batch_scheduling():
                device = c10d.ProcessGroupGloo.create_device(**where)
            # gloo waits five times as long for a peer to connect.
            timeout = rendezvous.timeout / 5
            options = torch_private.group_options(c10d.ProcessGroupGloo, timeout, device, self._connections)
            self._group = c10d.ProcessGroupGloo(self._store, rendezvous.rank, 2, options)
        else:
            torch.cuda.set_device(self._wire)
            self._group = nccl_group(self._store, rendezvous.rank, self._wire, _CHUNK_TIMEOUT)
        # NCCL connects at first use, which must come while the store still has the channel to itself.
        greeting = [torch.zeros(1, dtype=torch.uint8, device=self._wire)]
        self._transfer(greeting, sending=rendezvous.rank == 0, timeout=rendezvous.timeout)

    def _run_calls(self) -> None:
        while call := self._calls.get():
            try:
                call()
                self._outcomes.put(None)
            except Exception as error:
                self._outcomes.put(error.with_traceback(None))
            del call  # or it keeps the last tensors alive
        self._group = None

    def _run(self, call: Callable[[], None], seconds: float | None = None) -> None:
        if self._channel.closed:
            raise Disconnected
        self._calls.put(call)
        try:
            error = self._outcomes.get(timeout=seconds)
        except queue.Empty:
            raise Disconnected(f"no connection after {seconds:.0f} s") from None
        if error is not None:
            raise Disconnected(str(error).partition("\n")[0])

    def _post(self, chunk: Tensor, sending: bool) -> Callable[[timedelta], None]:
        """Start moving a chunk, and give a function that waits for it.

        When its connection breaks, gloo wakes those who wait for a message that has not begun, but not for one
        that is half way. So a large chunk is awaited through a byte that follows it, or that acknowledges it.
        """
        group = self._group
        peer = self._peer
        connection = next(self._turns[sending])
        data_tag = _DATA_TAG * self._connections + connection
        ack_tag = _ACK_TAG * self._connections + connection
        guarded = chunk.is_cpu and len(chunk) > _UNGUARDED_BYTES
        # The order of the list is the order in which the operations are awaited.
        if not guarded:
            move = group.send if sending else group.recv
            works = [move([chunk], peer, data_tag)]
        elif sending:
            acknowledged = group.recv([_byte()], peer, ack_tag)
            works = [acknowledged, group.send([chunk], peer, data_tag), group.send([_byte()], peer, data_tag)]
        else:
            received = group.recv([chunk], peer, data_tag)
            works = [group.recv([_byte()], peer, data_tag), received]

        def wait(timeout: timedelta) -> None:
            for work in works:
                work.wait(timeout)
            if guarded and not sending:
                group.send([_byte()], peer, ack_tag).wait(timeout)

        return wait

    def _transfer(
        self, chunks: Iterable[Tensor], sending: bool, timeout: timedelta, moved: OnMoved = lambda chunk: None
    ) -> None:
        pending: list[tuple[Tensor, Callable[[timedelta], None]]] = []

        def finish_oldest() -> None:
            chunk, wait = pending.pop(0)
            wait(timeout)
            moved(chunk)

        for chunk in chunks:
            if chunk.device == self._wire:
                pending.append((chunk, self._post(chunk, sending)))
                if len(pending) == _IN_FLIGHT * self._connections:
                    finish_oldest()
                continue
            if self._staging is None:  # for NCCL, which cannot reach a chunk in host memory
                self._staging = torch.empty(CHUNK_BYTES, dtype=torch.uint8, device=self._wire)
            staging = self._staging[: len(chunk)]
            if sending:
                staging.copy_(chunk)
            self._post(staging, sending)(timeout)
            if not sending:
                chunk.copy_(staging)
            moved(chunk)
        while pending:
            finish_oldest()

    def _send(self, chunks: list[Tensor]) -> None:
        if chunks:
            self._run(lambda: self._transfer(chunks, sending=True, timeout=_CHUNK_TIMEOUT))

    def _receive(self, chunks: list[Tensor]) -> None:
        if chunks:
            self._run(lambda: self._transfer(chunks, sending=False, timeout=_CHUNK_TIMEOUT))

    def send_pieces(self, pieces: Iterable[Tensor]) -> None:
        self._run(lambda: self._transfer(pieces, sending=True, timeout=_CHUNK_TIMEOUT))

    def receive_pieces(self, pieces: Iterable[Tensor], arrived: OnMoved) -> None:
        self._run(lambda: self._transfer(pieces, sending=False, timeout=_CHUNK_TIMEOUT, moved=arrived))

    def release(self) -> None:
        group = self._group
        if group is not None:
            if self._wire.type == "cpu":
                # abort() leaves gloo waiting, but on Linux any operation that times out closes its connection.
                # Nothing wakes the libuv transport of macOS, so there the thread ends with its own timeout.
                for connection in range(self._connections):
                    tag = _WAKE_TAG * self._connections + connection
                    with contextlib.suppress(RuntimeError):
                        group.recv([torch.empty(1)], self._peer, tag).wait(timedelta(milliseconds=1))
            else:
                aborting = threading.Thread(target=_abort, args=(group,), name="fedloom-link", daemon=True)
                aborting.start()
                aborting.join(_ABORT_SECONDS)  # it may wait for a connection that NCCL is still trying to make
            del group
        self._calls.put(None)
        self._thread.join(0.5)  # a thread still inside torch when Python exits aborts the process
