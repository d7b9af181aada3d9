"""`best.safetensors`, and the earlier best models that a checkpoint can go back to."""

import logging
import os
import shutil
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path

from fedloom.system.files import crc_of, sync, writing
from fedloom.system.state_files import file_name, is_whole, versions

log = logging.getLogger("fedloom")


class BestModel:
    """Each is a file named ROUND-CRC.safetensors. The run's own `best.safetensors` is a link to one."""

    def __init__(self, shown: Path, folder: Path) -> None:
        self._shown, self._folder = shown, folder

    def needed(self, checkpoints: Sequence[int]) -> list[int]:
        """The rounds of the newest best model, and of those that one of the `checkpoints` can go back to."""
        rounds = [round for round, _ in versions(self._folder)]
        # A checkpoint may have come before its own round's evaluation.
        older = [since for since, until in pairwise(rounds) if any(since <= at <= until for at in checkpoints)]
        return older + rounds[-1:]

    def save(self, round: int, write: Callable[[Path], object], checkpoints: Sequence[int]) -> str:
        """Gives the file's name, and drops the versions that none of the `checkpoints` needs."""
        with writing(self._folder):
            self._folder.mkdir(exist_ok=True)
            write(draft := self._folder / "draft")
            path = draft.rename(self._folder / file_name(round, crc_of(draft)))
            sync(self._folder)
            self._show(path)
            needed = self.needed(checkpoints)
            for since, old in versions(self._folder):
                if old != path and (since == round or since not in needed):
                    old.unlink()
        return path.name

    def adopt(self, round: int) -> str | None:
        """Take in the one file that a run of format 1 has."""
        return (
            self.save(round, lambda path: shutil.copyfile(self._shown, path), [round]) if self._shown.exists() else None
        )

    def roll_back(self, name: str | None) -> None:
        """Make this the best model again."""
        since = int(name.partition("-")[0]) if name else -1
        with writing(self._folder):
            for round, path in versions(self._folder):
                if round > since:
                    path.unlink()
            if name and is_whole(self._folder / name):
                self._show(self._folder / name)
                return
            self._shown.unlink(missing_ok=True)
        if name:
            message = "the best model, of round %d, is missing or damaged (%s). It stays so until a round is better"
            log.warning(message, since, self._folder / name)

    def _show(self, path: Path) -> None:
        draft = self._shown.with_name(f".{self._shown.name}.partial")
        draft.unlink(missing_ok=True)
        try:
            os.link(path, draft)
        except OSError:  # some file systems have no links
            shutil.copyfile(path, draft)
        draft.replace(self._shown)
        draft.unlink(missing_ok=True)  # it stays if both names were one file already
