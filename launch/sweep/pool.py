"""Running a sweep's points side by side, each in a process of its own, so that none can change or end another."""

import logging
import os
import signal
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

import torch

from fedloom.config.grid import Point
from fedloom.errors import FedloomError, Interrupted, StoppedError
from fedloom.launch.local import run_locally
from fedloom.launch.master import run_in_process
from fedloom.launch.sweep.check import CheckedPoints, Pending, load_pending
from fedloom.launch.sweep.data import note_data
from fedloom.report.logs import show_messages
from fedloom.report.sweep_folder import ERROR, LOG
from fedloom.system.child import Child, ChildCall, Parent, wait_for_any
from fedloom.system.files import writing
from fedloom.system.forks import may_fork
from fedloom.system.limits import ExitWatch, usable_cores
from fedloom.system.processes import STOP_SIGNALS, freeze_objects, handling, note_stop, unless_echo
from fedloom.transport.access import token_from_environment

log = logging.getLogger("fedloom")


def _check(check: Callable[[], CheckedPoints]) -> CheckedPoints:
    torch.set_num_threads(1)
    show_messages()
    return check()


def check_apart(check: Callable[[], CheckedPoints]) -> CheckedPoints:
    """Check the points in a child. That calls the user's code, after which a process is not fit to be forked."""
    freeze_objects()
    exits = ExitWatch()
    with ChildCall(partial(_check, check), fork=may_fork()) as child:
        checked = child.result()
        code = child.wait()
    if checked is not None:
        return checked
    if child.error:
        raise child.error
    if code is not None and exits.killed_for_memory(code):
        raise FedloomError("the process that checks the points was killed for lack of memory")
    raise FedloomError("the process that checks the points has died. Look for a crash with `fedloom run`.")


@unless_echo
def _leave(_: signal.Signals) -> NoReturn:
    raise Interrupted(StoppedError.exit_code)


def _run_point(_pool: Parent, pending: Pending, gpus: str) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, lambda got, _: _leave(signal.Signals(got)))
    torch.set_num_threads(1)
    show_messages()
    if gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus
    with (pending.point.folder / LOG).open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    try:
        program = load_pending(pending)
        if program.job.cluster.workers:
            run_locally(program, overwrite=False, token=token_from_environment(), fresh=True)
        else:
            run_in_process(program, overwrite=False)
    except StoppedError as stop:
        log.info("%s", stop)
        raise
    except Exception as error:
        text = str(error) if isinstance(error, FedloomError) else traceback.format_exc()
        log.error("%s", text)
        raise FedloomError(text) from None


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
    child: Child


class PointPool:
    def __init__(self, pending: Sequence[Pending], gpus: int, parallel: int | None) -> None:
        """Without `parallel`, as many points run at once as have cores and GPUs to themselves."""
        self._waiting = deque(pending)
        self._parallel = parallel
        self._cores = usable_cores()
        self._exits = ExitWatch()
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        self._gpus = visible.split(",")[:gpus] if visible else [str(index) for index in range(gpus)]
        self._running: list[_Running] = []
        #: How many stop signals this process has got.
        self.signals = 0

    @property
    def running(self) -> list[Point]:
        return [running.pending.point for running in self._running]

    def _points_on(self, gpu: int) -> int:
        return sum(gpu in running.gpus for running in self._running)

    def room_for(self, pending: Pending) -> list[int] | None:
        """The GPUs that the point gets if it can start now, or None if it must wait."""
        least_busy_first = sorted(range(len(self._gpus)), key=self._points_on)
        chosen = sorted(least_busy_first[: pending.gpus])
        if self._parallel:
            return chosen if len(self._running) < self._parallel else None
        if not self._running:
            return chosen
        busy_cores = sum(running.pending.cores for running in self._running)
        if busy_cores + pending.cores > self._cores or any(self._points_on(gpu) for gpu in chosen):
            return None
        return chosen

    def _start_what_fits(self) -> None:
        while self._waiting and not self.signals:
            gpus = self.room_for(self._waiting[0])
            if gpus is None:
                return
            pending = self._waiting.popleft()
            prepare(pending)
            freeze_objects()
            visible = ",".join(self._gpus[gpu] for gpu in gpus)
            child = Child(_run_point, pending, visible, fork=may_fork())
            self._running.append(_Running(pending, gpus, child))

    def _count_signal(self, _: signal.Signals) -> None:
        note_stop()
        self.signals += 1

    def _pass_signal_on(self, first: bool) -> None:
        if first:
            log.info("stopping each running point at its next safe point. Send the signal again to stop at once.")
        # A terminal or Slurm may have signalled the points too. A master never takes SIGUSR1 for a second request.
        number = signal.SIGUSR1 if first else signal.SIGTERM
        for running in self._running:
            running.child.send_signal(number)

    def _handle_exit(self, running: _Running, code: int) -> None:
        self._running.remove(running)
        running.child.close()
        point = running.pending.point
        error = running.child.error
        if error and not isinstance(error, StoppedError):
            note_failure(point, str(error))
            return
        finished = code == 0 and (point.folder / "summary.json").exists()
        stopped = code == StoppedError.exit_code or (code != 0 and self.signals > 0)
        if not finished and not stopped:
            how = self._exits.describe(code)
            note_failure(point, f"its process {how}. If memory ran out, run fewer points at once with --parallel.")

    def run(self) -> Iterator[Point | None]:
        """Gives each point as it ends, and None now and then. After a signal, no further point starts."""
        passed_on = 0
        with handling(STOP_SIGNALS, self._count_signal):
            try:
                while self._running or (self._waiting and not self.signals):
                    self._start_what_fits()
                    if passed_on < self.signals:
                        self._pass_signal_on(first=passed_on == 0)
                        passed_on += 1
                    wait_for_any([running.child for running in self._running])
                    for running in list(self._running):
                        code = running.child.poll()
                        if code is not None:
                            self._handle_exit(running, code)
                            yield running.pending.point
                    yield None
            finally:
                for running in self._running:
                    running.child.close()
