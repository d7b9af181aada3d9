"""A site's journals. Each is a copy of many small files of state, so that one flush to disk makes them all safe.

The files themselves are flushed some rounds later, by when most have been replaced, and then the journal is deleted.
Only after a host has crashed can a journal hold what the files do not.
"""

import os
import re
import secrets
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, deserialize
from safetensors.numpy import save

from fedloom.system.files import sync
from fedloom.system.state_files import file_name, is_whole, receipt_name, site_file, write_small

#: A journal is kept for so many rounds.
ROUNDS = 6
#: So many files are flushed or deleted at once, since each waits for the disk.
_DISK_THREADS = 8
#: A file's path from the folder of its site and run, which is where the journal lies.
_ENTRY = re.compile(r"[0-9a-f]{2}/[0-9a-f]{32}/[0-9]+-[0-9a-f]+-(?P<crc>[0-9a-f]{8})\.safetensors")


def side_by_side(action: Callable[[str], None], paths: Sequence[str]) -> None:
    """Paths that are gone are passed over, since a replica may delete a state at any time."""

    def each(share: Sequence[str]) -> None:
        for path in share:
            with suppress(FileNotFoundError):
                action(path)

    if len(paths) <= _DISK_THREADS:
        each(paths)
        return
    with ThreadPoolExecutor(_DISK_THREADS) as threads:
        list(threads.map(each, [paths[at::_DISK_THREADS] for at in range(_DISK_THREADS)]))


def flush(folder: Path, entries: Iterable[str]) -> None:
    """Flush those of these files that still exist, and the folders on the way to them."""
    files = [path for entry in entries if os.access(path := f"{folder}/{entry}", os.F_OK)]
    homes = set(map(os.path.dirname, files))
    side_by_side(sync, [*files, *homes, *set(map(os.path.dirname, homes)), *([str(folder)] if files else [])])


def _entries(journal: Path) -> dict[str, bytes]:
    """The sound ones. A journal that is not complete has none, and no receipt has named its files."""
    try:
        arrays = deserialize(journal.read_bytes())
    except (FileNotFoundError, SafetensorError):
        return {}
    entries = {}
    for entry, array in arrays:
        content = bytes(array["data"])
        match = _ENTRY.fullmatch(entry)
        if match and int(match["crc"], 16) == zlib.crc32(content):
            entries[entry] = content
    return entries


def from_journal(home: Path, round: int, number: int) -> tuple[str, bytes] | None:
    """The name and the content of the file that a receipt names, for a client whose folder lacks it whole."""
    folder = home.parents[1]
    wanted = home / file_name(round, number)
    for journal in folder.glob(f"{round}-*.journal"):
        for entry, content in _entries(journal).items():
            if folder / receipt_name(entry) == wanted:
                return os.path.basename(entry), content
    # A replica that has just started may have restored the file, and deleted the journal.
    path = site_file(home, round, number)
    return (path.name, path.read_bytes()) if path and is_whole(path) else None


class Journals:
    """Those that one worker writes."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        #: Each with its round and its entries.
        self._open: dict[Path, tuple[int, list[str]]] = {}
        self._has_recovered = False

    def write(self, round: int, entries: Mapping[str, bytes]) -> None:
        """Make these files safe, which have been written but not flushed."""
        if not self._has_recovered:
            self._recover(round)
        journal = self._folder / f"{round}-{secrets.token_hex(8)}.journal"
        with journal.open("xb") as file:
            file.write(save({entry: np.frombuffer(content, np.uint8) for entry, content in entries.items()}))
            file.flush()
            os.fsync(file.fileno())
        sync(self._folder)
        self._open[journal] = round, list(entries)
        self._close([old for old, (since, _) in self._open.items() if abs(round - since) >= ROUNDS])

    def close(self) -> None:
        self._close(list(self._open))

    def _close(self, journals: Sequence[Path]) -> None:
        # This host has not crashed since it wrote them, so a file that is gone has been deleted on purpose.
        flush(self._folder, [entry for journal in journals for entry in self._open[journal][1]])
        for journal in journals:
            journal.unlink(missing_ok=True)
            del self._open[journal]

    def _recover(self, round: int) -> None:
        """Restore the files of others' journals. One that was deleted on purpose goes again when its client trains."""
        for journal in list(self._folder.glob("*.journal")):
            entries = _entries(journal)
            for entry, content in entries.items():
                self._restore(self._folder / entry, content)
            # A recent one without entries may be a replica's, which is still writing it.
            since = journal.name.partition("-")[0]
            if entries or (since.isdigit() and abs(round - int(since)) >= ROUNDS):
                flush(self._folder, entries)
                journal.unlink(missing_ok=True)
        self._has_recovered = True

    def _restore(self, path: Path, content: bytes) -> None:
        if is_whole(path):
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        # Not beside the file, where a replica would take it for what a crash has left, and delete it.
        draft = self._folder / f".{secrets.token_hex(8)}"
        write_small(str(draft), content)
        draft.replace(path)
