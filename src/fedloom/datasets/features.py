"""Rows of tables as a model's inputs and targets."""

import logging
import math
import unicodedata
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedloom.datasets.cells import GAPS, Numbers, UnitError, category, spelling
from fedloom.datasets.formats import cells_of
from fedloom.datasets.mapped import Arrays
from fedloom.datasets.partition import Labels
from fedloom.datasets.persons import person_id
from fedloom.datasets.reporting import note
from fedloom.datasets.row_sources import Row, SheetRows
from fedloom.datasets.summaries import ends_in_sum, label_of, refuse_totals
from fedloom.datasets.table import TableFile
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
    rows: Iterator[Row]
    x: np.ndarray


@dataclass(frozen=True)
class Column:
    name: str
    #: The code of each value. None in a column of numbers.
    codes: Mapping[Key, int] | None = None
    #: Values that stand for a gap in this column only.
    gaps: Sequence[str | float] = ()
    required: bool = False
    is_target: bool = False

    @property
    def width(self) -> int:
        """The number of the model's inputs that the column fills."""
        return max(self.codes.values()) + 1 if self.codes else 1

    def code(self, cell: str) -> int | None:
        if not self.codes:
            return None
        code = self.codes.get(category(cell))
        return self.codes.get(spelling(cell)) if code is None else code

    def read(self, cell: str, numbers: Numbers, trained: bool = False, line: int | None = None) -> float | None:
        """The cell's code or number, as `Numbers.read` gives it.

        `trained` changes only the advice in a message, since a trained model can be given no further category.
        """
        if isinstance(cell, Uncomputed):
            raise ValueError(UNCOMPUTED)
        code = self.code(cell)
        if code is not None:
            return code
        if cell.casefold() in GAPS or (self.gaps and category(cell) in self.gaps):
            if self.required:
                raise ValueError("the target is missing. Fill it in, or remove the row")
            return math.nan
        key = "classes" if self.is_target else "categories"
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


class _Grouping(NamedTuple):
    """A column that says which client or person a row belongs to. The model never reads it."""

    column: str
    #: Gives the name that a cell stands for, or raises `ValueError`.
    name_in: Callable[[str], str]
    labels: Labels
    #: Whether a row with no name is left out. Otherwise it is an error.
    is_optional: bool = False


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
    #: Whether each row is read on its own, and counts also if it has the wrong width or looks like a row of totals.
    takes_any_row: bool = False
    #: Whether a row that lacks its person is an error. Otherwise it is left out.
    needs_person: bool = True
    #: Whether inputs and targets are float64, in which a class can be a gap too.
    exact: bool = False

    def open(self, path: Path, *others: str) -> TableFile:
        names = [*(column.name for column in (*self.features, self.target)), *others]
        return TableFile(path, names, self.columns, self.encoding, search=self.search, takes_any_row=self.takes_any_row)

    def read(self, files: Sequence[Path], group_by: str | None = None, person: str | None = None) -> Arrays:
        """The files' rows, one after another, as these arrays:

        - `x`, with NaN for a missing number and categories one-hot, and `y`;
        - `ends`, the number of rows up to the end of each file;
        - `codes` and `names`, which give each row's cell in the column `group_by`;
        - `persons`, a number for each row's cell in the column `person`.
        """
        examples = _Examples(self.features, self.target, self.exact)
        clients = Labels()
        persons = Labels()
        groupings = [_Grouping(group_by, _client_id, clients)] if group_by else []
        if person:
            groupings.append(_Grouping(person, person_id, persons, is_optional=not self.needs_person))
        ends = []
        for path in files:
            table = self.open(path, *(grouping.column for grouping in groupings))
            _TableReader(table, examples, self.decimal, groupings).read()
            ends.append(examples.count)
        arrays = {"x": examples.x(), "y": examples.y(), "ends": np.array(ends), "persons": persons.codes()}
        return arrays | clients.arrays()

    def columns_of(self, x: np.ndarray, y: np.ndarray) -> dict[str, np.ndarray]:
        """Each column of the rows that `read` gave, as numbers or as the codes of its categories. A gap is NaN."""
        columns = {}
        starts = accumulate((column.width for column in self.features), initial=0)
        for column, start in zip(self.features, starts, strict=False):
            cells = x[:, start : start + column.width]
            columns[column.name] = np.where(cells.any(1), cells.argmax(1), np.nan) if column.codes else cells[:, 0]
        return columns | {self.target.name: y}

    def read_new(self, path: Path, columns: Sequence[str] | None) -> NewTable:
        """A table to be scored, which need not have the target. Warns of each line that gives no row."""
        names = [column.name for column in self.features]
        table = TableFile(path, names, columns, self.encoding, optional=self.target.name)
        examples = _Examples(self.features, None)
        reader = _TableReader(table, examples, self.decimal)
        reader.read()
        _warn_of_lines(path, table.skipped, "are empty, a comment or a header, and get no answer")
        _warn_of_lines(path, reader.blank_lines, "have a gap in every feature, so their answer says nothing about them")
        return NewTable(table.header, chain.from_iterable(reader.rows), examples.x())


