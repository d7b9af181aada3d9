"""A paper's table: a row for each method at its best setting, with the mean and the deviation over seeds."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

from fedloom.config.grid import VARIANT, value_text
from fedloom.config.jobfile import flatten
from fedloom.config.table import TableSettings, Target
from fedloom.errors import suggest
from fedloom.evaluation.direction import lower_is_better
from fedloom.evaluation.history import SECTIONS
from fedloom.privacy.totals import describe_total
from fedloom.report.comparison import ComparedRun, Comparison
from fedloom.report.record import RunHistory
from fedloom.report.sweep_folder import MANIFEST

#: Unless `tune` says otherwise, a method's settings differ in these sections, though not in their names.
_TUNED = ("algorithm.", "client.optimizer.", "server.optimizer.", "client.schedule.", "server.schedule.")
#: A setting is picked by test data only if the user asks for that.
_SELECTING = ("personal.accuracy", "personal.loss", "validation.accuracy", "validation.loss")
_SCORES = (*(f"{section}." for section in SECTIONS[1:]), "epsilon", "simulated_epsilon")
_EDITED = "The code changed between the runs of one setting, so each version has a row of its own."
TO_TARGET = {"rounds_to_target": "round", "bytes_to_target": "bytes", "simulated_seconds_to_target": "simulated"}


@dataclass(frozen=True)
class Cell:
    """One metric's values in the finished runs of one setting. A run may lack it."""

    values: list[float]
    seeds: int

    @property
    def mean(self) -> float | None:
        return float(statistics.mean(self.values)) if self.values else None

    @property
    def deviation(self) -> float | None:
        return statistics.stdev(self.values) if len(self.values) > 1 else None

    @property
    def whole(self) -> bool:
        return len(self.values) == self.seeds


@dataclass
class Row:
    """One setting of one method."""

    method: str
    setting: str
    entries: list[ComparedRun]
    picked: bool = True

    @property
    def finished(self) -> list[RunHistory]:
        return [entry.record for entry in self.entries if entry.record and entry.state == "finished"]

    def cell(self, measure: Callable[[RunHistory], float | None]) -> Cell:
        return Cell([value for value in map(measure, self.finished) if value is not None], len(self.entries))


def to_target(record: RunHistory, target: Target, cost: str) -> float | None:
    """What the run had spent when it first reached the target."""
    sign = -1 if lower_is_better(target.metric, target.mode) else 1
    reached = (round for round, value in record.series(target.metric) if sign * value >= sign * target.value)
    round = next(reached, None)
    if round is None:
        return None
    if cost == "round":
        return round
    return None if record.run.protects_clients else getattr(record.moments[round], cost)  # privacy hides the costs


def _words(values: dict[str, Any]) -> str:
    def word(key: str, value: Any) -> str:
        alone = key in (VARIANT, "algorithm", "algorithm.name")
        return value_text(value) if alone else f"{key.removesuffix('.name')}={value_text(value)}"

    return ", ".join(word(key, value) for key, value in values.items())


def _with_sweeps(entries: list[ComparedRun]) -> list[Path]:
    """Their folders, and those of their sweeps' other points, which earlier commands may have run."""
    folders = {entry.folder for entry in entries}
    for parent in {folder.parent for folder in folders}:
        if (parent / MANIFEST).is_file():
            folders |= {folder for folder in parent.iterdir() if folder.is_dir()}
    return sorted(folders)


