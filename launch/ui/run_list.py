"""The runs under a folder, and a row for each."""

import os
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from fedloom.errors import FedloomError
from fedloom.report.run import RunReader
from fedloom.report.status_file import folder_status
from fedloom.report.sweep_folder import failure_of, has_begun

#: How many folders deep runs are looked for.
MAX_DEPTH = 3


class FoundRun(NamedTuple):
    folder: Path
    changed: datetime


class ListedRun(NamedTuple):
    name: str
    changed: datetime
    title: str = ""
    #: What `fedloom status` gives, unless the run cannot be read.
    status: dict[str, Any] | None = None
    trouble: str | None = None


def _run_folders(folder: Path, depth: int) -> Iterator[Path]:
    if has_begun(folder):
        yield folder
    elif depth:
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_dir() and not entry.name.startswith("."):
                    yield from _run_folders(Path(entry.path), depth - 1)


def runs_under(root: Path) -> dict[str, FoundRun]:
    """By name, the newest first. A request can name no other folder than these."""
    found = {}
    for folder in _run_folders(root, MAX_DEPTH):
        name = root.name if folder == root else str(folder.relative_to(root))
        with suppress(OSError):  # it was removed meanwhile
            changed = datetime.fromtimestamp((folder / "metrics.jsonl").stat().st_mtime, UTC)
            found[os.fsencode(name).decode(errors="replace")] = FoundRun(folder, changed)
    return dict(sorted(found.items(), key=lambda item: item[1].changed, reverse=True))


def listed(name: str, found: FoundRun) -> ListedRun:
    """One damaged run must not hide the others."""
    try:
        run = RunReader(found.folder)
        title = run.settings.get("about.title") or ""
        return ListedRun(name, found.changed, title, folder_status(run, run.last_lines()), failure_of(found.folder))
    except (FedloomError, OSError) as error:
        return ListedRun(name, found.changed, trouble=str(error))