class _Examples:
    """The inputs and targets so far. They grow in place, so that memory holds them only once."""

    def __init__(self, features: Sequence[Column], target: Column | None, exact: bool = False):
        self.features = features
        self.target = target
        self.count = 0
        bounds = list(accumulate((column.width for column in features), initial=0))
        self._starts = bounds[:-1]
        self._width = bounds[-1]
        self._x = array("d" if exact else "f")
        self._y = array("q" if target and target.codes and not exact else self._x.typecode)

    def add(self, columns: Sequence[np.ndarray]) -> None:
        """`columns` has the codes or numbers of each feature, and then those of the target."""
        x = np.empty((self._width, len(columns[0])), self._x.typecode)
        for column, start, values in zip(self.features, self._starts, columns, strict=False):
            if column.codes:
                x[start : start + column.width] = values == np.arange(column.width)[:, None]
            else:
                x[start] = values + 0  # Adding zero turns −0 into 0.
        self._x.frombytes(x.T.tobytes())
        if self.target:
            self._y.frombytes((columns[-1] + 0).astype(self._y.typecode).tobytes())
        self.count += x.shape[1]

    def x(self) -> np.ndarray:
        return np.frombuffer(self._x, self._x.typecode).reshape(-1, self._width)

    def y(self) -> np.ndarray:
        return np.frombuffer(self._y, np.int64 if self._y.typecode == "q" else self._y.typecode)

    def column(self, at: int) -> np.ndarray:
        """A view of a column of numbers. No row can be added while it is held."""
        return self.x()[:, self._starts[at]] if at < len(self.features) else self.y()


class _LabelledRow(NamedTuple):
    """A row that begins with a word such as "Total"."""

    label: str
    line: int
    cells: list[str]


class _UnsettledCell(NamedTuple):
    """A number such as 1.234 that came before the file showed its decimal mark."""

    example: int
    column: int
    line: int
    text: str


