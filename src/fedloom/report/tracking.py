"""Calling trackers so that none can stop the run, whether it raises or hangs."""

import logging
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from fedloom.config.components import Component, load_component
from fedloom.config.job import Job
from fedloom.config.jobfile import JobFile
from fedloom.errors import InputError
from fedloom.report import trackers
from fedloom.report.run import RunReader, scalars_of
from fedloom.tracker import Tracker

_CALL_SECONDS = 1.0
_CLOSE_SECONDS = 30.0
_in_memory: dict[str, type[Tracker]] = {}

log = logging.getLogger("fedloom")


def remember_trackers(objects: Mapping[str, Any]) -> None:
    """For the runs of this process, take note of the trackers that no name would find."""
    for name, given in objects.items():
        if isinstance(given, type) and issubclass(given, Tracker):
            _in_memory[name] = given


def load_trackers(found: JobFile) -> list[Component[Tracker]]:
    kind: Any = Tracker
    return [
        load_component("log.trackers", spec, kind, trackers.BUILT_IN, found.base, _in_memory.get(spec.name))
        for spec in found.job.log.trackers
    ]


class Guarded:
    """One tracker, on a thread of its own."""

    def __init__(self, component: Component[Tracker]) -> None:
        self._name = component.cls.__name__
        self._tracker = component.build()
        self._calls: SimpleQueue[tuple[Callable[[], None], threading.Event]] = SimpleQueue()
        self._started = self._warned = self._slow = self._closed = False

    def start(self, run: RunReader) -> None:
        def call() -> None:
            self._tracker.start(run.folder, run.settings, history)
            self._started = True

        try:
            history = {line["round"]: scalars_of(line) for line in run.lines()}
        except InputError as error:
            log.warning("the tracker %s gets no earlier rounds: %s", self._name, error)
            history = {}
        threading.Thread(target=self._serve, name="fedloom-tracker", daemon=True).start()
        self._post(call).wait(_CLOSE_SECONDS)

    def log(self, line: Mapping[str, Any]) -> None:
        round = line["round"]
        metrics = scalars_of(line)
        done = self._post(lambda: self._tracker.log(round, metrics) if self._started else None)
        # Waiting keeps a tracker that draws random numbers from doing so in the middle of a round.
        if not self._slow:
            self._slow = not done.wait(_CALL_SECONDS)

    def close(self) -> None:
        def call() -> None:
            self._closed = True
            if self._started:
                self._tracker.close()

        if not self._post(call).wait(_CLOSE_SECONDS):
            log.warning("the tracker %s has not finished after %g s, and may lack rounds", self._name, _CLOSE_SECONDS)

    def _post(self, call: Callable[[], None]) -> threading.Event:
        done = threading.Event()
        self._calls.put((call, done))
        return done

    def _serve(self) -> None:
        while not self._closed:
            call, done = self._calls.get()
            try:
                call()
            except (Exception, SystemExit) as error:
                if not self._warned:
                    log.warning("the tracker %s failed, and training goes on: %r", self._name, error)
                self._warned = True
            done.set()


def build_trackers(job: Job) -> list[Guarded]:
    """Raises `InputError` for a missing extra. `job` has absolute paths."""
    return [Guarded(component) for component in load_trackers(JobFile(job, Path.cwd(), ()))]
