"""Experiments on Comet."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedloom.errors import require
from fedloom.report.trackers.bookmark import Bookmark
from fedloom.tracker import Tracker

#: Comet would otherwise send code, the git patch, the host's details and the terminal's output.
_NOTHING_ELSE = {
    "log_code": False,
    "log_graph": False,
    "log_git_metadata": False,
    "log_git_patch": False,
    "log_env_details": False,
    "parse_args": False,
    "auto_log_co2": False,
    "auto_output_logging": False,
    "auto_param_logging": False,
    "auto_metric_logging": False,
    "display_summary_level": 0,
}


class Comet(Tracker):
    """The API key comes from Comet's own settings, such as COMET_API_KEY, so that no job file holds it."""

    def __init__(self, project: str | None = None, workspace: str | None = None, offline: bool = False) -> None:
        # Importing Comet would patch torch, and report Comet's own errors to its makers.
        os.environ.setdefault("COMET_DISABLE_AUTO_LOGGING", "1")
        os.environ.setdefault("COMET_ERROR_TRACKING_ENABLE", "false")
        self._library = require("comet_ml", "comet")
        self._project = project
        self._workspace = workspace
        self._offline = offline

    def start(self, folder: Path, settings: Mapping[str, Any], history: Mapping[int, Mapping[str, float]]) -> None:
        self._bookmark = Bookmark(folder / "comet" / "experiment.json", bool(history))
        # An offline archive is written on closing, so a killed master leaves none to continue.
        offline_mode = "get" if self._bookmark.sent >= 0 else "create"
        self._experiment = self._library.start(
            project=self._project,
            workspace=self._workspace,
            experiment_key=self._bookmark.key,
            online=not self._offline,
            mode=offline_mode if self._offline else "get_or_create",
            experiment_config=self._library.ExperimentConfig(
                name=folder.name, offline_directory=str(folder / "comet"), **_NOTHING_ELSE
            ),
        )
        self._experiment.log_parameters({key: value for key, value in settings.items() if value is not None})
        for round, metrics in history.items():
            self.log(round, metrics)

    def log(self, round: int, metrics: Mapping[str, float]) -> None:
        if round > self._bookmark.sent:
            self._experiment.log_metrics(dict(metrics), step=round)
            self._bookmark.sent = round

    def close(self) -> None:
        self._experiment.end()
        self._bookmark.save()
