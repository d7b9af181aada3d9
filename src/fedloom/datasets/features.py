"""Rows of tables as a model's inputs and targets."""

import logging
import math
import unicodedata
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedloom.datasets.cells import GAPS, Numbers, UnitError, category, spelling
from fedloom.datasets.grids import Row, Sheets
from fedloom.datasets.mapped import Arrays
from fedloom.datasets.partition import Labels
from fedloom.datasets.reading import note
from fedloom.datasets.summaries import ends_in_sums, first_summary, is_bare, is_sum, label_of
from fedloom.datasets.table import Table
from fedloom.datasets.users import MAX_ID
from fedloom.datasets.workbooks import UNCOMPUTED, Uncomputed
from fedloom.errors import InputError

#: A value in the form that `category` gives, or that `spelling` gives.
Key = str | float | tuple[str]

_ROWS_AT_ONCE = 4096

log = logging.getLogger(__name__)


class NewTable(NamedTuple):
    """A table to be scored: all of its cells, and the model's inputs."""

    header: list[str]
    rows: list[Row]
    x: np.ndarray


@dataclass(frozen=True)
class Column:
    name: str
    #: The code of each value. None in a column of numbers.
    codes: Mapping[Key, int] | None = None
    #: Values that stand for a gap in this column only.
    gaps: Sequence[str | float] = ()
    required: bool = False

    @property
    def width(self) -> int:
        return max(self.codes.values()) + 1 if self.codes else 1

    def code(self, cell: str) -> int | None:
        if not self.codes:
            return None
        code = self.codes.get(category(cell))
        return self.codes.get(spelling(cell)) if code is None else code

    def read(self, cell: str, numbers: Numbers, trained: bool = False, line: int | None = None) -> float | None:
        """Once a model is `trained`, it can be given no further category."""
        if isinstance(cell, Uncomputed):
            raise ValueError(UNCOMPUTED)
        if (code := self.code(cell)) is not None:
            return code
        if cell.casefold() in GAPS or (self.gaps and category(cell) in self.gaps):
            if self.required:
                raise ValueError("the target is missing. Fill it in, or remove the row")
            return math.nan
        key = "classes" if self.required else "categories"
        if self.codes and trained:
            raise ValueError(f"the model knows no category {cell!r:.60}. Mend the cell, or list it in task.missing")
        if self.codes:
            hint = "" if cell.isascii() else ". If its letters are wrong, set task.encoding"
            raise ValueError(f"{cell!r:.60} is not in task.{key}. Add it there, or mend the cell{hint}")
        try:
            return numbers.read(cell, self.name, line)
        except UnitError:
            raise
        except ValueError as error:
            if trained:
                raise ValueError(f"{error}. Mend the cell, or list it in task.missing") from None
            raise ValueError(f"{error}. Mend the cell, or list this column's values in task.{key}") from None


@dataclass(frozen=True)
class Schema:
    """How all sites turn a row into numbers."""

    features: Sequence[Column]
    target: Column
    columns: Sequence[str] | None
    decimal: str | None
    encoding: str | None = None
    #: Whether a header is looked for among the rows.
    search: bool = True

    def open(self, path: Path, group_by: str | None = None) -> Table:
        names = [column.name for column in (*self.features, self.target)] + ([group_by] if group_by else [])
        return Table(path, names, self.columns, self.encoding, search=self.search)

    def read(self, files: Sequence[Path], group_by: str | None = None) -> Arrays:
        """`x`, with NaN for a missing number and categories one-hot; `y`; where each file `ends`;
        and the cells of the column `group_by`, as `codes` among `names`."""
        values, groups, ends = _Values(self.features, self.target), Labels(), []
        for path in files:
            reader = _Reader(self.open(path, group_by), values, self.decimal, (group_by, groups) if group_by else None)
            for line in reader.read():
                note("this row sums up those above it, and is left out.", reader.table.place(line))
            ends.append(values.rows)
        return {"x": values.x(), "y": values.y(), "ends": np.array(ends)} | groups.arrays()

    def read_new(self, path: Path, columns: Sequence[str] | None) -> NewTable:
        """A table that need not have the target. It warns of each line that gives no row."""
        table = Table(path, [column.name for column in self.features], columns, self.encoding, self.target.name)
        reader = _Reader(table, values := _Values(self.features, None), self.decimal, None)
        summaries = reader.read()
        skipped = sorted([*table.skipped, *summaries])
        _warn_of_lines(path, skipped, "are empty, or a comment, a header or totals, and get no answer")
        _warn_of_lines(path, reader.blank, "have a gap in every feature, so their answer says nothing about them")
        return NewTable(table.header, reader.rows, values.x())


