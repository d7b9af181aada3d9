"""Everything that follows a running master: the display, the status file and the trackers."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from statistics import fmean
from typing import Any

from fedloom.config.job import Job
from fedloom.evaluation.history import EPSILONS, SECTIONS
from fedloom.report import status_file
from fedloom.report.progress import PlainLines, Status, has_terminal, live_display
from fedloom.report.run import RunReader
from fedloom.report.tracking import build_trackers

_TICK_SECONDS = 1.0
_ROUNDS_TIMED = 50


class Reporter:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._trackers = build_trackers(job)
        self._latest: dict[str, Any] = {}
        self._timings: deque[float] = deque(maxlen=_ROUNDS_TIMED)
        self._round_seconds = 0.0
        # With no workers the user's code runs here, and a live display would write over its debugger's prompt.
        self._plain = None if job.cluster.workers and has_terminal() else PlainLines(self._status)

    @contextmanager
    def follow(self, status: Status, holds_folder: Callable[[], bool] = lambda: True) -> Iterator[None]:
        """The master must hold the run folder by now."""
        self._master_status = status
        self._holds_folder = holds_folder
        with ExitStack() as cleanup:
            cleanup.enter_context(self._ticking())
            for tracker in self._trackers:
                tracker.start(RunReader(self._job.out))
                cleanup.callback(tracker.close)
            if self._plain is None:
                cleanup.enter_context(live_display(self._status))
            yield

    def show(self, line: Mapping[str, Any]) -> None:
        self._latest = self._latest | {key: line[key] for key in (*SECTIONS, *EPSILONS) if key in line}
        if line["round"]:
            self._timings.append(line["seconds"])
            self._round_seconds = fmean(self._timings)
        if self._plain:
            self._plain.show(line)
        for tracker in self._trackers:
            tracker.log(line)

    def _status(self) -> dict[str, Any]:
        status = dict(self._master_status())
        left = self._round_seconds * (status["rounds"] - status["round"])
        return status | {"metrics": self._latest, "seconds_left": round(left, 1) or None}

    @contextmanager
    def _ticking(self) -> Iterator[None]:
        def tick() -> None:
            while not ended.wait(_TICK_SECONDS) and self._holds_folder():
                status_file.publish(self._job.out, self._status())
                if self._plain:
                    self._plain.break_silence()

        ended = threading.Event()
        thread = threading.Thread(target=tick, name="fedloom-status", daemon=True)
        status_file.publish(self._job.out, self._status())
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()
            if self._holds_folder():
                status_file.withdraw(self._job.out)
