"""What a reader tells the user: how far it has come, and what it passed over or had to assume."""

import io
import logging
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

#: The time between two lines of progress. A shorter read shows none.
PROGRESS_SECONDS = 3.0

log = logging.getLogger(__name__)


class ReadReport:
    """The progress and the notes of one pass over some files."""

    def __init__(self, files: Sequence[Path]):
        self._files = files
        self._total_bytes = sum(file.stat().st_size for file in files if file.is_file())
        self._read_bytes = 0
        self._began_at = time.monotonic()
        self._shown_at = self._began_at
        self._counts: Counter[str] = Counter()
        self._first_places: dict[str, str] = {}

    def note(self, what: str, where: object) -> None:
        self._counts[what] += 1
        self._first_places.setdefault(what, str(where))

    @property
    def notes(self) -> list[str]:
        notes = []
        for what, count in self._counts.items():
            others = f" and {count - 1:,} more" if count > 1 else ""
            notes.append(f"{self._first_places[what]}{others}: {what}")
        return notes

    def advance(self, size: int) -> None:
        """The bar is a line of the log, since the terminal is the master's, and a worker's output is often a file."""
        self._read_bytes += size
        now = time.monotonic()
        if now - self._shown_at < PROGRESS_SECONDS or not 0 < self._read_bytes < self._total_bytes:
            return
        self._shown_at = now
        share = self._read_bytes / self._total_bytes
        what = self._files[0].name if len(self._files) == 1 else f"{len(self._files):,} files"
        seconds_left = (now - self._began_at) * (1 / share - 1)
        log.info("reading %s [%-20s] %d%%, %.0f s left", what, "#" * int(20 * share), 100 * share, seconds_left)


_current: ContextVar[ReadReport | None] = ContextVar("read_report", default=None)


@contextmanager
def reporting(files: Sequence[Path]) -> Iterator[ReadReport]:
    """Shows the progress through `files`, and gathers the notes that are made inside the `with` block."""
    report = ReadReport(files)
    token = _current.set(report)
    try:
        yield report
    finally:
        _current.reset(token)


def note(what: str, where: object) -> None:
    """Warn the user. Inside `reporting`, equal notes become one, with their count and the first place."""
    if report := _current.get():
        report.note(what, where)
    else:
        warn([f"{where}: {what}"])


def warn(notes: Sequence[str]) -> None:
    for text in notes:
        log.warning("%s", text)


class WatchedFile(io.FileIO):
    """A file whose reads move the progress bar."""

    def readinto(self, buffer: Any) -> int | None:
        size = super().readinto(buffer)
        if report := _current.get():
            report.advance(size or 0)
        return size
