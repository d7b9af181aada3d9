"""Checkpoints: written beside training, renamed into place whole, and verified before a resume."""

import json
import logging
import shutil
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from fedloom.config.job import CheckpointSettings
from fedloom.errors import InputError
from fedloom.master.store import migrate
from fedloom.master.store.client_states import ClientStates
from fedloom.master.store.migrate import FORMAT, FORMATS
from fedloom.master.store.progress import Progress
from fedloom.master.store.snapshot import Snapshot
from fedloom.model.tensors import Tensors
from fedloom.system.fault_points import fault_point
from fedloom.system.files import crc_of, seal, sync, write_file, write_sealed, writing

_MANIFEST = "manifest.json"
_STATE = "state.safetensors"
_DAMAGE = (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError)
#: Without `checkpoint.every`, checkpoints are spaced so that writing them takes at most this share of the time.
#: If one took 2 s, the next follows the first round that ends 50 s after it began.
_COST_SHARE = 0.04
_MIN_SECONDS = 1.0

log = logging.getLogger("fedloom")


class Checkpoints:
    def __init__(
        self, folder: Path, states: ClientStates, settings: CheckpointSettings, check: Callable[[], None] = lambda: None
    ) -> None:
        """`check` raises if the folder is no longer the run's."""
        self._folder = folder
        self._states = states
        self._settings = settings
        self._check = check
        self._writer = ThreadPoolExecutor(1, "fedloom-checkpoint")
        self._writing: Future[None] | None = None
        #: What is being written. Its `detach` must come before any change to the tensors that `save` was given.
        self.snapshot = Snapshot({})
        self._next_at = 0.0
        #: The rounds whose clients' states must stay: the latest checkpoint's, and those of the `keep` before it.
        self.rounds: list[int] = []
        #: Of the clients' states in the checkpoint that was verified last.
        self._digest = 0
        #: Whether every round is saved. Those that `checkpoint.every` does not ask for last only until the next.
        self.each_round = False

    def _path(self, round: int) -> Path:
        return self._folder / f"round-{round:06d}"

    def _kept(self, rounds: list[int]) -> list[int]:
        keep = self._settings.keep
        every = self._settings.every
        if not (self.each_round and every):
            return rounds[-keep:]
        asked_for = [round for round in rounds if round % every == 0]
        return sorted({*asked_for[-keep:], *rounds[-1:]})

    def on_disk(self) -> list[int]:
        names = (path.name.removeprefix("round-") for path in self._folder.glob("round-*"))
        return sorted(int(name) for name in names if name.isdigit())

    def find(self) -> Progress | None:
        """The newest checkpoint that is whole. Changes nothing."""
        errors = []
        for round in reversed(self.on_disk()):
            try:
                return self._verify(round)
            except InputError:
                raise
            except _DAMAGE as error:
                log.warning("the checkpoint of round %d is damaged (%s); trying the one before", round, error)
                errors.append(error)
        if errors:
            raise InputError(
                f"{errors[0]}, and every checkpoint in {self._folder} is damaged. Restore one, or start again with "
                "--overwrite."
            )
        return None

    def read(self, round: int) -> tuple[Progress, int, Tensors]:
        """One checkpoint, with the digest of its clients' states. Changes nothing."""
        try:
            return self._verify(round), self._digest, self._tensors(round)
        except InputError:
            raise
        except _DAMAGE as error:
            raise InputError(f"{self._path(round)} is damaged ({error}). Restore it, or name another round.") from None

    def _tensors(self, round: int) -> Tensors:
        return migrate.tensors(load_file(self._path(round) / _STATE))

    def _verify(self, round: int) -> Progress:
        path = self._path(round) / _MANIFEST
        state = self._path(round) / _STATE
        try:
            manifest = json.loads(path.read_bytes())
            format = manifest["format"]
            sealed = manifest.pop("crc", None)
        except (ValueError, KeyError, TypeError, RecursionError):
            raise ValueError(f"{path} cannot be read") from None
        # An unknown number means a later release, unless the checksum shows that damage has changed a known one.
        if format not in FORMATS and all(sealed != seal(manifest | {"format": known}) for known in FORMATS):
            raise InputError(f"{self._path(round)} has format {format}, and this fedloom reads {FORMAT}. Upgrade it.")
        if sealed != seal(manifest):
            raise ValueError(f"{path} has changed")
        if manifest["progress"]["round"] != round or crc_of(state) != manifest["state_crc"]:
            raise ValueError(f"{state} has changed")
        self._states.verify(round, manifest["clients_digest"], manifest["previous"])
        self._digest = manifest["clients_digest"]
        return migrate.progress(manifest["progress"])

    def roll_back(self, found: Progress) -> Tensors:
        """Drop all that is newer than what `find` gave, and read its tensors."""
        with writing(self._folder):
            unfinished = list(self._folder.glob(".round-*"))
            newer = [self._path(round) for round in self.on_disk() if round > found.round]
            for path in unfinished + newer:
                shutil.rmtree(path)
            self._states.roll_back(found.round, self._digest)
        self.rounds = self.on_disk()
        return {name: tensor.clone() for name, tensor in self._tensors(found.round).items()}

    def due(self, round: int) -> bool:
        if self._writing is not None and self._writing.done():
            self.wait()
        if self._settings.every:
            return round % self._settings.every == 0
        return self._writing is None and time.monotonic() >= self._next_at

    def save(self, progress: Progress, tensors: Tensors, also_sync: Sequence[Path], wait: bool = False) -> None:
        """With `wait`, the checkpoint is on disk on return."""
        self.wait()
        began = time.monotonic()
        unsynced = [*self._states.take_unsynced(), *also_sync]
        self.snapshot = Snapshot(tensors)
        manifest = {
            "format": FORMAT,
            "progress": json.loads(json.dumps(vars(progress))),
            "clients_digest": self._states.digest,
            "previous": max((round for round in self.rounds if round < progress.round), default=-1),
        }
        self.rounds = sorted({*self._kept(self.rounds), progress.round})
        self._writing = self._writer.submit(self._write, progress.round, manifest, self.snapshot, unsynced, began)
        if wait:
            self.wait()

    def _write(
        self, round: int, manifest: dict[str, Any], snapshot: Snapshot, unsynced: list[Path], began: float
    ) -> None:
        final = self._path(round)
        partial = final.with_name(f".{final.name}")
        with writing(final):
            try:
                for path in unsynced:
                    sync(path)
                self._check()
                # A round that was saved before its evaluation keeps its tensors, and gets a new manifest.
                again = final.exists()
                if again:
                    manifest["state_crc"] = crc_of(final / _STATE)
                else:
                    partial.mkdir()
                    fault_point("saving", path=partial / _STATE)
                    manifest["state_crc"] = write_file(partial / _STATE, snapshot.pieces(), direct=self.each_round)
                fault_point("checkpointing", round=round)
                write_sealed((final if again else partial) / _MANIFEST, manifest, indent=1)
                if not again:
                    partial.rename(final)
                sync(self._folder)
            finally:
                snapshot.close()
                shutil.rmtree(partial, ignore_errors=True)
            for old in sorted(set(self.on_disk()) - set(self._kept(self.on_disk()))):
                # It is renamed first, so that a crash in the deletion leaves nothing that looks like a checkpoint.
                shutil.rmtree(self._path(old).rename(self._folder / f".round-{old}-old"))
        self._next_at = began + max(_MIN_SECONDS, (time.monotonic() - began) / _COST_SHARE)

    def wait(self) -> None:
        """Wait for the checkpoint being written, and raise its error. After one has failed, none is attempted."""
        if self._writing is not None:
            self._writing.result()
            self._writing = None

    def close(self) -> None:
        self._writer.shutdown()
