"""Rows of tables as a model's inputs and targets."""

import logging
import math
import unicodedata
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedloom.datasets.cells import GAPS, Numbers, adds_up, category
from fedloom.datasets.mapped import Arrays
from fedloom.datasets.table import Row, Table
from fedloom.datasets.users import MAX_ID
from fedloom.errors import InputError

log = logging.getLogger(__name__)


class NewTable(NamedTuple):
    """A table to be scored: all of its cells, and the model's inputs."""

    header: list[str]
    rows: list[Row]
    x: np.ndarray


@dataclass(frozen=True)
class Column:
    name: str
    #: The code of each value, in the form that `category` gives. None in a column of numbers.
    codes: Mapping[str | float, int] | None = None
    #: Values that stand for a gap in this column only.
    gaps: Sequence[str | float] = ()
    required: bool = False

    @property
    def width(self) -> int:
        return max(self.codes.values()) + 1 if self.codes else 1

    def read(self, cell: str, numbers: Numbers, trained: bool = False) -> float | None:
        """Once a model is `trained`, it can be given no further category."""
        if self.codes and category(cell) in self.codes:
            return self.codes[category(cell)]
        if cell.casefold() in GAPS or (self.gaps and category(cell) in self.gaps):
            if self.required:
                raise ValueError("the target is missing. Fill it in, or remove the row")
            return math.nan
        if self.codes and trained:
            raise ValueError(f"the model knows no category {cell!r:.60}. Mend the cell, or list it in task.missing")
        if self.codes:
            key = "classes" if self.required else "categories"
            raise ValueError(f"{cell!r:.60} is not in task.{key}. Add it there, or mend the cell")
        try:
            return numbers.read(cell)
        except ValueError as error:
            if trained:
                raise ValueError(f"{error}. Mend the cell, or list it in task.missing") from None
            key = "classes" if self.required else "categories"
            raise ValueError(f"{error}. Mend the cell, or list this column's values in task.{key}") from None


@dataclass(frozen=True)
class Schema:
    """How all sites turn a row into numbers."""

    features: Sequence[Column]
    target: Column
    columns: Sequence[str] | None
    decimal: str | None

    def read(self, files: Sequence[Path], group_by: str | None = None) -> Arrays:
        """`x`, with NaN for a missing number and categories one-hot; `y`; where each file `ends`;
        and the cells of the column `group_by`, as `groups`."""
        values, groups, ends = array("f"), list[str](), []
        width = len(self.features) + 1
        for path in files:
            self._read_file(path, group_by, values, groups)
            ends.append(len(values) // width)
        *inputs, y = np.array(values, np.float32).reshape(-1, width).T[:, :, None]
        return {
            "x": self._inputs(inputs),
            "y": y[:, 0].astype(np.int64 if self.target.codes else np.float32),
            "ends": np.array(ends),
            "groups": np.array(groups, dtype=str),
        }

    def read_new(self, path: Path, columns: Sequence[str] | None) -> NewTable:
        """A table that need not have the target. It warns of each line that gives no row."""
        names, values, rows = [column.name for column in self.features], array("f"), list[Row]()
        table = Table(path, names, columns, whole=True, optional=self.target.name)
        self._read_rows(table, self.features, values, lambda line, cells: rows.append((line, cells[len(names) :])))
        inputs = np.array(values, np.float32).reshape(-1, len(names)).T[:, :, None]
        skipped = sorted([*table.skipped, *(table.totals[:1] if table.totals else ())])
        _warn_of_lines(path, skipped, "are empty, or a comment, a header or totals, and get no answer")
        blank = [rows[at][0] for at in np.flatnonzero(np.isnan(inputs).all(0))]
        _warn_of_lines(path, blank, "have a gap in every feature, so their answer says nothing about them")
        return NewTable(table.header, rows, self._inputs(list(inputs)))

    def _inputs(self, columns: Sequence[np.ndarray]) -> np.ndarray:
        x = [
            cells == np.arange(column.width) if column.codes else cells
            for column, cells in zip(self.features, columns, strict=True)
        ]
        return np.concatenate(x, axis=1, dtype=np.float32)

    def _read_file(self, path: Path, group_by: str | None, values: array, groups: list[str]) -> None:
        columns = [*self.features, self.target]
        table = Table(path, [column.name for column in columns] + ([group_by] if group_by else []), self.columns)

        def note_group(line: int, cells: list[str]) -> None:
            if group_by:
                if not 0 < len(cells[-1]) <= MAX_ID:
                    raise table.error(line, f"'{group_by}' must have from 1 to {MAX_ID} characters.")
                groups.append(unicodedata.normalize("NFC", cells[-1]))

        self._read_rows(table, columns, values, note_group)

    def _read_rows(
        self, table: Table, columns: Sequence[Column], values: array, each: Callable[[int, list[str]], None]
    ) -> None:
        path, trained = table.path, self.target not in columns
        numbers, waiting, start = Numbers(self.decimal), [], len(values)
        try:
            for line, cells in table:
                for column, cell in zip(columns, cells, strict=False):
                    if (value := column.read(cell, numbers, trained)) is None:
                        waiting.append((len(values), line, column, cell))
                    values.append(value or 0)
                each(line, cells)
            for index, line, column, cell in waiting:  # noqa: B007
                values[index] = numbers.settle(cell, table.separator)
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"{path}, line {line}, column '{column.name}': {error}.") from None
        if len(values) == start:
            raise InputError(f"{path} has a header, but no rows.")
        if table.totals:
            line, cells = table.totals
            # A column of categories holds codes by now, which add up to nothing in the file.
            numeric = [at for at, column in enumerate(columns) if not column.codes]
            above = np.array(values[start:]).reshape(-1, len(columns))
            if not adds_up([cells[at] for at in numeric], above[:, numeric]):
                raise table.error(
                    line,
                    "this last row is labelled like a row of totals, but its numbers are not the sums of those above. "
                    "Remove it or, if it is an example, move it up.",
                )


def _warn_of_lines(path: Path, lines: list[int], what: str) -> None:
    if lines:
        rest = f" and {len(lines) - 10} more" if lines[10:] else ""
        log.warning("%s: these lines %s: %s%s", path, what, ", ".join(map(str, lines[:10])), rest)
