"""The `gloo` and `nccl` transports: a two-rank process group for each worker, thrown away with it."""

import contextlib
import os
import queue
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fedloom.transport.channel import Channel, Disconnected
from fedloom.transport.link import CHUNK_BYTES, Link
from fedloom.transport.rendezvous import Rendezvous

_CHUNK_TIMEOUT = timedelta(seconds=120)
_IN_FLIGHT = 4
_DATA_TAG, _WAKE_TAG = 0, 1


class GroupLink(Link):
    """Transfers run on the link's own thread. When a peer dies or freezes in the middle of a message,
    nothing but the timeout ends gloo's wait, so the caller must be able to walk away from it."""

    def __init__(self, rendezvous: Rendezvous, wire: torch.device) -> None:
        """`wire` is where the chunks must be: the CPU for gloo, a GPU for NCCL."""
        self._wire, self._peer = wire, 1 - rendezvous.rank
        self._group: Any = None
        self._store = rendezvous.store  # C++ holds no reference to the Python half
        self._relay: Tensor | None = None
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._outcomes: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
        self._channel: Channel = rendezvous.channel
        self._channel.on_close(lambda: self._outcomes.put(Disconnected()))
        self._thread = threading.Thread(target=self._pump, name="fedloom-link", daemon=True)
        self._thread.start()
        try:
            self._run(lambda: self._open(rendezvous))
        except BaseException:
            self.release()
            raise

    def _open(self, rendezvous: Rendezvous) -> None:
        c10d: Any = dist
        if self._wire.type == "cpu":
            options = c10d.ProcessGroupGloo._Options()
            interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
            where = {"interface": interface} if interface else {"hostname": rendezvous.address}
            options._devices = [c10d.ProcessGroupGloo.create_device(**where)]
            options._threads, options._timeout = 1, rendezvous.timeout
            self._group = c10d.ProcessGroupGloo(self._store, rendezvous.rank, 2, options)
        else:
            # By default NCCL's watchdog answers a lost peer by ending this process.
            os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")
            torch.cuda.set_device(self._wire)
            options = c10d.ProcessGroupNCCL.Options()
            options._timeout = _CHUNK_TIMEOUT
            self._group = c10d.ProcessGroupNCCL(self._store, rendezvous.rank, 2, options)
        # NCCL connects at first use, which must come while the store still has the channel to itself.
        greeting = [torch.zeros(1, dtype=torch.uint8, device=self._wire)]
        self._transfer(greeting, sending=rendezvous.rank == 0, timeout=rendezvous.timeout)

    def _pump(self) -> None:
        while call := self._calls.get():
            try:
                call()
                self._outcomes.put(None)
            except Exception as error:
                self._outcomes.put(error.with_traceback(None))
            del call  # or it keeps the last tensors alive
        self._group = None

    def _run(self, call: Callable[[], None]) -> None:
        if self._channel.closed:
            raise Disconnected
        self._calls.put(call)
        if (error := self._outcomes.get()) is not None:
            raise Disconnected(str(error).partition("\n")[0])

    def _transfer(self, chunks: list[Tensor], sending: bool, timeout: timedelta = _CHUNK_TIMEOUT) -> None:
        post = self._group.send if sending else self._group.recv
        pending: list[Any] = []
        for chunk in chunks:
            if chunk.device == self._wire:
                pending.append(post([chunk], self._peer, _DATA_TAG))
                if len(pending) == _IN_FLIGHT:
                    pending.pop(0).wait(timeout)
                continue
            if self._relay is None:
                pinned = self._wire.type == "cpu" and chunk.is_cuda
                self._relay = torch.empty(CHUNK_BYTES, dtype=torch.uint8, device=self._wire, pin_memory=pinned)
            relay = self._relay[: len(chunk)]
            post([relay.copy_(chunk) if sending else relay], self._peer, _DATA_TAG).wait(timeout)
            if not sending:
                chunk.copy_(relay)
        for work in pending:
            work.wait(timeout)

    def _send(self, chunks: list[Tensor]) -> None:
        if chunks:
            self._run(lambda: self._transfer(chunks, sending=True))

    def _receive(self, chunks: list[Tensor]) -> None:
        if chunks:
            self._run(lambda: self._transfer(chunks, sending=False))

    def release(self) -> None:
        if (group := self._group) is not None:
            with contextlib.suppress(RuntimeError):
                if self._wire.type == "cpu":
                    # abort() leaves gloo waiting. Any operation that times out closes the connection.
                    group.recv([torch.empty(1)], self._peer, _WAKE_TAG).wait(timedelta(milliseconds=1))
                else:
                    group.abort()
            del group
        self._calls.put(None)
        self._thread.join(0.5)  # a thread still inside torch when Python exits aborts the process