class _Values:
    """The inputs and targets so far. They grow in place, so that memory holds them only once."""

    def __init__(self, features: Sequence[Column], target: Column | None):
        self.features, self.target, self.rows = features, target, 0
        *self._starts, self._width = accumulate((column.width for column in features), initial=0)
        self._x, self._y = array("f"), array("q" if target and target.codes else "f")

    def add(self, columns: Sequence[np.ndarray]) -> None:
        x = np.empty((self._width, len(columns[0])), np.float32)
        for column, start, cells in zip(self.features, self._starts, columns, strict=False):
            # Adding zero makes −0 and 0 one number.
            x[start : start + column.width] = cells == np.arange(column.width)[:, None] if column.codes else cells + 0
        self._x.frombytes(x.T.tobytes())
        if self.target:
            self._y.frombytes((columns[-1] + 0).astype(self._y.typecode).tobytes())
        self.rows += x.shape[1]

    def x(self) -> np.ndarray:
        return np.frombuffer(self._x, np.float32).reshape(-1, self._width)

    def y(self) -> np.ndarray:
        return np.frombuffer(self._y, np.int64 if self._y.typecode == "q" else np.float32)

    def column(self, at: int) -> np.ndarray:
        """A view of a column of numbers. No row can be added while it is held."""
        return self.x()[:, self._starts[at]] if at < len(self.features) else self.y()


