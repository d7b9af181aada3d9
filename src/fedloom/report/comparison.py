"""Runs side by side. Those that differ in their seed alone are one experiment."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from fedloom.config.grid import VARIANT
from fedloom.config.table import TableSettings
from fedloom.errors import InputError
from fedloom.report.charts import CurvePoint, LineChart
from fedloom.report.record import Moment, RunHistory, chart_order
from fedloom.report.run import RunReader
from fedloom.report.sweep_folder import failure_of, has_begun, sweeps_among
from fedloom.report.wording import byte_unit

#: Keys in which the runs of one experiment may differ.
_OF_ONE_RUN = ("seed", "out")


@dataclass
class Experiment:
    colour: int
    settings: dict[str, Any]
    records: list[RunHistory]

    @property
    def label(self) -> str:
        names = [record.name for record in self.records]
        if len(names) == 1:
            return names[0]
        shared = os.path.commonprefix(names)  # noqa: RUF071  (by letters, as a shell's * would match)
        return f"{shared}* ({len(names)} seeds)" if shared.strip() else f"{names[0]} and {len(names) - 1} more"

    def takes(self, record: RunHistory, settings: dict[str, Any]) -> bool:
        """Whether the run is another seed of this experiment. A second run of one seed must differ in something."""
        seeds = [other.run.settings.get("seed") for other in self.records]
        same_code = len({one.run.code for one in (record, *self.records)} - {None}) < 2
        return same_code and settings == self.settings and record.run.settings.get("seed") not in seeds


@dataclass(frozen=True)
class ComparedRun:
    """A run, or a sweep's point that has none yet."""

    folder: Path
    record: RunHistory | None
    #: What tells it from the others: a sweep's own keys, or else those in which the runs differ.
    values: dict[str, Any]
    failure: str | None = None

    @property
    def setting(self) -> dict[str, Any]:
        return {key: value for key, value in self.values.items() if key != "seed"}

    @property
    def state(self) -> str:
        if self.failure is not None:
            return "failed"
        if self.record is None:
            return "not started"
        return "finished" if self.record.run.summary else "unfinished"


def curve(records: Sequence[RunHistory], metric: str, x: Callable[[int, Moment], float]) -> list[CurvePoint]:
    """The mean and the range over seeds, at each round, of the runs that measured it."""
    by_round: dict[int, list[Moment]] = {}
    for record in records:
        for round, moment in record.moments.items():
            if metric in moment.metrics:
                by_round.setdefault(round, []).append(moment)
    points = []
    for round, moments in sorted(by_round.items()):
        values = [moment.metrics[metric] for moment in moments]
        mean = sum(value / len(values) for value in values)
        points.append(CurvePoint(fmean(x(round, moment) for moment in moments), mean, min(values), max(values)))
    return points