class _TableReader:
    """Adds one table's rows to `examples`, and the cells of its last columns to the labels of `groupings`."""

    def __init__(self, table: TableFile, examples: _Examples, decimal: str | None, groupings: Sequence[_Grouping] = ()):
        self._table = table
        self._examples = examples
        self._groupings = groupings
        self._columns = list(examples.features)
        if examples.target:
            self._columns.append(examples.target)
        #: The places in `_columns` of those that have numbers.
        self._numeric = [at for at, column in enumerate(self._columns) if not column.codes]
        self._numbers = Numbers(decimal)
        self._first_example = examples.count
        self._last_line = 0
        #: Rows that are converted, and not yet in `examples`.
        self._pending: list[list[float]] = []
        self._unsettled: list[_UnsettledCell] = []
        #: The last rows so far, while they are labelled like summaries. They wait until it is known if the table ends.
        self._held: list[_LabelledRow] = []
        #: The places of the table's columns that had only plain numbers when many rows were last taken at once.
        self._plain_columns: set[int] = set()
        #: These two are kept only for a table to be scored: its rows, and the lines that have nothing but gaps.
        self.rows: list[Iterable[Row]] = []
        self.blank_lines: list[int] = []

    def read(self) -> None:
        table = self._table
        seen_labels = set()
        for line, cells in table.rows(None if table.takes_any_row else self._add_many):
            label = None if table.takes_any_row else self._summary_label(cells)
            # A word that begins other rows too is a value, as in a column of "Total" and "Partial".
            if label and label not in seen_labels:
                seen_labels.add(label)
                self._held.append(_LabelledRow(label, line, cells))
            else:
                self._add_held_rows()
                self._add(line, cells, label)

        has_rows_above = self._last_line > 0
        if has_rows_above:
            for row in self._held:
                refuse_totals(row.label, table.place(row.line))
        self._add_held_rows()
        self._settle_doubtful_numbers()
        if self._examples.count == self._first_example:
            raise InputError(f"{table.path} has a header, but no rows.")
        if self._numeric and all(ends_in_sum(self._examples.column(at)[self._first_example :]) for at in self._numeric):
            note(
                "the last row has the sums of those above, and is read. Remove it if it is no example.",
                table.place(self._last_line),
            )

    def _summary_label(self, cells: list[str]) -> str | None:
        """The row's label, such as "Total", unless the job lists it among the values of the column that it is in."""
        label = label_of(cells)
        if label is None:
            return None
        label_at = cells.index(label)
        for column, pick in zip(self._columns, self._table.picks, strict=False):
            if pick == label_at and column.code(label) is not None:
                return None
        return label

    def _add_held_rows(self) -> None:
        for row in self._held:
            self._add(row.line, row.cells, row.label)
        self._held.clear()

    def _add(self, line: int, cells: list[str], label: str | None) -> None:
        table = self._table
        is_scored = self._examples.target is None
        if label:
            note("this row is labelled like a summary, and is read. Remove it if it is no example.", table.place(line))
        names = self._names_in(line, cells)
        if names is None:
            return
        self._numbers.note_marks(cells)
        values = []
        for at, (column, pick) in enumerate(zip(self._columns, table.picks, strict=False)):
            cell = cells[pick]
            try:
                value = column.read(cell, self._numbers, is_scored, line)
            except ValueError as error:
                raise self._error(line, column.name, error) from None
            if value is None:
                self._unsettled.append(_UnsettledCell(self._examples.count + len(self._pending), at, line, cell))
            elif not cell and isinstance(table.source, SheetRows):
                note("a cell is empty or has an error, and is a gap.", table.place(line))
            values.append(value or 0)
        for grouping, name in zip(self._groupings, names, strict=True):
            grouping.labels.add(name)
        if is_scored:
            self.rows.append([(line, cells)])
            if all(map(math.isnan, values)):
                self.blank_lines.append(line)
        self._last_line = line
        self._pending.append(values)
        if len(self._pending) == _ROWS_AT_ONCE:
            self._flush()

    def _names_in(self, line: int, cells: list[str]) -> list[str] | None:
        """The row's name in each grouping, or None if the row is left out."""
        names = []
        for grouping, pick in zip(self._groupings, self._table.picks[len(self._columns) :], strict=True):
            try:
                if isinstance(cells[pick], Uncomputed):
                    raise ValueError(UNCOMPUTED)
                names.append(grouping.name_in(cells[pick]))
            except ValueError as error:
                if not grouping.is_optional:
                    raise self._error(line, grouping.column, error) from None
                note(f"this row has no '{grouping.column}', and is left out.", self._table.place(line))
                return None
        return names

    def _add_many(self, rows: Any, first_line: int) -> int:
        """Adds all of some lines or of an Arrow batch, and returns their number. Adds none if any is unusual."""
        from fedloom.datasets import bulk  # pyarrow's compute functions are slow to import, and small tables need none.

        self._add_held_rows()
        table = self._table
        numbers = self._numbers
        if table.source.separator:
            width = len(table.header)
            arrays = bulk.text_columns(rows, table.source.separator, width, table.picks, numbers, self._plain_columns)
        else:
            arrays = bulk.batch_columns(rows, table.picks)
        if not arrays:
            return 0

        self._plain_columns = set()
        columns = []
        for column, pick, cells in zip(self._columns, table.picks, arrays, strict=False):
            gaps = [gap for gap in column.gaps if not isinstance(gap, str)]
            values = None if column.codes else bulk.plain_numbers(cells, column.name, numbers, gaps)
            if values is None:
                values = bulk.by_value(cells, partial(column.read, numbers=numbers))
            elif table.picks.count(pick) == 1 and (not gaps or numbers.mark == "."):
                self._plain_columns.add(pick)
            self._locate_doubtful_cell(cells, first_line)
            if values is None or (column.required and np.isnan(values).any()):
                return 0
            columns.append(values)
        if self._examples.target is None:
            if np.isnan(columns).all(axis=0).any():  # Such a row is warned of, or is no row at all.
                return 0
            width = len(table.header)
            self.rows.append(enumerate((cells[:width] for cells in table.source.cells_in(rows)), first_line))
        labelled = []
        for grouping, cells in zip(self._groupings, arrays[len(columns) :], strict=True):
            codes = bulk.by_value(cells, partial(_code_in, grouping))
            if codes is None:
                return 0
            labelled.append((grouping.labels, codes))
        for labels, codes in labelled:
            labels.extend(codes)
        self._flush()
        self._examples.add(columns)
        count = len(columns[0])
        self._last_line = first_line + count - 1
        return count

    def _locate_doubtful_cell(self, column: Any, first_line: int) -> None:
        """Gives the file's first doubtful cell its line, if the column that was just converted has it."""
        doubtful = self._numbers.first_doubtful
        if doubtful and doubtful.line is None:
            line = first_line + cells_of(column).index(doubtful.text)
            self._numbers.first_doubtful = doubtful._replace(line=line)

    def _flush(self) -> None:
        if self._pending:
            self._examples.add(list(np.array(self._pending, np.float64).T))
            self._pending.clear()

    def _settle_doubtful_numbers(self) -> None:
        self._flush()
        for cell in self._unsettled:
            value = self._settle(cell.text, cell.line, self._columns[cell.column].name)
            self._examples.column(cell.column)[cell.example] = value
        # This one has its value already, but is refused if the file went on to show the other mark too.
        if doubtful := self._numbers.first_doubtful:
            assert doubtful.line is not None
            self._settle(doubtful.text, doubtful.line, doubtful.column)

    def _settle(self, cell: str, line: int, column: str) -> float:
        source = self._table.source
        try:
            return self._numbers.settle(cell, may_be_european=source.separator == ";" or isinstance(source, SheetRows))
        except ValueError as error:
            raise self._error(line, column, error) from None

    def _error(self, line: int, column: str, error: ValueError) -> InputError:
        return InputError(f"{self._table.place(line)}, column '{column}': {error}.")


def _code_in(grouping: _Grouping, cell: str) -> int:
    return grouping.labels.code(grouping.name_in(cell))


def _client_id(cell: str) -> str:
    if not 0 < len(cell) <= MAX_ID:
        raise ValueError(f"a client's name must have from 1 to {MAX_ID} characters")
    return unicodedata.normalize("NFC", cell)


def _warn_of_lines(path: Path, lines: list[int], what: str) -> None:
    if lines:
        rest = f" and {len(lines) - 10} more" if len(lines) > 10 else ""
        log.warning("%s: these lines %s: %s%s", path, what, ", ".join(map(str, lines[:10])), rest)
