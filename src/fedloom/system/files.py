"""Writing files so that a crash leaves the old version or the new one, and where a host caches its own."""

import json
import os
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from fedloom.errors import FedloomError, InputError
from fedloom.system.direct_io import write_direct

_BLOCK = 4 << 20


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a full or failing disk as one message."""
    try:
        yield
    except OSError as error:
        raise FedloomError(
            f"cannot write {path}: {error.strerror or error}. Make room or mend the disk, and try again. "
            "A run resumes from its last good checkpoint."
        ) from None


def sync(path: Path | str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def read_start(path: Path, size: int, name: str) -> bytes:
    """At most `size` bytes of a user's file, which an error calls `name`."""
    try:
        with path.open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from None


def write_file(path: Path, pieces: Iterable[bytes | memoryview], mode: int = 0o666, direct: bool = False) -> int:
    """Replace `path` durably, and give the CRC-32 of its content. `direct` suits a large one that is seldom read."""
    partial = path.with_name(f".{path.name}.partial")
    crc = 0
    with writing(path):
        try:
            with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                for piece in write_direct(file, pieces) if direct else _write_each(file, pieces):
                    crc = zlib.crc32(piece, crc)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        sync(path.parent)
    return crc


def _write_each(file: BinaryIO, pieces: Iterable[bytes | memoryview]) -> Iterator[bytes | memoryview]:
    for piece in pieces:
        file.write(piece)
        yield piece


def crc_of(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            crc = zlib.crc32(block, crc)
    return crc


def cache_folder() -> Path:
    """Where this user's cache is. Raises OSError if no folder can serve."""
    if chosen := os.environ.get("FEDLOOM_CACHE"):
        return Path(chosen)
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "fedloom"
    if usual.is_absolute():  # or else the user has no home
        with suppress(OSError):
            usual.mkdir(parents=True, exist_ok=True)
        if os.access(usual, os.W_OK):
            return usual
    return _temporary_cache()


def _temporary_cache() -> Path:
    """The cache holds training data and code that is loaded, so a folder that another user has made will not do."""
    folder = Path(tempfile.gettempdir(), f"fedloom-cache-{os.getuid()}")
    folder.mkdir(0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or folder.is_symlink() or status.st_mode & 0o077:
        raise PermissionError(f"there is no home folder to write to, and {folder} is not private")
    return folder


def seal(content: Mapping[str, Any]) -> int:
    """A checksum of JSON data, whatever its spacing and the order of its keys."""
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def write_sealed(path: Path, content: Mapping[str, Any], indent: int | None = None) -> None:
    write_file(path, [json.dumps({**content, "crc": seal(content)}, indent=indent).encode()])


def read_sealed(path: Path) -> dict[str, Any]:
    """Raises ValueError if the file has changed."""
    content = dict(json.loads(path.read_bytes()))
    if content.pop("crc", None) != seal(content):
        raise ValueError(f"{path.name} has changed")
    return content
