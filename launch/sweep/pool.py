"""Points side by side, each in a process of its own, so that none can change another's bits or end it."""

import logging
import multiprocessing
import os
import signal
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn, TypeVar

import torch

from fedloom.config.grid import Point
from fedloom.errors import FedloomError, Interrupted, StoppedError
from fedloom.launch.local import run_locally
from fedloom.launch.master import run_in_process
from fedloom.launch.sweep.check import Pending, load_pending
from fedloom.launch.sweep.data import note_data
from fedloom.report.logs import show_messages
from fedloom.report.sweep_folder import ERROR, LOG
from fedloom.system.files import writing
from fedloom.system.forks import may_fork
from fedloom.system.limits import ExitWatch, usable_cores
from fedloom.system.processes import STOP_SIGNALS, die_with_parent, freeze_objects, handling, note_stop, unless_echo
from fedloom.transport.access import token_from_environment

T = TypeVar("T")

_POLL_SECONDS = 0.5

log = logging.getLogger("fedloom")


def _context() -> Any:
    return multiprocessing.get_context("fork" if may_fork() else "spawn")


@unless_echo
def _leave(_: signal.Signals) -> NoReturn:
    raise Interrupted(StoppedError.exit_code)


def _be_child(parent: int, on_signal: Any) -> None:
    die_with_parent(parent)
    torch.set_num_threads(1)
    show_messages()
    for number in STOP_SIGNALS:
        signal.signal(number, on_signal)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def apart(function: Callable[..., T], *arguments: Any) -> T:
    """Call a function in a child, so that this process stays fit to be forked."""
    freeze_objects()
    exits = ExitWatch()
    pool = ProcessPoolExecutor(1, _context(), _be_child, (os.getpid(), signal.SIG_DFL))
    try:
        return pool.submit(function, *arguments).result()
    except BrokenProcessPool:
        if exits.killed_for_memory(-signal.SIGKILL):
            raise FedloomError("the process that checks the points was killed for lack of memory") from None
        raise FedloomError(
            "the process that checks the points has died. Look for a crash with `fedloom run`."
        ) from None
    except Interrupted:
        for child in multiprocessing.active_children():
            child.kill()
        raise
    finally:
        pool.shutdown()


def _run_point(pending: Pending, gpus: str, parent: int) -> None:
    point = pending.point
    _be_child(parent, lambda number, _: _leave(number))
    if gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus
    with (point.folder / LOG).open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    try:
        program = load_pending(pending)
        if program.job.cluster.workers:
            run_locally(program, False, token_from_environment(), fresh=True)
        else:
            run_in_process(program, False)
    except StoppedError as stop:
        log.info("%s", stop)
        sys.exit(stop.exit_code)
    except Exception as error:
        log.error("%s", text := str(error) if isinstance(error, FedloomError) else traceback.format_exc())
        note_failure(point, text)
        sys.exit(FedloomError.exit_code)


def prepare(pending: Pending) -> None:
    folder = pending.point.folder
    with writing(folder):
        folder.mkdir(exist_ok=True)
    note_data(folder, pending.data)


def note_failure(point: Point, text: str) -> None:
    with writing(point.folder):
        (point.folder / ERROR).write_text(text, encoding="utf-8", errors="backslashreplace")


@dataclass(frozen=True)
class _Running:
    pending: Pending
    gpus: list[int]
    process: BaseProcess


class Pool:
    def __init__(self, pending: Sequence[Pending], gpus: int, parallel: int | None) -> None:
        """By default, as many points run at once as have cores and GPUs to themselves."""
        self._waiting, self._parallel = deque(pending), parallel
        self._cores = usable_cores()
        self._exits = ExitWatch()
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        self._gpus = visible.split(",")[:gpus] if visible else [str(index) for index in range(gpus)]
        self._running: list[_Running] = []
        self.signals = 0

    @property
    def running(self) -> list[Point]:
        return [one.pending.point for one in self._running]

    def room_for(self, pending: Pending) -> list[int] | None:
        """The GPUs that the point gets if it can start now."""
        load = [sum(gpu in one.gpus for one in self._running) for gpu in range(len(self._gpus))]
        chosen = sorted(sorted(range(len(load)), key=load.__getitem__)[: pending.gpus])
        if self._parallel:
            return chosen if len(self._running) < self._parallel else None
        cores = pending.cores + sum(one.pending.cores for one in self._running)
        return chosen if not self._running or (cores <= self._cores and not any(load[gpu] for gpu in chosen)) else None

    def _start(self, pending: Pending, gpus: list[int]) -> None:
        prepare(pending)
        arguments = (pending, ",".join(self._gpus[gpu] for gpu in gpus), os.getpid())
        process = _context().Process(target=_run_point, args=arguments)
        freeze_objects()
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # until the child has dropped our handler
        try:
            process.start()
            self._running.append(_Running(pending, gpus, process))
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def _count_signal(self, _: signal.Signals) -> None:
        note_stop()
        self.signals += 1

    def _pass_on(self, told: int) -> None:
        """A terminal or Slurm may have signalled the points too, and to a master SIGUSR1 is no second request."""
        if not told:
            log.info("stopping each running point at its next safe point. Send the signal again to stop at once.")
        for one in self._running:
            if one.process.pid and one.process.is_alive():
                os.kill(one.process.pid, signal.SIGTERM if told else signal.SIGUSR1)

    def _reap(self, one: _Running) -> Point:
        point, code = one.pending.point, one.process.exitcode or 0
        self._running.remove(one)
        one.process.close()
        ended = (point.folder / "summary.json").exists() if not code else code == StoppedError.exit_code or self.signals
        if not ended and not (point.folder / ERROR).exists():
            how = self._exits.describe(code)
            note_failure(point, f"its process {how}. If memory ran out, run fewer points at once with --parallel.")
        return point

    def run(self) -> Iterator[Point | None]:
        """Gives each point as it ends, and None now and then. After a signal, no other starts."""
        told = 0
        with handling(STOP_SIGNALS, self._count_signal):
            try:
                while self._running or (self._waiting and not self.signals):
                    while self._waiting and not self.signals and (gpus := self.room_for(self._waiting[0])) is not None:
                        self._start(self._waiting.popleft(), gpus)
                    if told < self.signals:
                        self._pass_on(told)
                        told += 1
                    # With a timeout, since a process that the task has forked keeps a dead point's pipes open.
                    ready = wait([one.process.sentinel for one in self._running], _POLL_SECONDS)
                    for one in list(self._running):
                        one.process.join(_POLL_SECONDS if one.process.sentinel in ready else 0)
                        if one.process.exitcode is not None:
                            yield self._reap(one)
                    yield None
            finally:
                for one in self._running:
                    one.process.kill()
                    one.process.join()
