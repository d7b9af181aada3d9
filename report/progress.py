"""A run's progress: a live display in a terminal, and plain lines anywhere else."""

import logging
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.text import Text

from fedloom.text import printable, some_of

_PLAIN_SECONDS = 5.0
_SECTIONS = ("train", "test", "validation")
_WORKERS_SHOWN = 16
_REASONS = {
    "rounds": "finished",
    "target": "reached its target",
    "patience": "stopped, since it no longer improved,",
    "chance": "stopped, since accuracy is still at chance,",
    "diverged": "stopped, since its loss is not finite (try a lower learning rate),",
    "privacy budget": "spent its privacy budget",
}

log = logging.getLogger("fedloom")


def _number(value: float | None) -> str:
    return "nan" if value is None else f"{value:.4g}"


def metrics_text(line: Mapping[str, Any]) -> str:
    parts = [
        f"{section} " + ", ".join(f"{name} {_number(value)}" for name, value in line[section].items())
        for section in _SECTIONS
        if line.get(section)
    ]
    return " | ".join([*parts, *([f"epsilon {line['epsilon']:.3g}"] if "epsilon" in line else [])])


def workers_text(status: Mapping[str, Any]) -> list[str]:
    rows = []
    for worker in status["workers"][:_WORKERS_SHOWN]:
        row = f"worker {worker['name']}: {worker['phase']}"
        if worker["client"] and worker["step"]:
            row += f" {worker['client']!r}, step {worker['step']}, loss {_number(worker['loss'])}"
        rows.append(row)
    if len(status["workers"]) > _WORKERS_SHOWN:
        rows.append(f"and {len(status['workers']) - _WORKERS_SHOWN} more workers")
    return [*rows, *([f"waiting for {some_of(status['waiting_for'])}"] if status["waiting_for"] else [])]


def summary_text(summary: Mapping[str, Any], folder: Path) -> str:
    text = f"The run {_REASONS.get(summary['reason'], summary['reason'])} after {summary['rounds']} rounds."
    if best := summary["best"]:
        text += f" Its best {summary['metric']} is {_number(best['value'])}, in round {best['round']}."
    return f"{text} Results are in {folder}"


class Display:
    def __init__(self, rounds: int) -> None:
        self._rounds = rounds
        self._latest: dict[str, Any] = {}
        self._live: Live | None = None
        self._printed_at = -_PLAIN_SECONDS

    def follow(self, status: Callable[[], Mapping[str, Any]]) -> Self:
        self._status = status
        return self

    def __enter__(self) -> Self:
        if sys.stderr.isatty():
            console = Console(stderr=True)
            columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn())
            self._bar = Progress(TextColumn("{task.description:10}"), *columns, console=console)
            self._task = self._bar.add_task("", total=self._rounds, completed=self._status()["round"])
            self._live = Live(console=console, get_renderable=self._render, redirect_stdout=sys.stdout.isatty())
            self._live.start()
        return self

    def _render(self) -> Group:
        status = self._status()
        self._bar.update(self._task, description=status["phase"], completed=status["round"])
        rows = [metrics_text(self._latest), *workers_text(status)]
        return Group(self._bar, *(Text(printable(row), no_wrap=True, overflow="ellipsis") for row in rows if row))

    def show(self, line: Mapping[str, Any]) -> None:
        self._latest = self._latest | {key: line[key] for key in (*_SECTIONS, "epsilon") if key in line}
        due = time.monotonic() - self._printed_at >= _PLAIN_SECONDS or line["round"] == self._rounds
        if self._live is None and (due or "test" in line or "validation" in line) and (text := metrics_text(line)):
            log.info("round %d/%d: %s", line["round"], self._rounds, text)
            self._printed_at = time.monotonic()

    def __exit__(self, *_: object) -> None:
        if self._live is not None:
            self._live.stop()
