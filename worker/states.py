"""Clients' state at the site. It never crosses the link: the master gets a receipt, which names the file.

The master commits and checkpoints receipts as it would the state itself. So a version counts exactly when its round
does, and the site needs to hear of no commit and no crash.

The site keeps the versions that a checkpoint can go back to, and those of the best round. That is usually at most
`checkpoint.keep` + 4 files for each client. It drops the others when the client next trains.
"""

import hashlib
import secrets
from collections.abc import Collection
from pathlib import Path

import torch
from safetensors.torch import load_file

from fedloom.config.job import Job
from fedloom.errors import InputError
from fedloom.model.tensors import Tensors, safetensors_pieces
from fedloom.system.files import sync, write_file, writing
from fedloom.system.state_files import RECEIPT, home_of, is_whole, receipt_name, site_file, versions

_MOVE_OR_RESTORE = (
    "Point cluster.site_dir (for export, --site-dir) at the site's folder, which its replicas must share, or restore "
    "that. Else go on without the site by `fedloom retire`, or start again with --overwrite."
)
_RESTORE = "Restore it from a backup. Else ask the coordinator to start again with --overwrite, or to remove this site."


def site_dir(job: Job, worker: int = 0) -> Path:
    return Path(str(job.cluster.site_dir or job.out / "site").replace("{worker}", str(worker)))


def home_of_site(folder: Path, first_client: str) -> Path:
    return folder / hashlib.sha256(first_client.encode()).hexdigest()[:16]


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
            new = [folder for folder in (home, *home.parents) if not folder.exists()]
            for folder in reversed(new):
                folder.mkdir(mode=0o700 if folder == self._own else 0o777, exist_ok=True)
                sync(folder.parent)
            # A name of its own, since a worker that is taken for lost may write beside its successor.
            draft = home / f".{round}-{number:08x}"
            crc = write_file(draft, safetensors_pieces(state))
            draft.replace(home / f"{round}-{number:08x}-{crc:08x}.safetensors")
            sync(home)
        return {RECEIPT: torch.tensor([round, number])}

    def prune(self, client: str, round: int, kept: Collection[str]) -> None:
        """Drop what is older than `round`, apart from the files that the master still has a receipt for.

        `kept` has their names, or just the round where the master cannot read its receipt.
        """
        home = home_of(self._own, client)
        with writing(home):
            for since, path in versions(home):
                if since < round and receipt_name(path) not in kept and str(since) not in kept:
                    path.unlink(missing_ok=True)
            for path in home.glob(".*"):  # drafts that a crash has left
                its_round = path.name.lstrip(".").partition("-")[0]
                if its_round.isdigit() and int(its_round) < round:
                    path.unlink(missing_ok=True)
