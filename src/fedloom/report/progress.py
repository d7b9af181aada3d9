"""A run's progress: a live display in a terminal, and plain lines anywhere else."""

import logging
import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from fedloom.evaluation.history import SECTIONS
from fedloom.report.wording import duration, ending, metrics_rows, number, workers_rows
from fedloom.system.text import printable

Status = Callable[[], Mapping[str, Any]]

_LINE_SECONDS = 5.0
_SILENT_SECONDS = 60.0

log = logging.getLogger("fedloom")


def summary_text(summary: Mapping[str, Any], folder: Path) -> str:
    text = f"The run {ending(summary)}."
    best = summary["best"]
    if best and best.get("noisy"):
        text += f" Its last {summary['metric']} is {number(best['value'])}, with noise."
    elif best:
        text += f" Its best {summary['metric']} is {number(best['value'])}, in round {best['round']}."
    if "epsilon_total" in summary:
        epsilon = number(summary["epsilon_total"])
        delta = number(summary["delta_total"])
        text += f" With the runs before it, it has spent epsilon {epsilon} at delta {delta}."
    return f"{text}\nResults are in {folder}"


def _time_left(status: Mapping[str, Any]) -> str:
    return f"{duration(status['seconds_left'])} left" if status["seconds_left"] else ""


def _frame(status: Mapping[str, Any]) -> Group:
    head = Table.grid(padding=(0, 2))
    done = f"sum {status['sums']}" if "sums" in status else f"round {status['round']}/{status['rounds']}"
    head.add_row(
        Text(done, style="bold", no_wrap=True),
        ProgressBar(max(1, status["rounds"]), status["round"], width=30),
        Text(_time_left(status), no_wrap=True),
        Text(status["phase"], style="dim", no_wrap=True),
    )
    rows = [(row, "cyan") for row in metrics_rows(status["metrics"])] + [(row, "") for row in workers_rows(status)]
    return Group(head, *(Text(printable(row), style, no_wrap=True, overflow="ellipsis") for row, style in rows))


def has_terminal() -> bool:
    return sys.stderr.isatty() and Console(stderr=True).is_interactive


@contextmanager
def live_display(status: Status) -> Iterator[None]:
    at_end: dict[str, Any] = {}
    live = Live(
        console=Console(stderr=True),
        get_renderable=lambda: _frame({**status(), **at_end}),
        redirect_stdout=sys.stdout.isatty(),
    )
    live.start(refresh=True)
    try:
        yield
    finally:
        at_end.update(phase="", seconds_left=None, workers=[], waiting_for=[])  # the last frame stays on the screen
        with suppress(OSError):  # the terminal may be gone
            live.stop()


class PlainLines:
    """A line for each evaluation and for the last round, and otherwise at most one every few seconds."""

    def __init__(self, status: Status) -> None:
        self._status = status
        #: When the last round was shown, and when anything was.
        self._round_at = -math.inf
        self._spoke_at = time.monotonic()

    @cached_property
    def _rounds(self) -> int:
        return self._status()["rounds"]

    def show(self, line: Mapping[str, Any]) -> None:
        now = time.monotonic()
        evaluated = any(section in line for section in SECTIONS[1:])
        due = evaluated or now - self._round_at >= _LINE_SECONDS or line["round"] == self._rounds
        rows = metrics_rows(line) if due else []
        if rows:
            status = self._status()
            parts = filter(None, [*rows, _time_left(status)])
            log.info("round %d/%d: %s", line["round"], status["rounds"], " | ".join(parts))
            self._round_at = self._spoke_at = now

    def break_silence(self) -> None:
        """Say what the workers are doing, if a round takes long."""
        if time.monotonic() - self._spoke_at >= _SILENT_SECONDS:
            status = self._status()
            self._spoke_at = time.monotonic()
            if status["workers"]:
                log.info("%d/%d rounds done: %s", status["round"], status["rounds"], " | ".join(workers_rows(status)))