def setting_text(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _short_names(folders: Sequence[Path]) -> list[str]:
    """Each folder's path from the nearest folder that holds them all."""
    common = os.path.commonpath([folder.parent for folder in folders] or [Path()])
    return [str(folder.relative_to(common)) for folder in folders]


def _experiments(records: Sequence[RunHistory]) -> list[Experiment]:
    experiments: list[Experiment] = []
    for record in records:
        settings = {key: value for key, value in record.run.settings.items() if key not in _OF_ONE_RUN}
        same = next((found for found in experiments if found.takes(record, settings)), None)
        if same:
            same.records.append(record)
        else:
            experiments.append(Experiment(len(experiments), settings, [record]))
    return experiments


def _charted_metrics(records: Sequence[RunHistory]) -> list[str]:
    names: dict[str, float] = {}
    for record in records:
        for moment in record.moments.values():
            names |= moment.metrics
    return chart_order(names)


def _time_unit(longest: float) -> tuple[str, int]:
    """The unit for an axis of so many seconds, and its length in seconds."""
    if longest > 18_000:
        return "hours", 3600
    if longest > 300:
        return "minutes", 60
    return "seconds", 1


class Comparison:
    def __init__(self, folders: Sequence[Path]) -> None:
        """Each folder is a run's or a sweep's."""
        sweeps = sweeps_among(folders)
        points = {point: values for sweep in sweeps.values() for point, values in sweep.points.items()}
        runs = {point: RunReader(point) for point in points if has_begun(point)}
        runs |= {folder.resolve(): RunReader(folder) for folder in folders if folder not in sweeps}
        self.records = [
            RunHistory(run, name) for run, name in zip(runs.values(), _short_names(list(runs)), strict=True)
        ]
        self.experiments = _experiments(self.records)

        settings = [experiment.settings for experiment in self.experiments]
        keys = dict.fromkeys(key for one in settings for key in one)
        first = settings[0] if settings else {}
        #: The keys in which the experiments differ, and the settings that they all have.
        self.differing = [key for key in keys if any(one.get(key) != first.get(key) for one in settings)]
        self.shared = {key: first[key] for key in keys if key not in self.differing and first.get(key) is not None}

        self.metrics = _charted_metrics(self.records)
        self.dotted_metrics = [name.replace("/", ".", 1) for name in self.metrics]
        self.axes: tuple[str, ...] = ("round", "time", "bytes")
        if all("simulated_seconds" in record.last for record in self.records):
            self.axes += ("simulated",)

        #: What the sweep's file asks of the table.
        self.table_settings = TableSettings()
        #: The runs of each setting, which differ in their seed.
        self.groups: list[list[ComparedRun]] = []
        if len(sweeps) == 1 and runs.keys() <= points.keys():
            self.table_settings = next(iter(sweeps.values())).table
            self._group_points(points, dict(zip(runs, self.records, strict=True)))
        else:
            self._group_runs(points)
        self.entries = [entry for group in self.groups for entry in group]

    def _group_points(self, points: dict[Path, dict[str, Any]], records: dict[Path, RunHistory]) -> None:
        groups: dict[str, list[ComparedRun]] = {}
        for folder, values in points.items():
            entry = ComparedRun(folder, records.get(folder), values, failure_of(folder))
            groups.setdefault(json.dumps(entry.setting), []).append(entry)
        self.groups = list(groups.values())

    def _group_runs(self, points: dict[Path, dict[str, Any]]) -> None:
        for experiment in self.experiments:
            own = {key: experiment.settings[key] for key in self.differing if experiment.settings.get(key) is not None}
            alike = sum(other.settings == experiment.settings for other in self.experiments) > 1
            group: list[ComparedRun] = []
            self.groups.append(group)
            for record in experiment.records:
                folder = record.run.folder.resolve()
                name = points.get(folder, {}).get(VARIANT) or (experiment.label if alike else None)
                values = {VARIANT: name} if name else {}
                values |= own
                values["seed"] = record.run.settings.get("seed")
                group.append(ComparedRun(folder, record, values, failure_of(folder)))

    def axis(self, by: str) -> tuple[str, Callable[[int, Moment], float]]:
        """The label and the values of one of the `axes`."""
        if by not in self.axes:
            raise InputError("only runs with `simulate` have a simulated time, and not all of these do. Use --by time.")
        if by == "round":
            return "round", lambda round, _: round
        if by == "bytes":
            unit, scale = byte_unit(max(record.bytes for record in self.records))
            return f"{unit} up and down", lambda _, moment: moment.bytes / scale

        def seconds(moment: Moment) -> float:
            return moment.seconds if by == "time" else moment.simulated or 0.0

        longest = max((seconds(moment) for record in self.records for moment in record.moments.values()), default=0)
        unit, scale = _time_unit(longest)
        label = unit if by == "time" else f"simulated {unit}"
        return label, lambda _, moment: seconds(moment) / scale

    def charts(self, by: str) -> dict[str, LineChart]:
        label, x = self.axis(by)
        return {
            metric: LineChart({e.colour: curve(e.records, metric, x) for e in self.experiments}, label, by == "round")
            for metric in self.metrics
        }
