"""Rows of tables as a model's inputs and targets."""

import math
import unicodedata
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedloom.datasets.cells import GAPS, Numbers, adds_up, category
from fedloom.datasets.mapped import Arrays
from fedloom.datasets.table import Table
from fedloom.datasets.users import MAX_ID
from fedloom.errors import InputError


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

    def read(self, cell: str, numbers: Numbers) -> float | None:
        if self.codes and category(cell) in self.codes:
            return self.codes[category(cell)]
        if cell.casefold() in GAPS or (self.gaps and category(cell) in self.gaps):
            if self.required:
                raise ValueError("the target is missing. Fill it in, or remove the row")
            return math.nan
        if self.codes:
            key = "classes" if self.required else "categories"
            raise ValueError(f"{cell!r:.60} is not in task.{key}. Add it there, or mend the cell")
        try:
            return numbers.read(cell)
        except ValueError as error:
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
        x = [
            cells == np.arange(column.width) if column.codes else cells
            for column, cells in zip(self.features, inputs, strict=True)
        ]
        return {
            "x": np.concatenate(x, axis=1, dtype=np.float32),
            "y": y[:, 0].astype(np.int64 if self.target.codes else np.float32),
            "ends": np.array(ends),
            "groups": np.array(groups, dtype=str),
        }

    def _read_file(self, path: Path, group_by: str | None, values: array, groups: list[str]) -> None:
        columns = [*self.features, self.target]
        table = Table(path, [column.name for column in columns] + ([group_by] if group_by else []), self.columns)
        numbers, waiting, start = Numbers(self.decimal), [], len(values)
        try:
            for line, cells in table:
                for column, cell in zip(columns, cells, strict=False):
                    if (value := column.read(cell, numbers)) is None:
                        waiting.append((len(values), line, column, cell))
                    values.append(value or 0)
                if group_by:
                    if not 0 < len(cells[-1]) <= MAX_ID:
                        raise table.error(line, f"'{group_by}' must have from 1 to {MAX_ID} characters.")
                    groups.append(unicodedata.normalize("NFC", cells[-1]))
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
