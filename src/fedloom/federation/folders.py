"""What the coordinator's folder and a site's have in common."""

import fcntl
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from fedloom.config import yamlfile
from fedloom.config.section import input_error
from fedloom.errors import InputError
from fedloom.system.files import read_start, write_file

Settings = TypeVar("Settings", bound=BaseModel)
_MAX_BYTES = 64 << 10


def create(folder: Path, files: Mapping[str, bytes]) -> None:
    """Only its owner can enter a new folder, or read a key."""
    if taken := [name for name in files if os.path.lexists(folder / name)]:
        raise InputError(f"{folder / taken[0]} exists, and may be in use. Choose another folder.")
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make {folder}: {error.strerror}. Choose another folder.") from None
    for name, content in files.items():
        write_file(folder / name, [content], 0o600 if name.endswith(".key") else 0o666)


def read_small(path: Path) -> bytes:
    """A key, a certificate, a request or an invitation."""
    content = read_start(path, _MAX_BYTES + 1, str(path))
    if len(content) > _MAX_BYTES:
        raise InputError(f"{path} has over {_MAX_BYTES >> 10} KiB, so it is not the file that is wanted here")
    return content


@contextmanager
def intact(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (ValueError, TypeError, KeyError):
        raise InputError(f"{path} is damaged. Restore it from a backup.") from None


def read_settings(path: Path, kind: type[Settings]) -> Settings:
    try:
        return kind.model_validate(yamlfile.read(path))
    except ValidationError as error:
        raise InputError(f"{path}: {input_error(error, kind)}") from None


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[None]:
    """Without `wait`, raises BlockingIOError if another process holds the lock."""
    try:
        file = path.open("a")
    except OSError as error:
        raise InputError(f"cannot write to {path.parent}: {error.strerror}. Run this as the folder's owner.") from None
    with file:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
