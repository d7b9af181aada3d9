"""What a sweep says while it runs. All that a point says is in its own log."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress

from fedloom.config.grid import Point
from fedloom.errors import InputError
from fedloom.report.run import RunReader
from fedloom.report.status_file import folder_status
from fedloom.report.sweep_folder import LOG, failure_of, has_begun
from fedloom.report.wording import duration, ending, metrics_rows

_SILENT_SECONDS = 20.0
_MAX_WARNINGS = 10
_MAX_SHOWN = 8

log = logging.getLogger("fedloom")


class SweepProgress:
    def __init__(self, pending: Sequence[Point], total: int) -> None:
        self._total = total
        self._to_run = len(pending)
        self._left = len(pending)
        self._began = self._spoke_at = time.monotonic()
        self._warnings: set[str] = set()
        logs = (point.folder / LOG for point in pending)
        #: The size of each log before this sweep, whose warnings are not repeated.
        self._earlier = {path: path.stat().st_size for path in logs if path.exists()}

    def ended(self, point: Point) -> None:
        self._left -= 1
        self._spoke_at = time.monotonic()
        head = f"[{self._total - self._left}/{self._total}] {point.folder.name}"
        self._repeat_warnings(point)
        if failure := failure_of(point.folder):
            log.warning("%s failed: %.2000s", head, failure)
        elif has_begun(point.folder):
            self._show_result(head, RunReader(point.folder))

    def _show_result(self, head: str, run: RunReader) -> None:
        if not run.summary:
            return
        rows = metrics_rows(folder_status(run)["metrics"])
        scores = rows[1:] or rows  # the first row, which is of training, is shown only if there is no other
        parts = [ending(run.summary), *scores]
        if self._left:
            seconds_per_point = (self._spoke_at - self._began) / (self._to_run - self._left)
            parts.append(f"{duration(seconds_per_point * self._left)} left")
        log.info("%s %s", head, " | ".join(parts))

    def _repeat_warnings(self, point: Point) -> None:
        """Repeat the warnings in a point's log, but each only once, since most are the same for every point."""
        path = point.folder / LOG
        with suppress(OSError), path.open("rb") as file:
            file.seek(self._earlier.get(path, 0))
            for line in file:
                warning = line.decode(errors="replace").partition(" warning: ")[2].strip()
                if warning and warning not in self._warnings and len(self._warnings) < _MAX_WARNINGS:
                    self._warnings.add(warning)
                    log.warning("%s: %.500s", path, warning)

    def break_silence(self, running: Sequence[Point]) -> None:
        """If nothing has been logged for a while, say how far the running points are."""
        if running and time.monotonic() - self._spoke_at >= _SILENT_SECONDS:
            self._spoke_at = time.monotonic()
            parts = []
            for point in running[:_MAX_SHOWN]:
                try:
                    status = folder_status(RunReader(point.folder))
                    parts.append(f"{point.folder.name}: {status['round']} of {status['rounds']} rounds done")
                except InputError:
                    parts.append(f"{point.folder.name}: starting")
            log.info("[%d/%d] %s", self._total - self._left, self._total, " | ".join(parts))
