"""Clients' state at the site. It never crosses the link: the master gets a receipt, which names the file.

The master commits and checkpoints receipts as it would the state itself. So a version counts exactly when its round
does, and the site needs to hear of no commit and no crash.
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
from fedloom.system.state_files import RECEIPT, file_name, home_of, is_whole, versions


def site_dir(job: Job, worker: int = 0) -> Path:
    return Path(str(job.cluster.site_dir or job.out / "site").replace("{worker}", str(worker)))


def home_of_site(folder: Path, first_client: str) -> Path:
    return folder / hashlib.sha256(first_client.encode()).hexdigest()[:16]


class SiteStates:
    def __init__(self, folder: Path, run: str, first_client: str = "") -> None:
        """`folder` is `cluster.site_dir`, which holds a folder for each site, and in that one for each run."""
        if not (run.isascii() and run.isalnum()):
            raise InputError(f"the master's name for its run, {run!r:.40}, makes no sense")
        self._folder, self._run = folder, run
        self._own = home_of_site(folder, first_client) / run

    def read(self, client: str, receipt: Tensors) -> Tensors:
        if not receipt:  # it has not counted yet
            return {}
        round, crc = receipt[RECEIPT].tolist()
        path = home_of(self._own, client) / file_name(round, crc)
        if not path.exists():  # the site may have had other clients then
            path = next(self._folder.glob(str("*" / path.relative_to(self._own.parent))), path)
        if not is_whole(path):
            raise InputError(
                f"the state of the client {client!r} after round {round} is {'damaged' if path.exists() else 'missing'}"
                f" in {self._folder}. Point cluster.site_dir (for export, --site-dir) at the site's folder, which its "
                "replicas must share, or restore that. "
                "Else go on without the site by `fedloom retire`, or start again with --overwrite."
            )
        return load_file(path)

    def write(self, client: str, round: int, state: Tensors) -> Tensors:
        """Gives the receipt, once the file is safe on disk."""
        home = home_of(self._own, client)
        with writing(home):
            new = [folder for folder in (home, *home.parents) if not folder.exists()]
            for folder in reversed(new):
                folder.mkdir(mode=0o700 if folder == self._own else 0o777, exist_ok=True)
                sync(folder.parent)
            # A name of its own, since a worker that is taken for lost may write beside its successor.
            draft = home / f".{round}-{secrets.token_hex(4)}"
            crc = write_file(draft, safetensors_pieces(state))
            draft.replace(home / file_name(round, crc))
            sync(home)
        return {RECEIPT: torch.tensor([round, crc])}

    def prune(self, client: str, round: int, kept: Collection[str]) -> None:
        """Drop what is older than `round`, apart from the files that the master still has a receipt for."""
        home = home_of(self._own, client)
        with writing(home):
            for since, path in versions(home):
                if since < round and path.name not in kept:
                    path.unlink(missing_ok=True)
            for path in home.glob(".*"):  # left by a crash
                if (since_text := path.name.lstrip(".").partition("-")[0]).isdigit() and int(since_text) < round:
                    path.unlink(missing_ok=True)
