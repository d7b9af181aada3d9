"""Parse once on a host: the result is saved, and every process maps the same pages."""

import hashlib
import logging
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from filelock import FileLock

from fedloom.system.files import cache_folder

Arrays = dict[str, np.ndarray]

#: Raise this when a reader's output changes.
FORMAT = 2
#: Less than this is quick to parse, and is not worth a copy on disk.
MIN_BYTES = 2**18

log = logging.getLogger(__name__)


def parse_once(sources: Sequence[Path], settings: object, parse: Callable[[], Arrays]) -> Arrays:
    """What `parse` gives, from the cache unless a source or `repr(settings)` has changed."""
    try:
        stats = [source.stat() for source in sources]
    except OSError:
        return parse()  # The reader has the better message.
    if sum(stat.st_size for stat in stats) < MIN_BYTES:
        return parse()

    home = cache_folder() / "data" / _digest([str(source.resolve()) for source in sources], settings)
    entry = home / _digest(FORMAT, [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats])
    arrays = None
    try:
        home.mkdir(0o700, parents=True, exist_ok=True)
        with FileLock(home / "lock"):
            if (found := _load(entry)) is not None:
                return found
            arrays = parse()
            _save(arrays, entry)
            return _load(entry) or arrays
    except OSError as error:
        log.warning("Parsed data is not cached (%s). Set FEDLOOM_CACHE to a folder with room.", error)
        return parse() if arrays is None else arrays


def _load(entry: Path) -> Arrays | None:
    try:
        names = (entry / "names").read_text().split()
        # Copy-on-write, so that a task that changes a batch in place cannot spoil the file.
        return {name: np.load(entry / f"{name}.npy", mmap_mode="c") for name in names} or None
    except (OSError, ValueError, EOFError):
        return None


def _save(arrays: Arrays, entry: Path) -> None:
    for stale in entry.parent.iterdir():
        if stale.is_dir():
            shutil.rmtree(stale, ignore_errors=True)
    entry.mkdir(exist_ok=True)
    try:
        for name, array in arrays.items():
            np.save(entry / f"{name}.npy", array, allow_pickle=False)
        (entry / "names").write_text("\n".join(arrays))  # Last, since it marks the entry as whole.
    except OSError:
        shutil.rmtree(entry, ignore_errors=True)
        raise


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]
