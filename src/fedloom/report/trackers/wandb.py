"""Runs on Weights & Biases."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedloom.errors import require
from fedloom.report.trackers.bookmark import Bookmark
from fedloom.tracker import Tracker

#: W&B would otherwise send code, git's state, the host's details, the installed packages and the terminal's output.
_NOTHING_ELSE = {
    "console": "off",
    "disable_code": True,
    "disable_git": True,
    "disable_job_creation": True,
    "host": "",
    "save_code": False,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
    "quiet": True,
}


class WandB(Tracker):
    """The API key comes from W&B's own settings, such as WANDB_API_KEY, so that no job file holds it."""

    def __init__(
        self, project: str | None = None, entity: str | None = None, group: str | None = None, offline: bool = False
    ) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        self._library = require("wandb", "wandb")
        self._place = {"project": project, "entity": entity, "group": group, "mode": "offline" if offline else None}

    def start(self, folder: Path, settings: Mapping[str, Any], history: Mapping[int, Mapping[str, float]]) -> None:
        self._bookmark = Bookmark(folder / "wandb" / "run.json", bool(history))
        self._run = self._library.init(
            **self._place,
            id=self._bookmark.key,
            name=folder.name,
            dir=str(folder),
            resume=None if self._place["mode"] else "allow",
            reinit="create_new",  # which leaves alone a run that the user's program has open
            settings=self._library.Settings(**_NOTHING_ELSE),
        )
        self._run.config.update({key: value for key, value in settings.items() if value is not None}, True)
        if not self._run.offline:  # the server knows what it has, even of a master that was killed
            self._bookmark.sent = self._run.step - 1
        for round, metrics in history.items():
            self.log(round, metrics)

    def log(self, round: int, metrics: Mapping[str, float]) -> None:
        if round > self._bookmark.sent:
            self._run.log(dict(metrics), step=round, commit=True)
            self._bookmark.sent = round

    def close(self) -> None:
        self._run.finish()
        self._bookmark.save()
