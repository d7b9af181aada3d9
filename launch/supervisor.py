"""Keeping worker processes alive: each is a child, forked again when it dies."""

import contextlib
import logging
import math
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from fedloom.errors import FedloomError, pack_error, unpack_error
from fedloom.system.limits import ExitWatch
from fedloom.system.processes import die_with_parent, freeze_objects, handling

#: Runs a worker, given its index and a function to call once it has joined. True if the job finished.
Body = Callable[[int, Callable[[], None]], bool]

_MAX_FALSE_STARTS = 5
_GRACE_SECONDS = 2.0
_POLL_SECONDS = 0.5
_JOINED = b"joined"

log = logging.getLogger("fedloom")


def _child(body: Body, index: int, parent: int, report: Connection) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    die_with_parent(parent)
    # Any exit without a report is a death, whatever its code: user code can exit too.
    try:
        if body(index, lambda: report.send_bytes(_JOINED)):
            report.send_bytes(b"0")
    except FedloomError as error:
        report.send_bytes(pack_error(error))


@dataclass
class _Slot:
    index: int
    process: BaseProcess
    reports: Connection
    false_starts: int
    verdict: bytes = b""
    #: When it is killed, unless it has joined again.
    doomed_at: float = math.inf


class Supervisor:
    def __init__(self, body: Body) -> None:
        """Its own process must not have used CUDA, gRPC or several torch threads: none survives a fork."""
        self._body = body
        self._context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        self._slots: list[_Slot] = []
        self._exits = ExitWatch()

    def _start(self, index: int, false_starts: int) -> None:
        reports, report = self._context.Pipe(duplex=False)
        process = self._context.Process(target=_child, args=(self._body, index, os.getpid(), report))
        freeze_objects()
        # Held back until the child has dropped our handler.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        try:
            process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        report.close()
        self._slots.append(_Slot(index, process, reports, false_starts + 1))

    def run(self, indices: Sequence[int], orders: Connection | None = None) -> bool:
        """True once every worker has seen the job finish; False after SIGTERM, or when `orders` closes.

        `orders` brings the process ids of workers that the master has lost. One that does not join again soon
        is frozen or stuck, and is killed.
        """
        # These are for the master, although a terminal or Slurm sends them to every process.
        for number in (signal.SIGINT, signal.SIGUSR1):
            signal.signal(number, signal.SIG_IGN)
        # The handler raises nothing, since an exception could land anywhere: in the clean-up, or in a finalizer.
        terminated, terminate = self._context.Pipe(duplex=False)
        with terminated, terminate, handling([signal.SIGTERM], lambda _: terminate.send_bytes(b"")):
            try:
                for index in indices:
                    self._start(index, 0)
                while self._slots:
                    if not self._watch(terminated, orders):
                        return False
            finally:
                self._stop_all()
        return True

    def _watch(self, terminated: Connection, orders: Connection | None) -> bool:
        """False when it is time to stop."""
        sources: list[Any] = [source for slot in self._slots for source in (slot.reports, slot.process.sentinel)]
        # With a timeout, since a process that the task has forked keeps a dead worker's pipes open.
        ready = wait([*sources, terminated, *filter(None, [orders])], _POLL_SECONDS)
        if terminated.poll():
            return False
        if orders is not None and orders in ready:
            try:
                lost = int(orders.recv_bytes())
            except (EOFError, OSError, ValueError):
                return False
            for slot in self._slots:
                if slot.process.pid == lost:
                    slot.doomed_at = time.monotonic() + _GRACE_SECONDS
        for slot in list(self._slots):
            ended = slot.process.sentinel in ready or not slot.process.is_alive()
            try:
                while slot.reports.poll():
                    if (report := slot.reports.recv_bytes()) == _JOINED:
                        slot.false_starts, slot.doomed_at = 0, math.inf
                    else:
                        slot.verdict = report
            except (EOFError, OSError):
                ended = True
            if ended:
                self._reap(slot)
            elif time.monotonic() >= slot.doomed_at:
                slot.process.kill()
        return True

    def _reap(self, slot: _Slot) -> None:
        slot.process.join(_GRACE_SECONDS)
        slot.process.kill()  # it may hang on its way out
        slot.process.join()
        code = slot.process.exitcode or 0
        self._slots.remove(slot)
        slot.process.close()
        slot.reports.close()
        if slot.verdict == b"0":
            return
        if slot.verdict:
            raise unpack_error(slot.verdict)
        how = self._exits.describe(code)
        if slot.false_starts >= _MAX_FALSE_STARTS:
            raise FedloomError(
                f"worker {slot.index} {how} before it could join, {_MAX_FALSE_STARTS} times in a row. "
                "It may lack the memory for its model or data. Look for a crash with cluster.workers=0."
            )
        log.warning("worker %d %s, and starts again", slot.index, how)
        self._start(slot.index, slot.false_starts)

    def _stop_all(self) -> None:
        deadline = time.monotonic() + _GRACE_SECONDS
        for slot in self._slots:
            slot.process.terminate()
        for slot in self._slots:
            slot.process.join(max(0, deadline - time.monotonic()))
            with contextlib.suppress(OSError):
                slot.process.kill()
            slot.process.join()
