"""Files that hold the same data. Read twice, one person's example would pass for several people's."""

import hashlib
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from fedloom.datasets.folders import files_under, is_packed
from fedloom.datasets.text import open_bytes
from fedloom.errors import InputError

_HEAD_BYTES = 2**13

log = logging.getLogger(__name__)


def refuse_copies(files: Iterable[Path]) -> None:
    """Raises InputError if a file is there twice: by its name, through a link, or as a copy, packed or not."""
    for original, copy in find_copies(files):
        raise _counts_twice(original, copy)


def without_links(clients: Mapping[str, Collection[Path]], links: list[tuple[Path, Path]]) -> dict[str, list[Path]]:
    """Each client's files, without the second names in `links`.

    This is for files that are one example each. Equal contents are usual among those, so copies stay.
    """
    originals = {link: original for original, link in links}
    kept = {}
    for name, files in clients.items():
        kept[name] = [file for file in files if file not in originals]
        if files and not kept[name]:
            link = next(iter(files))
            raise _counts_twice(originals[link], link)
    if links:
        original, link = links[0]
        more = f" and {len(links) - 1:,} more" if len(links) > 1 else ""
        log.warning("%s%s: not read, since a file counts once. The first is also %s.", link, more, original)
    return kept


def _counts_twice(original: Path, copy: Path) -> InputError:
    if original == copy:
        return InputError(f"{copy} is named twice, perhaps through its folder. Name it once.")
    if original.samefile(copy):
        return InputError(f"{original} and {copy} are one file, so its examples would count twice. Remove one.")
    return InputError(
        f"{copy} is a copy of {original}, so its examples would count twice. Remove one. "
        "If two records only happen to be equal, tell them apart by a field such as an id."
    )


def find_shared(places: Sequence[Path]) -> tuple[Path, Path] | None:
    """The two paths of a file that two of these files or folders both hold. Copies within one place do not count."""
    owners: dict[Path, int] = {}
    for number, place in enumerate(places):
        for file in files_under(place):
            if owners.setdefault(file, number) != number:
                return file, file
    for original, copy in find_copies(owners):
        if owners[original] != owners[copy]:
            return original, copy
    return None


def find_links(files: Iterable[Path]) -> list[tuple[Path, Path]]:
    """Each name of a file that came earlier, as (earlier, later). Empty files and pipes repeat nothing."""
    return _by_inode(files)[0]


def _by_inode(files: Iterable[Path]) -> tuple[list[tuple[Path, Path]], dict[Path, int]]:
    """The links, and the size of each file under its first name."""
    links = []
    first_names: dict[tuple[int, int], Path] = {}
    sizes: dict[Path, int] = {}
    for file in filter(Path.is_file, files):
        status = file.stat()
        inode = (status.st_dev, status.st_ino)
        if inode in first_names:
            links.append((first_names[inode], file))
        elif status.st_size:
            first_names[inode] = file
            sizes[file] = status.st_size
    return links, sizes


def find_copies(files: Iterable[Path]) -> list[tuple[Path, Path]]:
    """As `find_links`, and also each file with the content of an earlier one."""
    pairs, sizes = _by_inode(files)
    # The cheap tests come first, so that only a likely copy is read to its end.
    groups = [list(sizes)]
    if not any(map(is_packed, sizes)):
        groups = _alike(groups, sizes.__getitem__)
    groups = _alike(groups, partial(_digest, whole=False))
    groups = _alike(groups, partial(_digest, whole=True))
    return pairs + [(group[0], copy) for group in groups for copy in group[1:]]


def _alike(groups: list[list[Path]], key: Callable[[Path], Hashable]) -> list[list[Path]]:
    """The groups split by `key`, without the files that then stand alone."""
    parts = defaultdict(list)
    for number, group in enumerate(groups):
        if len(group) > 1:
            for file in group:
                parts[number, key(file)].append(file)
    return [part for part in parts.values() if len(part) > 1]


def _digest(file: Path, whole: bool) -> bytes:
    """A digest of the unpacked content or, if the file does not unpack, of its own bytes."""
    try:
        with open_bytes(file) as stream:
            return _digest_of(stream, whole)
    except InputError:
        if not os.access(file, os.R_OK):
            raise
    with file.open("rb") as stream:
        return _digest_of(stream, whole)


def _digest_of(stream: Any, whole: bool) -> bytes:
    digest = hashlib.file_digest(stream, "sha256") if whole else hashlib.sha256(stream.read(_HEAD_BYTES))
    return digest.digest()
