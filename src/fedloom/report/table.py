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
from fedloom.privacy.totals import describe_total
from fedloom.report.comparison import Comparison, Entry
from fedloom.report.record import Record
from fedloom.report.sweep_folder import MANIFEST

#: Unless `tune` says otherwise, a method's settings differ in these sections, though not in their names.
_TUNED = ("algorithm.", "client.optimizer.", "server.optimizer.", "client.schedule.", "server.schedule.")
#: A setting is picked by test data only if the user asks for that.
_SELECTING = ("validation.accuracy", "validation.loss", "personal.accuracy", "personal.loss")
_SCORES = ("test.", "validation.", "personal.", "epsilon")
_EDITED = "The code changed between the runs of one setting, so each version has a row of its own."
TO_TARGET = {"rounds_to_target": "round", "bytes_to_target": "bytes", "simulated_seconds_to_target": "simulated"}


@dataclass(frozen=True)
class Cell:
    """Of a setting's finished runs, those values that exist."""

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
    entries: list[Entry]
    picked: bool = True

    @property
    def finished(self) -> list[Record]:
        return [entry.record for entry in self.entries if entry.record and entry.state == "finished"]

    def cell(self, measure: Callable[[Record], float | None]) -> Cell:
        return Cell([value for value in map(measure, self.finished) if value is not None], len(self.entries))


def to_target(record: Record, target: Target, cost: str) -> float | None:
    """What the run had spent when it first reached the target."""
    sign = -1 if lower_is_better(target.metric, target.mode) else 1
    reached = (round for round, value in record.series(target.metric) if sign * value >= sign * target.value)
    if (round := next(reached, None)) is None:
        return None
    if cost == "round":
        return round
    return None if record.run.protects_clients else getattr(record.moments[round], cost)  # privacy hides the costs


def _words(values: dict[str, Any]) -> str:
    def word(key: str, value: Any) -> str:
        alone = key in (VARIANT, "algorithm", "algorithm.name")
        return value_text(value) if alone else f"{key.removesuffix('.name')}={value_text(value)}"

    return ", ".join(word(key, value) for key, value in values.items())


def _with_sweeps(entries: list[Entry]) -> list[Path]:
    """Their folders, and those of their sweeps' other points, which earlier commands may have run."""
    folders = {entry.folder for entry in entries}
    for parent in {folder.parent for folder in folders}:
        if (parent / MANIFEST).is_file():
            folders |= {folder for folder in parent.iterdir() if folder.is_dir()}
    return sorted(folders)


