"""The run folder: its files, and the lock that keeps a second master out."""

import contextlib
import logging
import os
import secrets
import shutil
from pathlib import Path

from fedloom.errors import FedloomError, InputError
from fedloom.master.store.arrivals import ARRIVALS
from fedloom.master.store.sites import RETIRED
from fedloom.model.build import MODEL_FILE
from fedloom.privacy.totals import SPENT, Accounts
from fedloom.system.files import write_file, writing
from fedloom.system.locks import lock_if_possible
from fedloom.system.results import ANALYSIS_FILE, CHECKSUMS
from fedloom.system.state_folder import move_out

#: What a run keeps in checkpoints/. Rounds come first, so that a crash in `clear` leaves none without its roster.
_STORED = (
    "round-[0-9]*[0-9]",
    ".round-*",
    "clients",
    "best",
    "sites",
    "sums",
    "versions",
    "broadcasts",
    "roster.json",
    "model.json",
    "start.safetensors",
)
_OF_TRACKERS = ("tensorboard", "comet/experiment.json", "mlflow/run.json", "wandb/run.json")

log = logging.getLogger("fedloom")


class RunFolder:
    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path = path
        self.job = path / "job.yaml"
        self.model = path / MODEL_FILE
        self.best = path / "best.safetensors"
        self.analysis = path / ANALYSIS_FILE
        self.metrics = path / "metrics.jsonl"
        self.summary = path / "summary.json"
        self.clients = path / "clients.json"
        self.checkpoints = path / "checkpoints"
        self.checksums = path / CHECKSUMS
        self.privacy = path / "privacy"
        self.site_privacy = path / "site" / "privacy"
        self.scratch = path / ".scratch"
        others = (path / name for name in (RETIRED, ARRIVALS, *_OF_TRACKERS))
        self._results = (self.metrics, self.model, self.best, self.summary, self.clients, self.analysis, *others)

        in_the_way = [found for found in (self.job, *self._results, self.privacy) if os.path.exists(found)]
        signs_of_a_run = (path / ".lock", self.checkpoints / "model.json")
        holds_run = os.path.isdir(self.checkpoints) and any(map(os.path.exists, signs_of_a_run))
        if in_the_way and not holds_run and not overwrite:
            raise InputError(
                f"{path} holds {in_the_way[0].name} but no run to resume. Choose another 'out', or pass --overwrite."
            )
        try:
            self.checkpoints.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(path / ".lock", os.O_CREAT | os.O_RDWR, 0o666)
        except OSError as error:
            raise InputError(f"out: cannot use {path} as a run folder: {error.strerror}") from None
        try:
            lock_if_possible(self._lock, wait=False)
        except BlockingIOError:
            os.close(self._lock)
            raise InputError(f"another master is running in {path}. Stop it, or choose another 'out'.") from None
        self._token = secrets.token_hex(16).encode()
        with writing(path):
            os.pwrite(self._lock, self._token, 0)
            os.fsync(self._lock)
            shutil.rmtree(self.scratch, ignore_errors=True)
            self.scratch.mkdir()

    def is_ours(self) -> bool:
        """False once the folder has been deleted or moved, or a later master has taken it where there are no locks."""
        try:
            descriptor = os.open(f"{self.path}/.lock", os.O_RDONLY)
            try:
                return os.read(descriptor, len(self._token) + 1) == self._token
            finally:
                os.close(descriptor)
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError:  # a failing disk is reported by whoever writes next
            return True

    def check(self) -> None:
        """Call before each write that could spoil another run."""
        if not self.is_ours():
            raise FedloomError(
                f"{self.path} was deleted, moved or taken by another master while this run used it, so the run ends "
                "here and writes nothing more. If it was moved, run the job again with 'out' naming the new place."
            )

    def run_name(self) -> str:
        """The name for a new run. It takes that of a run that it replaces, so that the sites drop that run's state."""
        path = self.checkpoints / "name"
        with contextlib.suppress(OSError, ValueError):
            return bytes.fromhex(path.read_text()).hex()[:16] or "run"
        return self.new_name()

    def new_name(self) -> str:
        name = secrets.token_hex(8)
        write_file(self.checkpoints / "name", [name.encode()])
        return name

    def clear(self, keep_privacy: bool, name: str) -> None:
        """Remove an earlier run's files, and nothing else."""
        with writing(self.path):
            privacy = [] if keep_privacy else self._close_accounts()
            stored = [path for pattern in _STORED for path in sorted(self.checkpoints.glob(pattern))]
            for path in [*stored, *self._results, self.checksums, *privacy, *self.path.glob(f"site/*/{name}")]:
                if path.is_dir():
                    shutil.rmtree(path)
                elif path.is_file():
                    path.unlink()

    def _close_accounts(self) -> list[Path]:
        """Keep the earlier run's ledgers and the record of the privacy that it has spent. Gives what may be deleted."""
        move_out(self.privacy)
        move_out(self.site_privacy)
        try:
            runs = Accounts.read(self.path).runs
        except InputError as error:
            log.warning("no total will count the run that is replaced: %s", error)
            runs = {}
        if not runs:
            return [self.privacy, self.site_privacy]
        Accounts(runs=runs).write(self.path)
        return [*(path for path in self.privacy.iterdir() if path != self.path / SPENT), self.site_privacy]

    def close(self) -> None:
        if self.is_ours():
            shutil.rmtree(self.scratch, ignore_errors=True)
        os.close(self._lock)
