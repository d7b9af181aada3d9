"""What a sweep says while it runs. All that a point says is in its own log."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress

from fedloom.config.grid import Point
from fedloom.errors import InputError
from fedloom.report.run import Run
from fedloom.report.status_file import folder_status
from fedloom.report.sweep_folder import LOG, failure_of, has_begun
from fedloom.report.wording import duration, ending, metrics_rows

_SILENT_SECONDS = 20.0
_MAX_WARNINGS, _MAX_SHOWN = 10, 8

log = logging.getLogger("fedloom")


class Progress:
    def __init__(self, pending: Sequence[Point], total: int) -> None:
        self._total, self._left, self._pending = total, len(pending), len(pending)
        self._began = self._spoke_at = time.monotonic()
        self._warnings: set[str] = set()
        logs = (point.folder / LOG for point in pending)
        self._earlier = {path: path.stat().st_size for path in logs if path.exists()}

    def ended(self, point: Point) -> None:
        self._left, self._spoke_at = self._left - 1, time.monotonic()
        head = f"[{self._total - self._left}/{self._total}] {point.folder.name}"
        self._repeat_warnings(point)
        if failure := failure_of(point.folder):
            log.warning("%s failed: %.2000s", head, failure)
        elif has_begun(point.folder) and (run := Run(point.folder)).summary:
            left = (self._spoke_at - self._began) / (self._pending - self._left) * self._left
            scores = metrics_rows(folder_status(run)["metrics"])
            parts = [ending(run.summary), *(scores[1:] or scores), *([f"{duration(left)} left"] if left else [])]
            log.info("%s %s", head, " | ".join(parts))

    def _repeat_warnings(self, point: Point) -> None:
        """Each once, since most are the same for every point."""
        with suppress(OSError), (path := point.folder / LOG).open("rb") as file:
            file.seek(self._earlier.get(path, 0))
            for line in file:
                warning = line.decode(errors="replace").partition(" warning: ")[2].strip()
                if warning and warning not in self._warnings and len(self._warnings) < _MAX_WARNINGS:
                    self._warnings.add(warning)
                    log.warning("%s: %.500s", path, warning)

    def break_silence(self, running: Sequence[Point]) -> None:
        if running and time.monotonic() - self._spoke_at >= _SILENT_SECONDS:
            self._spoke_at, parts = time.monotonic(), []
            for point in running[:_MAX_SHOWN]:
                try:
                    status = folder_status(Run(point.folder))
                    parts.append(f"{point.folder.name}: {status['round']} of {status['rounds']} rounds done")
                except InputError:
                    parts.append(f"{point.folder.name}: starting")
            log.info("[%d/%d] %s", self._total - self._left, self._total, " | ".join(parts))
