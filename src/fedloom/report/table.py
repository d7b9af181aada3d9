"""A paper's table: a row for each method at its best setting, with the mean and the deviation over seeds."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from fedloom.config.code import IN_MEMORY
from fedloom.config.grid import VARIANT, value_text
from fedloom.config.jobfile import flatten
from fedloom.config.table import TableSettings, Target
from fedloom.errors import suggest
from fedloom.evaluation.direction import is_clear, lower_is_better
from fedloom.evaluation.history import EPSILONS, SECTIONS
from fedloom.privacy.totals import describe_total
from fedloom.report.comparison import ComparedRun, Comparison
from fedloom.report.record import RunHistory
from fedloom.report.sweep_folder import MANIFEST
from fedloom.system.text import is_under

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


class Label(NamedTuple):
    #: In the job's own keys and values.
    plain: str
    #: With the table's `names` in their place.
    named: str


@dataclass
class Row:
    """One setting of one method, at one value of the pivot."""

    method: Label
    setting: Label
    pivot: Label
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


def is_in_bytes(name: str) -> bool:
    return "bytes" in name.split("_")


def _is_cost(name: str) -> bool:
    return name in TO_TARGET or name in EPSILONS or is_in_bytes(name)


def best_of(name: str) -> Callable[..., Any] | None:
    """`min` or `max`, or None if the metric's name does not tell which is better."""
    if _is_cost(name):
        return min
    if not is_clear(name) or "backdoor" in name.split("."):  # an attack wants what a defence does not
        return None
    return min if lower_is_better(name) else max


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
        #: All that `names` could give another name.
        self._nameable: set[str] = set()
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
        #: What has no effect, perhaps because only a part of a sweep has run.
        self.unused = self._unused_names()
        methods: dict[tuple[Label, Label], list[Row]] = {}
        for row in self.rows:
            methods.setdefault((row.method, row.pivot), []).append(row)
        for rows in methods.values():
            if len(rows) > 1 and settings.select != "none":
                self._pick(rows)
        #: What all the runs have spent of their privacy, since a table shows them all.
        self.spent = [f"{text[0].upper()}{text[1:]}." for text in describe_total(_with_sweeps(comparison.entries))]
        self.notes += self.spent
        self.titles = list(self.columns)
        #: By the pivot's value, the row that `against` names.
        self._rivals: dict[Label, Row] = {}
        if settings.against is not None:
            self._find_rivals(settings.against)

    def _find_rivals(self, method: str) -> None:
        rivals = [row for row in self.rows if row.picked and method in row.method]
        by_pivot = {row.pivot: row for row in rivals}
        if rivals and len(by_pivot) == len(rivals):
            self._rivals = by_pivot
            self.titles += [f"{title}, less {method}" for title in self.columns]
        else:
            hint = "" if rivals else suggest(method, {row.method.plain for row in self.rows})[:300]
            self.mistakes.append(f"against: {len(rivals)} rows have the method '{method:.80}'. {hint}")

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
            version = ", code unknown" if code is None else f", code {code:08x}"
            row.method = Label(row.method.plain + version, row.method.named + version)
            rows.append(row)
        return rows

    def _row(self, entries: list[ComparedRun]) -> Row:
        def tuned(key: str) -> bool:
            if self.settings.tune is None:
                return key.startswith(_TUNED) and not key.endswith(".name")
            return is_under(key, self.settings.tune)

        def pivoted(key: str) -> bool:
            return is_under(key, self.settings.pivot)

        job = next((entry.record.run.settings for entry in entries if entry.record), {})
        values = {key: value for key, value in flatten(entries[0].setting).items() if key != "seed"}
        pivot = {key: values.pop(key) for key in list(values) if pivoted(key)}
        # A variant may fix a key that the others sweep.
        pivot = pivot or {key: value for key, value in job.items() if pivoted(key) and value is not None}
        method = {key: value for key, value in values.items() if not tuned(key)}
        setting = {key: value for key, value in values.items() if tuned(key)}
        if not method:
            is_any = tuned("algorithm.name") or pivoted("algorithm.name") or pivoted(VARIANT)
            method = {"algorithm": "any" if is_any else str(job.get("algorithm.name", "")).rpartition(":")[2]}
        return Row(self._label(method), self._label(setting), self._label(pivot), entries)

    def _label(self, values: dict[str, Any]) -> Label:
        words = [self._word(key.removesuffix(".name"), value_text(value)) for key, value in values.items()]
        return Label(", ".join(word.plain for word in words), ", ".join(word.named for word in words))

    def _word(self, key: str, value: str) -> Label:
        value = value.removeprefix(IN_MEMORY)
        if key in (VARIANT, "algorithm"):
            return Label(value, self.name_of(value))
        plain = f"{key}={value}"
        self._nameable.add(plain)
        return Label(plain, self.settings.names.get(plain, f"{self.name_of(key)}={self.name_of(value)}"))

    def name_of(self, text: str) -> str:
        self._nameable.add(text)
        return self.settings.names.get(text, text)

    def measure(self, names: Sequence[str], record: RunHistory) -> float | None:
        """The run's value of the first of these metrics that it has."""
        goal = self.settings.goal
        for name in names:
            if goal and name in TO_TARGET:
                value = to_target(record, goal, TO_TARGET[name])
            elif name == "bytes":
                value = None if record.run.protects_clients else record.bytes
            else:
                value = record.value(name)
            if value is not None:
                return value
        return None

    def cells(self, row: Row) -> list[Cell]:
        """One for each of the `titles`."""
        measures: list[Callable[..., float | None]]
        measures = [self.measure, partial(self._lead, row.pivot)] if self._rivals else [self.measure]
        return [row.cell(partial(measure, names)) for measure in measures for names in self.columns.values()]

    def _lead(self, pivot: Label, names: Sequence[str], record: RunHistory) -> float | None:
        """How far the run is above the rival's run of the same seed."""
        others = self._rivals[pivot].finished if pivot in self._rivals else []
        seed = record.run.settings.get("seed")
        rival = next((other for other in others if other.run.settings.get("seed") == seed), None)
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
                lowest = _is_cost(name) or lower_is_better(name)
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
            is_to_target = goal and names[0] in TO_TARGET
            if not is_to_target and all(self.measure(names, record) is None for record in self._records):
                mistakes.append(f"no run has the metric '{names[0]:.80}'. {suggest(names[0], self._known)[:300]}")
        if goal and not any(record.series(goal.metric) for record in self._records):
            hint = suggest(goal.metric, comparison.dotted_metrics)[:300]
            mistakes.append(f"no run has a curve of the target's metric '{goal.metric}'. {hint}")
        keys = {key for entry in comparison.entries for key in flatten(entry.values)}
        keys |= {key for record in self._records for key in record.run.settings}
        for key in self.settings.tune or ():
            if not any(is_under(known, [key]) for known in keys):
                mistakes.append(f"tune: no run has the key '{key:.80}'. {suggest(key, keys)[:300]}")
        varied = {key for entry in comparison.entries for key in flatten(entry.setting)}
        for key in self.settings.pivot:
            if not any(is_under(known, [key]) for known in varied):
                hint = suggest(key, varied)[:300] if varied else ""
                mistakes.append(f"pivot: the rows do not differ in the key '{key:.80}'. {hint}")
        return mistakes

    def _unused_names(self) -> list[str]:
        columns = {*self.columns, *(name for names in self.columns.values() for name in names)}
        return [
            f"{option}: the table has no '{key:.80}'. {suggest(key, known)[:300]}"
            for option, known in (("names", self._nameable | columns), ("units", columns))
            for key in getattr(self.settings, option)
            if key not in known
        ]
