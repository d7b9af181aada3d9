"""Files that hold the same data. Read twice, one person's example would pass for several people's."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path

from fedloom.datasets.folders import is_packed
from fedloom.datasets.text import open_bytes
from fedloom.errors import InputError

_HEAD_BYTES = 2**13


def refuse_copies(files: Iterable[Path]) -> None:
    """Raises InputError if a file is there twice: by its name, through a link, or as a copy, packed or not."""
    for original, copy in find_copies(files):
        if original == copy:
            raise InputError(f"{copy} is named twice, perhaps through its folder. Name it once.")
        if original.samefile(copy):
            raise InputError(f"{original} and {copy} are one file, so its examples would count twice. Remove one.")
        raise InputError(
            f"{copy} is a copy of {original}, so its examples would count twice. Remove one. "
            "If they are other examples that happen to be equal, give them ids that tell them apart."
        )


def find_copies(files: Iterable[Path]) -> list[tuple[Path, Path]]:
    """Each file that repeats an earlier one, as (earlier, later). Empty files and pipes repeat nothing."""
    pairs = []
    by_inode: dict[tuple[int, int], Path] = {}
    sizes: dict[Path, int] = {}
    for file in filter(Path.is_file, files):
        status = file.stat()
        inode = (status.st_dev, status.st_ino)
        if inode in by_inode:
            pairs.append((by_inode[inode], file))
        elif status.st_size:
            by_inode[inode] = file
            sizes[file] = status.st_size

    # The cheap tests come first, so that only a likely copy is read to its end.
    groups = [list(sizes)]
    if not any(map(is_packed, sizes)):
        groups = _alike(groups, sizes.__getitem__)
    groups = _alike(groups, _head_digest)
    groups = _alike(groups, _digest)
    return pairs + [(group[0], copy) for group in groups for copy in group[1:]]


def _alike(groups: list[list[Path]], key: Callable[[Path], Hashable]) -> list[list[Path]]:
    """The groups split by `key`, without the files that then stand alone."""
    parts = defaultdict(list)
    for number, group in enumerate(groups):
        if len(group) > 1:
            for file in group:
                parts[number, key(file)].append(file)
    return [part for part in parts.values() if len(part) > 1]


def _head_digest(file: Path) -> bytes:
    with open_bytes(file) as stream:
        return hashlib.sha256(stream.read(_HEAD_BYTES)).digest()


def _digest(file: Path) -> bytes:
    with open_bytes(file) as stream:
        return hashlib.file_digest(stream, "sha256").digest()
