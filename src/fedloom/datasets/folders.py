"""A data set's folder: finding its files, and downloading them once, however many processes ask."""

import shutil
import socket
from collections.abc import Callable, Sequence
from http.client import HTTPException
from pathlib import Path

from filelock import FileLock

from fedloom.errors import InputError, not_found
from fedloom.system.files import cache_folder


def visible_entries(folder: Path) -> list[Path]:
    """What the folder holds, sorted, without the files that macOS, Excel and editors leave in it."""
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "~$", "__MACOSX")))
    except FileNotFoundError:
        raise InputError(not_found(folder)) from None
    except NotADirectoryError:
        raise InputError(f"{folder} is a file, and this task needs a folder.") from None
    except OSError as error:
        raise InputError(f"{folder} cannot be read: {error.strerror}.") from None


def subfolder(folder: Path, name: str) -> Path | None:
    """The folder of that name, in any letter case."""
    return next((path for path in visible_entries(folder) if path.name.lower() == name and path.is_dir()), None)


def data_files(folder: Path, suffixes: Sequence[str]) -> list[Path]:
    """The files with one of these suffixes, plain or gzipped."""
    found: dict[str, Path] = {}
    for path in visible_entries(folder):
        name = unpacked_name(path)
        if name.lower().endswith(tuple(suffixes)) and not path.is_dir():
            if name in found:
                raise InputError(f"{found[name]} is also there as {path.name}. Remove one, or it counts twice.")
            found[name] = path
    return [found[name] for name in sorted(found)]


def unpacked_name(path: Path) -> str:
    return path.stem if path.suffix.lower() == ".gz" else path.name


#: How long a server may stay silent. torchvision sets no limit of its own.
TIMEOUT_SECONDS = 60


def download_once(name: str, fetch: Callable[[Path], object]) -> Path:
    """The folder that `fetch` has filled. It appears whole or not at all."""
    folder = cache_folder() / "downloads" / name
    if folder.is_dir():
        return folder
    partial = folder.with_suffix(".partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.is_dir():
                shutil.rmtree(partial, ignore_errors=True)
                _fetch_with_timeout(fetch, partial)
                partial.rename(folder)
    except (OSError, RuntimeError, HTTPException) as error:
        cause = " ".join(str(error).split())
        raise InputError(
            f"{name} could not be downloaded ({cause}). Set task.data to a folder that holds it."
        ) from None
    return folder


def _fetch_with_timeout(fetch: Callable[[Path], object], folder: Path) -> None:
    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(TIMEOUT_SECONDS)
    try:
        fetch(folder)
    finally:
        socket.setdefaulttimeout(before)
