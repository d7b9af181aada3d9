"""Event files for TensorBoard."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedloom.errors import require
from fedloom.evaluation.history import SECTIONS
from fedloom.tracker import Tracker


class TensorBoard(Tracker):
    """Writes to the run's folder `tensorboard`, with the round as the step."""

    def __init__(self) -> None:
        require("tensorboard", "tensorboard")
        self._library = require("torch.utils.tensorboard", "tensorboard")
        self._columns: dict[str, float] = {}
        self._described = False

    def start(self, folder: Path, settings: Mapping[str, Any], history: Mapping[int, Mapping[str, float]]) -> None:
        folder = folder / "tensorboard"
        earlier = list(folder.glob("events.out.tfevents.*"))
        if not history:  # they are of a run that this one replaces
            for file in earlier:
                file.unlink()
        self._settings = {
            key: value if isinstance(value, str | int | float) else json.dumps(value)
            for key, value in settings.items()
            if value is not None
        }
        # Rounds after the checkpoint are done again, and the purge hides their first results.
        self._writer = self._library.SummaryWriter(str(folder), purge_step=max(history, default=-1) + 1)
        for round, metrics in history.items():
            self._note(metrics)
            if not earlier:
                self.log(round, metrics)

    def log(self, round: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, round)
        self._note(metrics)
        if round and not self._described:  # rounds 0 and 1 between them have every metric
            self._describe()
        self._writer.flush()  # so that a killed master loses nothing

    def _note(self, metrics: Mapping[str, float]) -> None:
        self._columns |= {name: value for name, value in metrics.items() if name.partition("/")[0] in SECTIONS}

    def _describe(self) -> None:
        """`add_hparams` would start a second run, whose curves have one point."""
        experiment, session, _ = self._library.summary.hparams(self._settings, self._columns)
        for summary in (experiment, session):
            self._writer.file_writer.add_summary(summary)
        self._described = True

    def close(self) -> None:
        self._writer.close()