class Table:
    def __init__(self, comparison: Comparison, settings: TableSettings) -> None:
        self.settings, self._records = settings, comparison.records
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
        self.titles, self._rival = list(self.columns), None
        if settings.against is not None:
            if len(rivals := [row for row in methods.get(settings.against, []) if row.picked]) == 1:
                self._rival = rivals[0]
                self.titles += [f"{title}, less {settings.against}" for title in self.columns]
            else:
                hint = "" if rivals else suggest(settings.against, methods)[:300]
                self.mistakes.append(f"against: {len(rivals)} rows have the method '{settings.against:.80}'. {hint}")

    def _rows(self, entries: list[Entry]) -> list[Row]:
        """One, unless the user's code was edited between the seeds."""
        by_code: dict[int | None, list[Entry]] = {}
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

    def _row(self, entries: list[Entry]) -> Row:
        def tuned(key: str) -> bool:
            if self.settings.tune is None:
                return key.startswith(_TUNED) and not key.endswith(".name")
            return any(f"{key}.".startswith(f"{given}.") for given in self.settings.tune)

        values = {key: value for key, value in flatten(entries[0].setting).items() if key != "seed"}
        method = _words({key: value for key, value in values.items() if not tuned(key)})
        algorithm = next((entry.record.run.settings.get("algorithm.name") for entry in entries if entry.record), "")
        setting = _words({key: value for key, value in values.items() if tuned(key)})
        return Row(
            method or ("any" if tuned("algorithm.name") else str(algorithm).rpartition(":")[2]), setting, entries
        )

    def measure(self, names: Sequence[str], record: Record) -> float | None:
        goal = self.settings.goal
        values = (
            to_target(record, goal, TO_TARGET[name]) if goal and name in TO_TARGET else record.value(name)
            for name in names
        )
        return next((value for value in values if value is not None), None)

    def cells(self, row: Row) -> list[Cell]:
        """One for each of the `titles`."""
        measures = [self.measure, *([self._lead] if self._rival else [])]
        return [row.cell(partial(measure, names)) for measure in measures for names in self.columns.values()]

    def _lead(self, names: Sequence[str], record: Record) -> float | None:
        assert self._rival is not None
        seed = record.run.settings.get("seed")
        rival = next((other for other in self._rival.finished if other.run.settings.get("seed") == seed), None)
        ours, theirs = self.measure(names, record), self.measure(names, rival) if rival else None
        return None if ours is None or theirs is None else ours - theirs

    def _pick(self, rows: list[Row]) -> None:
        """Among the settings that have a value for every seed. One that diverged once is no best setting."""
        algorithms = {record.run.settings.get("algorithm.name") for row in rows for record in row.finished}
        for name in [self.settings.select] if self.settings.select else _SELECTING:
            cells = [row.cell(partial(self.measure, [name])) for row in rows]
            sign = -1 if name in TO_TARGET or lower_is_better(name) else 1
            if scores := [(sign * (cell.mean or 0), -at) for at, cell in enumerate(cells) if cell.whole]:
                for at, row in enumerate(rows):
                    row.picked = at == -max(scores)[1]
                note = f"Settings were picked by the {'lowest' if sign < 0 else 'highest'} mean {name}."
                goal = self.settings.goal
                if "test" in (goal.metric if goal and name in TO_TARGET else name).split("."):
                    note += " That is measured on the test data, so the figures are too hopeful."
                elif "personal" in name.split(".") and "local" in algorithms:
                    note += " If the task has no validation data, local measures that on the test data."
                break
        else:
            wanted = self.settings.select or "a validation metric"
            note = f"Where no setting has {wanted} for all its seeds, none is picked and all are shown."
        if note not in self.notes:
            self.notes.append(note)

    def _unknown_names(self, comparison: Comparison) -> list[str]:
        goal, select = self.settings.goal, self.settings.select
        wanted = [*self.settings.metrics.values(), *([(select,)] if select and select != "none" else [])]
        mistakes = [
            f"no run has the metric '{names[0]:.80}'. {suggest(names[0], self._known)[:300]}"
            for names in wanted
            if not (goal and names[0] in TO_TARGET) and all(self.measure(names, one) is None for one in self._records)
        ]
        if goal and not any(record.series(goal.metric) for record in self._records):
            hint = suggest(goal.metric, comparison.dotted_metrics)[:300]
            mistakes.append(f"no run has a curve of the target's metric '{goal.metric}'. {hint}")
        keys = {key for entry in comparison.entries for key in flatten(entry.values)}
        keys |= {key for record in self._records for key in record.run.settings}
        return mistakes + [
            f"tune: no run has the key '{key:.80}'. {suggest(key, keys)[:300]}"
            for key in self.settings.tune or ()
            if not any(f"{known}.".startswith(f"{key}.") for known in keys)
        ]

    def text(self, all_rows: bool = False) -> list[list[str]]:
        """A head and rows, as people read them."""
        rows = [row for row in self.rows if all_rows or row.picked]
        digits = [1 if names[0] in TO_TARGET else self.settings.digits for names in self.columns.values()]
        lines = [["Method", "Setting", "Seeds", *self.titles]]
        for row in rows:
            done, seeds = len(row.finished), len(row.entries)
            cells = [_cell_text(cell, places, done) for cell, places in zip(self.cells(row), cycle(digits))]
            lines.append([row.method, row.setting, str(seeds) if done == seeds else f"{done} of {seeds}", *cells])
        return lines if any(row.setting for row in rows) else [[line[0], *line[2:]] for line in lines]


def _cell_text(cell: Cell, digits: int, finished: int) -> str:
    if cell.mean is None:
        return "–"
    form = ".3g" if abs(cell.mean) >= 1e15 else f",.{0 if abs(cell.mean) >= 1000 else digits}f"
    spread = "" if cell.deviation is None else f" ± {cell.deviation:{form}}"
    return f"{cell.mean:{form}}{spread}" + (
        f" ({len(cell.values)} of {finished})" if len(cell.values) < finished else ""
    )
