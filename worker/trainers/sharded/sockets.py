"""A socket from rank 0 to each other rank. It carries orders, and tells at once when a rank is gone.

A process group can do neither: an idle rank runs into its timeout, and NCCL hangs on a dead peer.
"""

import contextlib
import logging
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from typing import NoReturn

from fedloom.errors import FedloomError, explain, pack_error, unpack_error
from fedloom.model import torch_private

_GOODBYE = b""
_ERROR_WAIT_SECONDS = 5.0

log = logging.getLogger("fedloom")


def _exit(code: int) -> NoReturn:
    """End from any thread, while the main one may be waiting in a collective."""
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    os._exit(code)


def _broken_group(error: BaseException) -> str | None:
    """The cause, if a collective failed. Such an error only follows from another rank's."""
    while error.__cause__:
        error = error.__cause__
    return str(error).partition("\n")[0] if torch_private.is_from_a_collective(error) else None


def _read(line: Connection) -> bytes | None:
    try:
        return line.recv_bytes()
    except (EOFError, OSError):
        return None


class Leader:
    """Rank 0's end of every line. An error in another rank becomes its own, and so does a death."""

    def __init__(
        self,
        lines: list[Connection],
        interrupt: Callable[[], None] = lambda: None,
        ending: Callable[[int], str] | None = None,
    ) -> None:
        """`interrupt` releases the main thread from a collective that a failed rank will never join.

        `ending` says how a rank's process has ended, if it is this one's child.
        """
        self._ending = ending
        self._lines = lines
        self._interrupt = interrupt
        self._closing = False
        self._failures: queue.SimpleQueue[FedloomError] = queue.SimpleQueue()
        if lines:
            threading.Thread(target=self._watch, name="fedloom-ranks", daemon=True).start()

    def _watch(self) -> None:
        ready = wait(self._lines)
        heard = {rank: _read(line) for rank, line in enumerate(self._lines, 1) if line in ready}
        if self._closing:
            return
        for rank, packed_error in heard.items():
            if packed_error:
                self._failures.put(unpack_error(packed_error, f"rank {rank}: "))
                self._interrupt()
                return
        lost = min(heard)
        self._lose(f"rank {lost} {self._ending(lost) if self._ending else 'has ended'}")

    def _lose(self, why: str) -> NoReturn:
        # To the master, and to whatever restarts workers, this is the death of one worker.
        log.error("this worker's ranks stop together, since %s", why)
        _exit(FedloomError.exit_code)

    def order(self, order: bytes) -> None:
        for line in self._lines:
            with contextlib.suppress(OSError):  # the watcher sees it too
                line.send_bytes(order)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If a collective fails inside, raise the other rank's error that caused it."""
        try:
            yield
        except Exception as error:
            cause = _broken_group(error)
            if cause is None:
                raise
            try:
                raise self._failures.get(timeout=_ERROR_WAIT_SECONDS) from None
            except queue.Empty:
                self._lose(f"one does not answer ({cause})")

    def close(self) -> None:
        self._closing = True
        self.order(_GOODBYE)


class Follower:
    """Another rank's end of its line. The process ends when rank 0 does."""

    def __init__(self, line: Connection) -> None:
        self._line = line
        self.orders: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._listen, name="fedloom-ranks", daemon=True).start()

    def _listen(self) -> None:
        while order := _read(self._line):
            self.orders.put(order)
        _exit(0 if order == _GOODBYE else FedloomError.exit_code)

    def fail(self, error: Exception) -> NoReturn:
        if _broken_group(error) is not None:
            _exit(FedloomError.exit_code)
        with contextlib.suppress(OSError):
            self._line.send_bytes(pack_error(explain(error, "the worker")))
        _exit(0)  # or torchrun would stop rank 0 before it has told the master
