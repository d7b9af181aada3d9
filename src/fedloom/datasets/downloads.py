"""Downloading a data set once, however many processes ask."""

import logging
import shutil
import socket
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path

from fedloom.datasets.checksums import CHECKSUMS, first_damaged, write_checksums
from fedloom.errors import InputError
from fedloom.system.files import cache_folder
from fedloom.system.locks import exclusive_lock

#: How long a server may stay silent. torchvision sets no limit of its own.
TIMEOUT_SECONDS = 60

log = logging.getLogger(__name__)
#: The folders that this process has found whole.
_checked: set[Path] = set()


def download_once(name: str, fetch: Callable[[Path], object]) -> Path:
    """The folder that `fetch` has filled. It appears whole or not at all."""
    try:
        folder = cache_folder() / "downloads" / name
        if _is_whole(folder):
            return folder
        partial = folder.with_suffix(".partial")
        folder.parent.mkdir(parents=True, exist_ok=True)
        with exclusive_lock(folder.with_suffix(".lock")):
            if not _is_whole(folder):
                shutil.rmtree(partial, ignore_errors=True)
                _fetch_with_timeout(fetch, partial)
                write_checksums(partial)
                shutil.rmtree(folder, ignore_errors=True)
                partial.rename(folder)
    except (OSError, RuntimeError, HTTPException) as error:
        cause = " ".join(str(error).split())
        raise InputError(
            f"{name} could not be downloaded ({cause}). Set task.data to a folder that holds it."
        ) from None
    return folder


def _is_whole(folder: Path) -> bool:
    """A folder with no checksums, such as one that was filled by hand, is taken as it is."""
    if folder in _checked or not (folder / CHECKSUMS).exists():
        return folder.is_dir()
    if damaged := first_damaged(folder):
        log.warning("%s in the cache is damaged, so the data is downloaded again.", damaged)
        return False
    _checked.add(folder)
    return True


def _fetch_with_timeout(fetch: Callable[[Path], object], folder: Path) -> None:
    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(TIMEOUT_SECONDS)
    try:
        fetch(folder)
    finally:
        socket.setdefaulttimeout(before)
