"""Clients' state at the site. It never crosses the link: the master gets a receipt, which names the file.

The master commits and checkpoints receipts as it would the state itself. So a version counts exactly when its round
does, and the site needs to hear of no commit and no crash.

The site keeps the versions that a checkpoint can go back to, and those of the best round. That is usually at most
`checkpoint.keep` + 4 files for each client. It drops the others when the client next trains.
"""

import hashlib
import os
import secrets
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, load_file

from fedloom.config.job import Job
from fedloom.errors import InputError
from fedloom.model.tensors import Tensors, safetensors_pieces
from fedloom.system.files import sync, write_file, writing
from fedloom.system.state_files import (
    RECEIPT,
    home_of,
    is_whole,
    names_in,
    read_small,
    receipt_name,
    site_file,
    write_small,
)
from fedloom.transport.wire import SMALL_STATE_BYTES

#: So many files are flushed or deleted at once, since each waits for the disk.
_DISK_THREADS = 8
_MOVE_OR_RESTORE = (
    "Point cluster.site_dir (for export, --site-dir) at the site's folder, which its replicas must share, or restore "
    "that. Else go on without the site by `fedloom retire`, or start again with --overwrite."
)
_RESTORE = "Restore it from a backup. Else ask the coordinator to start again with --overwrite, or to remove this site."


def site_dir(job: Job, worker: int = 0) -> Path:
    return Path(str(job.cluster.site_dir or job.out / "site").replace("{worker}", str(worker)))


def home_of_site(folder: Path, first_client: str) -> Path:
    return folder / hashlib.sha256(first_client.encode()).hexdigest()[:16]


def _side_by_side(action: Callable[[Any], None], paths: Sequence[Path | str]) -> None:
    def each(share: Sequence[Path | str]) -> None:
        for path in share:
            action(path)

    with ThreadPoolExecutor(_DISK_THREADS) as threads:
        list(threads.map(each, [paths[at::_DISK_THREADS] for at in range(min(_DISK_THREADS, len(paths)))]))


def _unlink(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


class SiteStates:
    def __init__(self, folder: Path, run: str, first_client: str = "", federated: bool = False) -> None:
        """`folder` is `cluster.site_dir`, which holds a folder for each site, and in that one for each run."""
        if not (run.isascii() and run.isalnum()):
            raise InputError(f"the master's name for its run, {run!r:.40}, makes no sense")
        self._folder = folder
        self._run = run
        self._advice = _RESTORE if federated else _MOVE_OR_RESTORE  # a federation's site cannot choose the folder
        self._own = home_of_site(folder, first_client) / run

    def read(self, client: str, receipt: Tensors) -> Tensors:
        if not receipt:  # the client has not counted in any round yet
            return {}
        round, number = receipt[RECEIPT].tolist()
        path = self._find(client, round, number)
        state = f"the state of the client {client!r} after round {round}"
        if path is None:
            raise InputError(f"{state} is missing in {self._folder}. {self._advice}")
        if content := read_small(path.parent, path.name, SMALL_STATE_BYTES):
            return load(content)
        if not is_whole(path):
            raise InputError(f"{state} is damaged in {path}. {self._advice}")
        return load_file(path)

    def _find(self, client: str, round: int, number: int) -> Path | None:
        if path := site_file(home_of(self._own, client), round, number):
            return path
        for folder in self._folder.glob(f"*/{self._run}"):  # the site may have had other clients then
            if path := site_file(home_of(folder, client), round, number):
                return path
        return None

    def write(self, client: str, round: int, state: Tensors) -> Tensors:
        """Gives the receipt, once the file is safe on disk."""
        home = home_of(self._own, client)
        # The number is random. A checksum would tell the master at least whether two states are equal.
        number = secrets.randbits(63)
        with writing(home):
            for parent in self._make(home):
                sync(parent)
            # A name of its own, since a worker that is taken for lost may write beside its successor.
            draft = home / f".{round}-{number:08x}"
            crc = write_file(draft, safetensors_pieces(state))
            draft.replace(home / f"{round}-{number:08x}-{crc:08x}.safetensors")
            sync(home)
        return {RECEIPT: torch.tensor([round, number])}

    def write_several(self, round: int, contents: Mapping[str, bytes]) -> list[tuple[int, int]]:
        """As `write`, for small files' contents by client. Gives each receipt's values.

        They need no drafts: no receipt names a file before all are safe, and what none names is `outdated` later.
        """
        receipts = []
        unsynced: dict[Path | str, None] = {}
        with writing(self._own):
            for client, content in contents.items():
                home = home_of(self._own, client)
                number = secrets.randbits(63)
                path = f"{home}/{round}-{number:08x}-{zlib.crc32(content):08x}.safetensors"
                changed_folders = [*self._make(home), home]
                write_small(path, content)
                unsynced |= dict.fromkeys([path, *changed_folders])
                receipts.append((round, number))
            _side_by_side(sync, list(unsynced))
        return receipts

    def _make(self, folder: Path) -> list[Path]:
        """Make the folder and those above it. Gives the folders that have gained an entry."""
        if os.path.exists(folder):
            return []
        changed = self._make(folder.parent)
        folder.mkdir(mode=0o700 if folder == self._own else 0o777, exist_ok=True)
        return [*changed, folder.parent]

    def outdated(self, client: str, round: int, kept: Collection[str]) -> list[str]:
        """The paths of what is older than `round`, apart from the files that the master still has a receipt for.

        `kept` has their names, or just the round where the master cannot read its receipt.
        """
        home = home_of(self._own, client)
        with writing(home):
            names = names_in(home)
        paths = []
        for name in names:
            since = name.lstrip(".").partition("-")[0]
            is_draft = name.startswith(".")  # a crash has left it
            is_kept = not is_draft and (since in kept or receipt_name(name) in kept)
            if since.isdigit() and int(since) < round and not is_kept:
                paths.append(f"{home}/{name}")
        return paths

    def drop(self, paths: Sequence[str]) -> None:
        with writing(self._own):
            if len(paths) > _DISK_THREADS:
                _side_by_side(_unlink, paths)
            else:
                for path in paths:
                    _unlink(path)
