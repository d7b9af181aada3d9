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


class Reading:
    """One pass over some files."""

    def __init__(self, files: Sequence[Path]):
        self._files, self._done = files, 0
        self._size = sum(file.stat().st_size for file in files if file.is_file())
        self._began = self._shown = time.monotonic()
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def note(self, what: str, where: object) -> None:
        self._counts[what] += 1
        self._first.setdefault(what, str(where))

    @property
    def notes(self) -> list[str]:
        return [
            f"{self._first[what]}{f' and {count - 1:,} more' * (count > 1)}: {what}"
            for what, count in self._counts.items()
        ]

    def advance(self, size: int) -> None:
        """The bar is a line of the log, since the terminal is the master's, and a worker's output is often a file."""
        self._done += size
        if (now := time.monotonic()) - self._shown >= PROGRESS_SECONDS and 0 < self._done < self._size:
            self._shown, share = now, self._done / self._size
            what = self._files[0].name if len(self._files) == 1 else f"{len(self._files):,} files"
            left = (now - self._began) * (1 / share - 1)
            log.info("reading %s [%-20s] %d%%, %.0f s left", what, "#" * int(20 * share), 100 * share, left)


_current: ContextVar[Reading | None] = ContextVar("reading", default=None)


@contextmanager
def reading(files: Sequence[Path]) -> Iterator[Reading]:
    """Shows the progress through `files`, and gathers the block's notes."""
    token = _current.set(own := Reading(files))
    try:
        yield own
    finally:
        _current.reset(token)


def note(what: str, where: object) -> None:
    """Report something. Within a `reading`, equal reports become one, with their count and the first place."""
    if current := _current.get():
        current.note(what, where)
    else:
        warn([f"{where}: {what}"])


def warn(notes: Sequence[str]) -> None:
    for text in notes:
        log.warning("%s", text)


class WatchedFile(io.FileIO):
    """Its reads move the progress bar."""

    def readinto(self, buffer: Any) -> int | None:
        size = super().readinto(buffer)
        if current := _current.get():
            current.advance(size or 0)
        return size