class Table:
    def __init__(self, comparison: Comparison, settings: TableSettings) -> None:
        self.settings = settings
        self._records = comparison.records
        #: What a reader must know of the rows.
        self.notes: list[str] = []
        self.rows = [row for group in comparison.groups for row in self._rows(group)]
        self._known = sorted({name for record in self._records for name in record.last})
        scores = [name for name in comparison.dotted_metrics if name.startswith(_SCORES)]
        #: By title, the metrics of which a run gives the first that it has.
        self.columns = dict(settings.metrics) or {name: (name,) for name in scores or comparison.dotted_metrics}
        simulated = "simulated" in comparison.axes
        self.costs = [name for name, cost in TO_TARGET.items() if settings.goal and (simulated or cost != "simulated")]
        self.columns |= {name.replace("_", " "): (name,) for name in self.costs}
        #: What the user should mend.
        self.mistakes = self._unknown_names(comparison)
        methods: dict[str, list[Row]] = {}
        for row in self.rows:
            methods.setdefault(row.method, []).append(row)
        for rows in methods.values():
            if len(rows) > 1 and settings.select != "none":
                self._pick(rows)
        #: What all the runs have spent of their privacy, since a table shows them all.
        self.spent = [f"{text[0].upper()}{text[1:]}." for text in describe_total(_with_sweeps(comparison.entries))]
        self.notes += self.spent
        self.titles = list(self.columns)
        #: The row that `against` names.
        self._rival: Row | None = None
        if settings.against is not None:
            rivals = [row for row in methods.get(settings.against, []) if row.picked]
            if len(rivals) == 1:
                self._rival = rivals[0]
                self.titles += [f"{title}, less {settings.against}" for title in self.columns]
            else:
                hint = "" if rivals else suggest(settings.against, methods)[:300]
                self.mistakes.append(f"against: {len(rivals)} rows have the method '{settings.against:.80}'. {hint}")

    def _rows(self, entries: list[ComparedRun]) -> list[Row]:
        """One row for a setting, or one for each version of the user's code if that was edited between the seeds."""
        by_code: dict[int | None, list[ComparedRun]] = {}
        for entry in entries:
            by_code.setdefault(entry.record.run.code if entry.record else None, []).append(entry)
        if len(by_code.keys() - {None}) < 2:
            return [self._row(entries)]
        if _EDITED not in self.notes:
            self.notes.append(_EDITED)
        rows = []
        for code, part in by_code.items():
            row = self._row(part)
            row.method += ", code unknown" if code is None else f", code {code:08x}"
            rows.append(row)
        return rows

    def _row(self, entries: list[ComparedRun]) -> Row:
        def tuned(key: str) -> bool:
            if self.settings.tune is None:
                return key.startswith(_TUNED) and not key.endswith(".name")
            return any(f"{key}.".startswith(f"{given}.") for given in self.settings.tune)

        values = {key: value for key, value in flatten(entries[0].setting).items() if key != "seed"}
        method = _words({key: value for key, value in values.items() if not tuned(key)})
        algorithm = next((entry.record.run.settings.get("algorithm.name") for entry in entries if entry.record), "")
        setting = _words({key: value for key, value in values.items() if tuned(key)})
        if not method:
            method = "any" if tuned("algorithm.name") else str(algorithm).rpartition(":")[2]
        return Row(method, setting, entries)

    def measure(self, names: Sequence[str], record: RunHistory) -> float | None:
        """The run's value of the first of these metrics that it has."""
        goal = self.settings.goal
        for name in names:
            value = to_target(record, goal, TO_TARGET[name]) if goal and name in TO_TARGET else record.value(name)
            if value is not None:
                return value
        return None

    def cells(self, row: Row) -> list[Cell]:
        """One for each of the `titles`."""
        measures = [self.measure, self._lead] if self._rival else [self.measure]
        return [row.cell(partial(measure, names)) for measure in measures for names in self.columns.values()]

    def _lead(self, names: Sequence[str], record: RunHistory) -> float | None:
        """How far the run is above the rival's run of the same seed."""
        assert self._rival is not None
        seed = record.run.settings.get("seed")
        rival = next((other for other in self._rival.finished if other.run.settings.get("seed") == seed), None)
        ours = self.measure(names, record)
        theirs = self.measure(names, rival) if rival else None
        return None if ours is None or theirs is None else ours - theirs

    def _pick(self, rows: list[Row]) -> None:
        """Pick the best of one method's settings, by the first metric that can decide."""
        select = self.settings.select
        names = [select] if select else _SELECTING
        wanted = select or "a validation metric"
        note = f"Where no setting has {wanted} for all its seeds, none is picked and all are shown."
        for name in names:
            cells = [row.cell(partial(self.measure, [name])) for row in rows]
            # A setting that lacks a value for some seed, as after diverging, cannot be the best.
            means = {at: cell.mean or 0 for at, cell in enumerate(cells) if cell.whole}
            if means:
                lowest = name in TO_TARGET or lower_is_better(name)
                choose = min if lowest else max
                best = choose(means, key=means.__getitem__)
                for at, row in enumerate(rows):
                    row.picked = at == best
                note = f"Settings were picked by the {'lowest' if lowest else 'highest'} mean {name}."
                note += self._caveat(name, rows)
                break
        if note not in self.notes:
            self.notes.append(note)

    def _caveat(self, name: str, rows: list[Row]) -> str:
        """What to add to the note that settings were picked by this metric."""
        goal = self.settings.goal
        measured = goal.metric if goal and name in TO_TARGET else name
        if {"test", "tests", "personal_test", "holdout"}.intersection(measured.split(".")):
            return " That is measured on the test data, so the figures are too hopeful."
        algorithms = {record.run.settings.get("algorithm.name") for row in rows for record in row.finished}
        if "personal" in name.split(".") and "local" in algorithms:
            return " If the task has no validation data, local measures that on the test data."
        return ""

    def _unknown_names(self, comparison: Comparison) -> list[str]:
        """A message for each metric or key that the table's settings name, and that no run has."""
        goal = self.settings.goal
        select = self.settings.select
        wanted = list(self.settings.metrics.values())
        if select and select != "none":
            wanted.append((select,))
        mistakes = []
        for names in wanted:
            is_cost = goal and names[0] in TO_TARGET
            if not is_cost and all(self.measure(names, record) is None for record in self._records):
                mistakes.append(f"no run has the metric '{names[0]:.80}'. {suggest(names[0], self._known)[:300]}")
        if goal and not any(record.series(goal.metric) for record in self._records):
            hint = suggest(goal.metric, comparison.dotted_metrics)[:300]
            mistakes.append(f"no run has a curve of the target's metric '{goal.metric}'. {hint}")
        keys = {key for entry in comparison.entries for key in flatten(entry.values)}
        keys |= {key for record in self._records for key in record.run.settings}
        for key in self.settings.tune or ():
            if not any(f"{known}.".startswith(f"{key}.") for known in keys):
                mistakes.append(f"tune: no run has the key '{key:.80}'. {suggest(key, keys)[:300]}")
        return mistakes

    def text(self, all_rows: bool = False) -> list[list[str]]:
        """A head and rows, as people read them."""
        rows = [row for row in self.rows if all_rows or row.picked]
        digits = [1 if names[0] in TO_TARGET else self.settings.digits for names in self.columns.values()]
        lines = [["Method", "Setting", "Seeds", *self.titles]]
        for row in rows:
            done = len(row.finished)
            seeds = len(row.entries)
            cells = [_cell_text(cell, places, done) for cell, places in zip(self.cells(row), cycle(digits))]
            lines.append([row.method, row.setting, str(seeds) if done == seeds else f"{done} of {seeds}", *cells])
        if not any(row.setting for row in rows):
            for line in lines:
                del line[1]
        return lines


def _cell_text(cell: Cell, digits: int, finished: int) -> str:
    if cell.mean is None:
        return "–"
    if abs(cell.mean) >= 1e15:
        form = ".3g"
    elif abs(cell.mean) >= 1000:
        form = ",.0f"
    else:
        form = f",.{digits}f"
    text = f"{cell.mean:{form}}"
    if cell.deviation is not None:
        text += f" ± {cell.deviation:{form}}"
    if len(cell.values) < finished:
        text += f" ({len(cell.values)} of {finished})"
    return text
