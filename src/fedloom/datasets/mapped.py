"""Parse once: the result is saved, and every process maps the same pages.

Hosts may share the cache, and on a network file system a process crashes if another host deletes a file that it maps.
Each set of paths and settings has a folder, which holds:

- entries, named after the sources' content, so that hosts with equal copies share one;
- a claim for each host, which names the entry that it used last.

An entry is deleted once no recent claim names it and no process holds a lock on it. The claims alone protect other
hosts where locks do not reach across hosts.
"""

import contextlib
import hashlib
import logging
import re
import shutil
import socket
import time
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from fedloom.datasets.checksums import first_damaged, write_checksums
from fedloom.datasets.reporting import reporting, warn
from fedloom.system.files import cache_folder
from fedloom.system.locks import exclusive_lock, lock_open_file

Arrays = dict[str, np.ndarray]

#: Raise this when a reader's output changes.
FORMAT = 7
#: Less than this is quick to parse, and is not worth a copy on disk.
MIN_BYTES = 2**18
#: A claim lapses after this long. It is more than clusters let a job run.
CLAIM_SECONDS = 30 * 24 * 3600

log = logging.getLogger(__name__)


def parse_once(
    sources: Sequence[Path], settings: object, parse: Callable[[], Arrays], *, keep: bool = True, quiet: bool = False
) -> Arrays:
    """What `parse` gives, from the cache unless a source or `repr(settings)` has changed.

    The readers' warnings are kept with it, so that every run shows them, unless it is `quiet`.
    Without `keep`, the cache is not used.
    """

    def parse_with_notes() -> Arrays:
        with reporting(sources) as report:
            return parse() | {"notes": np.array(report.notes, str)}

    arrays = _cached(sources, settings, parse_with_notes) if keep else parse_with_notes()
    notes = arrays.pop("notes").tolist()
    if not quiet:
        warn(notes)
    return arrays


def _cached(sources: Sequence[Path], settings: object, parse: Callable[[], Arrays]) -> Arrays:
    try:
        stats = _stats(sources)
    except OSError:
        return parse()  # The reader has the better message.
    if sum(size for size, *_ in stats) < MIN_BYTES:
        return parse()

    host = _digest(socket.gethostname())
    arrays = None
    try:
        home = cache_folder() / "data" / _digest(FORMAT, [str(source.resolve()) for source in sources], settings)
        home.mkdir(0o700, parents=True, exist_ok=True)
        with exclusive_lock(home / "lock"):
            entry = home / _claim(home / f"{host}.claim", sources, _digest(stats))
            _prune(home)
            if entry.exists():
                damaged = first_damaged(entry)
                if not damaged:
                    return _load(entry)
                log.warning("%s in the cache is damaged, so the data is parsed again.", damaged)
                shutil.rmtree(entry)
            _prune_abandoned(home.parent)
            arrays = parse()
            if _stats(sources) != stats:
                return arrays  # A source changed meanwhile, so these may not fit the entry's name.
            _save(arrays, entry, entry.with_suffix(f".{host}"))
            return _load(entry)
    except (OSError, NotImplementedError) as error:  # filelock raises the second where there are no locks.
        log.warning("Parsed data is not cached (%s). Set FEDLOOM_CACHE to a folder with room.", error)
        return parse() if arrays is None else arrays


def _stats(sources: Sequence[Path]) -> list[tuple[int, int, int]]:
    return [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in map(Path.stat, sources)]


def _claim(claim: Path, sources: Sequence[Path], stamp: str) -> str:
    """Claim the sources' entry, and give its name. They are read only if their sizes or times, `stamp`, are new."""
    name, _, earlier = (claim.read_text(errors="replace") if claim.exists() else "").partition(" ")
    if earlier != stamp or not re.fullmatch("[0-9a-f]{24}", name):
        name = _digest([_content(source) for source in sources])
    draft = claim.with_suffix(".draft")
    draft.write_text(f"{name} {stamp}")
    draft.replace(claim)
    return name


def _content(source: Path) -> str:
    with source.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _load(entry: Path) -> Arrays:
    return {file.stem: _map(file) for file in entry.glob("*.npy")}


def _map(path: Path) -> np.ndarray:
    """The array, with a shared lock on its file for as long as it is mapped."""
    # Copy-on-write, so that a task that changes a batch in place cannot spoil the file.
    array = np.load(path, mmap_mode="c")
    file = path.open("rb")
    weakref.finalize(array.base, file.close)
    lock_open_file(file, shared=True)
    return array


def _save(arrays: Arrays, entry: Path, draft: Path) -> None:
    """An entry appears whole, and is never written again."""
    try:
        shutil.rmtree(draft, ignore_errors=True)  # A process that crashed may have left one.
        draft.mkdir()
        for name, array in arrays.items():
            np.save(draft / f"{name}.npy", array, allow_pickle=False)
        write_checksums(draft)
        if not entry.exists():  # A host that our lock does not reach may have been quicker.
            draft.rename(entry)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _lapsed(path: Path) -> bool:
    return time.time() - path.stat().st_mtime > CLAIM_SECONDS


def _prune(home: Path) -> None:
    claimed = set()
    for claim in home.glob("*.claim"):
        if _lapsed(claim):
            claim.unlink(missing_ok=True)
        else:
            claimed.add(claim.read_text(errors="replace").partition(" ")[0])
    for entry in home.iterdir():
        if entry.is_dir() and entry.stem not in claimed:  # a draft has its entry's stem
            with contextlib.suppress(OSError):  # A process has mapped the entry.
                for path in entry.glob("*.npy"):
                    with path.open("r+b") as file:  # NFS gives this lock only to a writer
                        lock_open_file(file, wait=False)
                shutil.rmtree(entry)


def _prune_abandoned(root: Path) -> None:
    """Free the room of paths that nobody reads any more, such as those in a finished job's scratch folder."""
    for home in root.iterdir():
        with contextlib.suppress(OSError):  # Another process holds the lock.
            if _lapsed(home):
                with exclusive_lock(home / "lock", wait=False):
                    _prune(home)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]
