"""Download a data set once, however many processes ask for it."""

import shutil
import socket
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path

from filelock import FileLock

from fedloom.errors import InputError
from fedloom.system.files import cache_folder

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
