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
    """Each best model is a file ROUND-CRC.safetensors in `folder`. `shown`, the user's file, is a link to one."""

    def __init__(self, shown: Path, folder: Path) -> None:
        self.shown = shown
        self.folder = folder

    def needed(self, checkpoints: Sequence[int]) -> list[int]:
        """The rounds of the newest best model, and of those that one of the `checkpoints` can go back to."""
        rounds = [round for round, _ in versions(self.folder)]
        # A checkpoint may have come before its own round's evaluation.
        older = [since for since, until in pairwise(rounds) if any(since <= at <= until for at in checkpoints)]
        return older + rounds[-1:]

    def save(self, round: int, write: Callable[[Path], object], checkpoints: Sequence[int]) -> str:
        """Gives the file's name, and drops the versions that none of the `checkpoints` needs."""
        with writing(self.folder):
            self.folder.mkdir(exist_ok=True)
            draft = self.folder / "draft"
            write(draft)
            path = draft.rename(self.folder / file_name(round, crc_of(draft)))
            sync(self.folder)
            self._show(path)
            needed = self.needed(checkpoints)
            for since, old in versions(self.folder):
                if old != path and (since == round or since not in needed):
                    old.unlink()
        return path.name

    def roll_back(self, name: str | None) -> None:
        """Make the file of this name the best model again, and drop the later ones. None leaves no best model."""
        since = int(name.partition("-")[0]) if name else -1
        with writing(self.folder):
            for round, path in versions(self.folder):
                if round > since:
                    path.unlink()
            if name and is_whole(self.folder / name):
                self._show(self.folder / name)
                return
            self.shown.unlink(missing_ok=True)
        if name:
            message = "the best model, of round %d, is missing or damaged (%s). It stays so until a round is better"
            log.warning(message, since, self.folder / name)

    def _show(self, path: Path) -> None:
        draft = self.shown.with_name(f".{self.shown.name}.partial")
        draft.unlink(missing_ok=True)
        try:
            os.link(path, draft)
        except OSError:  # some file systems have no links
            shutil.copyfile(path, draft)
        draft.replace(self.shown)
        draft.unlink(missing_ok=True)  # a rename does nothing if both names are one file already
