"""Clients' state at the site. It never crosses the link: the master gets a receipt, which names the file.

The master commits and checkpoints receipts as it would the state itself. So a version counts exactly when its round
does, and the site needs to hear of no commit and no crash.

The site keeps the versions that a checkpoint can go back to, and those of the best round. That is usually at most
`checkpoint.keep` + 4 files for each client. It drops the others when the client next trains. Small states also
lie in a journal for a few rounds.
"""

import hashlib
import os
import secrets
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import torch
from safetensors.torch import load, load_file

from fedloom.config.job import Job
from fedloom.errors import InputError
from fedloom.model.tensors import Tensors, safetensors_pieces
from fedloom.system import state_journal
from fedloom.system.files import sync, write_file, writing
from fedloom.system.state_files import (
    RECEIPT,
    home_of,
    is_whole,
    names_in,
    read_small,
    receipt_name,
    site_file_name,
    write_small,
)
from fedloom.transport.wire import SMALL_STATE_BYTES

#: A larger state takes longer to write a second time, into a journal, than to flush.
_JOURNALED_BYTES = 64 << 10
_MOVE_OR_RESTORE = (
    "Point cluster.site_dir (for export, --site-dir) at the site's folder, which its replicas must share, or restore "
    "that. Else go on without the site by `fedloom retire`, or start again with --overwrite."
)
_RESTORE = "Restore it from a backup. Else ask the coordinator to start again with --overwrite, or to remove this site."


def site_dir(job: Job, worker: int = 0) -> Path:
    return Path(str(job.cluster.site_dir or job.out / "site").replace("{worker}", str(worker)))


def home_of_site(folder: Path, first_client: str) -> Path:
    return folder / hashlib.sha256(first_client.encode()).hexdigest()[:16]


def _round_of(name: str) -> str:
    return name.lstrip(".").partition("-")[0]


class SiteStates:
    def __init__(self, folder: Path, run: str, first_client: str = "", federated: bool = False) -> None:
        """`folder` is `cluster.site_dir`, which holds a folder for each site, and in that one for each run."""
        if not (run.isascii() and run.isalnum()):
            raise InputError(f"the master's name for its run, {run!r:.40}, makes no sense")
        self._folder = folder
        self._run = run
        self._advice = _RESTORE if federated else _MOVE_OR_RESTORE  # a federation's site cannot choose the folder
        self._own = home_of_site(folder, first_client) / run
        self._journals = state_journal.Journals(self._own)
        #: The latest round of which this worker has written a journal.
        self._journaled_round: int | None = None

    def read(self, client: str, receipt: Tensors) -> Tensors:
        if not receipt:  # the client has not counted in any round yet
            return {}
        round, number = receipt[RECEIPT].tolist()
        problem = f"missing in {self._folder}"
        for home in self._homes(client):
            if name := site_file_name(home, round, number):
                if content := read_small(home, name, SMALL_STATE_BYTES):
                    return load(content)
                if is_whole(home / name):
                    return load_file(home / name)
                problem = f"damaged in {home / name}"
            if found := state_journal.from_journal(home, round, number):
                return load(found[1])
        raise InputError(f"the state of the client {client!r} after round {round} is {problem}. {self._advice}")

    def _homes(self, client: str) -> Iterator[Path]:
        yield home_of(self._own, client)
        for folder in self._folder.glob(f"*/{self._run}"):  # the site may have had other clients then
            yield home_of(folder, client)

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
        entries = {}
        changed_folders: set[str] = set()
        with writing(self._own):
            for client, content in contents.items():
                home = home_of(self._own, client)
                number = secrets.randbits(63)
                entry = "/".join([*home.parts[-2:], f"{round}-{number:08x}-{zlib.crc32(content):08x}.safetensors"])
                changed_folders.update(map(str, self._make(home)))
                write_small(f"{self._own}/{entry}", content)
                entries[entry] = content
                receipts.append((round, number))
            state_journal.side_by_side(sync, list(changed_folders))
            if max(map(len, entries.values())) <= _JOURNALED_BYTES:
                self._journals.write(round, entries)
                self._journaled_round = round
            else:
                state_journal.flush(self._own, entries)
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
            since = _round_of(name)
            is_draft = name.startswith(".")  # a crash has left it
            is_kept = not is_draft and (since in kept or receipt_name(name) in kept)
            if since.isdigit() and int(since) < round and not is_kept:
                paths.append(f"{home}/{name}")
        return paths

    def drop(self, paths: Sequence[str]) -> None:
        flushed = []
        with writing(self._own):
            for path in paths:
                if self._is_unflushed(path):  # deleting it does not wait for the disk, so threads would only cost
                    with suppress(FileNotFoundError):
                        os.unlink(path)
                else:
                    flushed.append(path)
            state_journal.side_by_side(os.unlink, flushed)

    def _is_unflushed(self, path: str) -> bool:
        """A guess, by its round."""
        since = int(_round_of(path.rpartition("/")[2]))
        return self._journaled_round is not None and since > self._journaled_round - state_journal.ROUNDS

    def close(self) -> None:
        with suppress(OSError):  # the journals then stay, and still serve
            self._journals.close()
