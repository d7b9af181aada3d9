"""Runs side by side. Those that differ in their seed alone are one experiment."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from fedloom.report.charts import LineChart, Point
from fedloom.report.record import Moment, Record
from fedloom.report.run import Run
from fedloom.report.wording import byte_unit

#: Keys in which the runs of one experiment may differ.
_OF_ONE_RUN = ("seed", "out")
_MAX_LOGGED = 20  # charts from an algorithm's log, which may have a value for each client


@dataclass
class Experiment:
    colour: int
    settings: dict[str, Any]
    records: list[Record]

    @property
    def label(self) -> str:
        names = [record.name for record in self.records]
        if len(names) == 1:
            return names[0]
        shared = os.path.commonprefix(names)  # noqa: RUF071  (by letters, as a shell's * would match)
        return f"{shared}* ({len(names)} seeds)" if shared.strip() else f"{names[0]} and {len(names) - 1} more"

    def takes(self, record: Record, settings: dict[str, Any]) -> bool:
        """A second run of one seed differs in something unseen, such as the task's code."""
        seeds = [other.run.settings.get("seed") for other in self.records]
        return settings == self.settings and record.run.settings.get("seed") not in seeds

    def curve(self, metric: str, x: Callable[[int, Moment], float]) -> list[Point]:
        """The mean and the range over seeds, at each round, of the runs that measured it."""
        by_round: dict[int, list[Moment]] = {}
        for record in self.records:
            for round, moment in record.moments.items():
                if metric in moment.metrics:
                    by_round.setdefault(round, []).append(moment)
        points = []
        for round, moments in sorted(by_round.items()):
            values = [moment.metrics[metric] for moment in moments]
            mean = sum(value / len(values) for value in values)
            points.append(Point(fmean(x(round, moment) for moment in moments), mean, min(values), max(values)))
        return points


def setting_text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, default=str)


def _short_names(folders: Sequence[Path]) -> list[str]:
    """Each folder's path from the nearest folder that holds them all."""
    common = os.path.commonpath([folder.parent for folder in folders])
    return [str(folder.relative_to(common)) for folder in folders]


class Comparison:
    def __init__(self, folders: Sequence[Path]) -> None:
        runs = {folder.resolve(): Run(folder) for folder in folders}
        self.records = [Record(run, name) for run, name in zip(runs.values(), _short_names(list(runs)), strict=True)]
        self.experiments: list[Experiment] = []
        for record in self.records:
            settings = {key: value for key, value in record.run.settings.items() if key not in _OF_ONE_RUN}
            if same := next((found for found in self.experiments if found.takes(record, settings)), None):
                same.records.append(record)
            else:
                self.experiments.append(Experiment(len(self.experiments), settings, [record]))
        keys = {key: None for experiment in self.experiments for key in experiment.settings}
        first = self.experiments[0].settings
        self.differing = [key for key in keys if any(e.settings.get(key) != first.get(key) for e in self.experiments)]
        self.shared = {key: first[key] for key in keys if key not in self.differing and first.get(key) is not None}
        names = {name: None for record in self.records for at in record.moments.values() for name in at.metrics}
        many = [name for name in names if name.startswith("log/")][_MAX_LOGGED:]
        self.metrics = sorted(
            names.keys() - many, key=lambda name: (not name.startswith(("test/", "validation/", "personal/")), name)
        )

    def charts(self, by: str) -> dict[str, LineChart]:
        """A chart for each metric, by "round", "time" or "bytes"."""
        longest = max(record.seconds for record in self.records)
        clock, tick = ("hours", 3600) if longest > 18_000 else ("minutes", 60) if longest > 300 else ("seconds", 1)
        unit, scale = byte_unit(max(record.bytes for record in self.records))
        axes: dict[str, tuple[str, Callable[[int, Moment], float]]] = {
            "round": ("round", lambda round, _: round),
            "time": (clock, lambda _, moment: moment.seconds / tick),
            "bytes": (f"{unit} up and down", lambda _, moment: moment.bytes / scale),
        }
        label, x = axes[by]
        return {
            metric: LineChart({e.colour: e.curve(metric, x) for e in self.experiments}, label, whole=by == "round")
            for metric in self.metrics
        }