class _Reader:
    """Adds one table's rows to `values`."""

    def __init__(self, table: Table, values: _Values, decimal: str | None, groups: tuple[str, Labels] | None):
        self.table, self._values, self._groups = table, values, groups
        self._columns = [*values.features, *([values.target] if values.target else [])]
        self._numbers, self._start = Numbers(decimal), values.rows
        self._pending: list[list[float]] = []
        #: Numbers that read two ways: their row, column, line and cell.
        self._waiting: list[tuple[int, int, int, str]] = []
        #: The last rows, as long as they are labelled like summaries.
        self._held: list[tuple[str, Row]] = []
        #: The columns that had only plain numbers, when many rows were last taken at once.
        self._floats: set[int] = set()
        #: Of a table with no target: its rows, and the lines that have nothing but gaps.
        self.rows: list[Row] = []
        self.blank: list[int] = []

    def read(self) -> list[int]:
        """Gives the lines of the summaries, which it leaves out."""
        labels = set()
        for row in self.table.rows(self._add_many if self._values.target else None):
            # A word that begins other rows too is a value, as in a column of "Total" and "Partial".
            if (label := label_of(row[1])) and label not in labels and (is_sum(label) or not self._is_value(label)):
                labels.add(label)
                self._held.append((label, row))
            else:
                self._release()
                self._add(row, label)
        numeric = [at for at, column in enumerate(self._columns) if not column.codes]

        def above(at: int) -> np.ndarray:
            return self._values.column(numeric[at])[self._start :]

        self._settle()
        held = [(label, [cells[self.table.picks[at]] for at in numeric]) for label, (_, cells) in self._held]
        first = first_summary(held, above)
        summaries, self._held = [line for _, (line, _) in self._held[first:]], self._held[:first]
        if not summaries and any(is_sum(label) and is_bare(label, cells) for label, (_, cells) in self._held[-1:]):
            raise self.table.error(
                self._held[-1][1][0],
                "this last row is labelled like a row of totals, but its numbers are not the sums of those above. "
                "Remove it or, if it is an example, move it up.",
            )
        self._release()
        self._settle()
        if self._values.rows == self._start:
            raise InputError(f"{self.table.path} has a header, but no rows.")
        if ends_in_sums(above, len(numeric)):
            note(
                "the last row has the sums of those above, and is read. Remove it if it is no example.", self.table.path
            )
        return summaries

    def _is_value(self, label: str) -> bool:
        return any(column.code(label) is not None for column in self._columns)

    def _release(self) -> None:
        for label, row in self._held:
            self._add(row, label)
        self._held.clear()

    def _add(self, row: Row, label: str | None) -> None:
        (line, cells), table, own = row, self.table, []
        if label and not self._is_value(label):
            note("this row is labelled like a summary, and is read. Remove it if it is no example.", table.place(line))
        self._numbers.glance(cells)
        for at, (column, pick) in enumerate(zip(self._columns, table.picks, strict=False)):
            try:
                value = column.read(cells[pick], self._numbers, not self._values.target, line)
            except ValueError as error:
                raise self._error(line, column.name, error) from None
            if value is None:
                self._waiting.append((self._values.rows + len(self._pending), at, line, cells[pick]))
            elif not cells[pick] and isinstance(table.grid, Sheets):
                note("a cell is empty or has an error, and is a gap.", table.place(line))
            own.append(value or 0)
        if self._groups:
            name, labels = self._groups
            if isinstance(cells[table.picks[-1]], Uncomputed):
                raise self._error(line, name, ValueError(UNCOMPUTED))
            try:
                labels.add(_client(cells[table.picks[-1]]))
            except ValueError:
                raise table.error(line, f"'{name}' must have from 1 to {MAX_ID} characters.") from None
        if not self._values.target:
            self.rows.append(row)
            self.blank += [line] * all(map(math.isnan, own))
        self._pending.append(own)
        if len(self._pending) == _ROWS_AT_ONCE:
            self._flush()

    def _add_many(self, rows: Any) -> int:
        from fedloom.datasets import bulk  # It needs pyarrow, which is an extra.

        self._release()
        picks, numbers, columns = self.table.picks, self._numbers, []
        if isinstance(rows, str):
            arrays = bulk.text_columns(rows, self.table.way, len(self.table.header), picks, numbers, self._floats)
        else:
            arrays = bulk.batch_columns(rows, picks)
        if not arrays:
            return 0
        self._floats = set()
        for column, pick, cells in zip(self._columns, picks, arrays, strict=False):
            gaps = [gap for gap in column.gaps if not isinstance(gap, str)]
            values = None if column.codes else bulk.plain_numbers(cells, column.name, numbers, gaps)
            if values is None:
                values = bulk.by_value(cells, partial(column.read, numbers=numbers))
            elif picks.count(pick) == 1 and not (gaps and numbers.mark != "."):
                self._floats.add(pick)
            if values is None or (column.required and np.isnan(values).any()):
                return 0
            columns.append(values)
        if self._groups:
            labels = self._groups[1]
            if (codes := bulk.by_value(arrays[-1], lambda cell: labels.code(_client(cell)))) is None:
                return 0
            labels.extend(codes)
        self._flush()
        self._values.add(columns)
        return len(columns[0])

    def _flush(self) -> None:
        if self._pending:
            self._values.add(list(np.array(self._pending, np.float64).T))
            self._pending.clear()

    def _settle(self) -> None:
        self._flush()
        semicolons = self.table.way == ";" or isinstance(self.table.grid, Sheets)
        line: int | None
        try:
            for row, at, line, cell in self._waiting:  # noqa: B007
                name = self._columns[at].name
                self._values.column(at)[row] = self._numbers.settle(cell, semicolons)
            if self._numbers.trusted:
                line, name, cell = self._numbers.trusted
                self._numbers.settle(cell, semicolons)
        except ValueError as error:
            raise self._error(line, name, error) from None

    def _error(self, line: int | None, column: str, error: ValueError) -> InputError:
        return InputError(f"{self.table.place(line)}, column '{column}': {error}.")


def _client(cell: str) -> str:
    if not 0 < len(cell) <= MAX_ID:
        raise ValueError(cell)
    return unicodedata.normalize("NFC", cell)


def _warn_of_lines(path: Path, lines: list[int], what: str) -> None:
    if lines:
        rest = f" and {len(lines) - 10} more" if lines[10:] else ""
        log.warning("%s: these lines %s: %s%s", path, what, ", ".join(map(str, lines[:10])), rest)
