"""A file as rows of cells. It may be split in several ways: by each separator, or sheet by sheet."""

import csv
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from importlib.util import find_spec
from io import StringIO
from itertools import chain, islice
from pathlib import Path
from typing import Any

from fedloom.datasets.cells import GAPS, readings
from fedloom.datasets.formats import cells_of, format_of, read_batches
from fedloom.datasets.reading import note
from fedloom.datasets.text import lines_of, read_blocks
from fedloom.datasets.workbooks import read_sheets
from fedloom.errors import InputError, how_to_install

#: A table must start within this many lines.
HEAD = 100
#: Less text than this is read row by row.
MIN_BULK = 2**16

#: A line's number, and its cells.
Row = tuple[int, list[str]]
#: Takes many rows at once, as whole lines or as an Arrow batch, and gives their number, or 0 if it cannot.
Bulk = Callable[[Any], int]


def open_grid(path: Path, encoding: str | None, keep_spaces: bool = False) -> "Delimited | Sheets | Columns":
    if (kind := format_of(path)) == "text":
        return Delimited(path, encoding, keep_spaces)
    return Sheets(path, keep_spaces) if kind == "workbook" else Columns(path, kind)


def rows_of(
    grid: "Delimited | Sheets | Columns", way: str, start: int, width: int, headed: bool, bulk: Bulk | None = None
) -> Iterator[Row]:
    """From the line `start` on, which is the header if the table is `headed`."""
    return grid.rows(way, start, width, headed) if isinstance(grid, Sheets) else grid.rows(way, start, bulk)


class Delimited:
    def __init__(self, path: Path, encoding: str | None, keep_spaces: bool):
        self._path, self._keep_spaces = path, keep_spaces
        self._blocks = read_blocks(path, encoding, lines=True, table=True)
        first = StringIO(next(self._blocks, ""))
        self.lines, self._rest = list(islice(first, HEAD)), first.read()
        self.ways = ";\t|, "  # Decimal commas can pass for separators, so the comma is tried late.
        if not keep_spaces and _tabs_are_blanks(self.lines):
            self.ways = self.ways.replace("\t", "")

    def place(self, way: str, line: int) -> str:
        return f"{self._path}, line {line}"

    def head(self, way: str) -> list[list[str]]:
        """The row that would begin on each of the first lines."""
        return [self._split(self.lines[index:], way) for index in range(len(self.lines))]

    def rows(self, way: str, start: int, bulk: Bulk | None) -> Iterator[Row]:
        pending, blocks, line = deque(self.lines[start:]), chain([self._rest], self._blocks), start + 1
        taken: list[str] = []

        def feed() -> Iterator[str]:
            while pending or (block := next(filter(None, blocks), "")):
                pending.extend(() if pending else lines_of(block))
                taken.append(pending.popleft())
                yield taken[-1]

        # Spaces after a separator belong to a text, unless the header has them too.
        reader = self._reader(feed(), way, skip_spaces=not self._keep_spaces or f"{way} " in self.lines[start])
        while pending or (block := next(filter(None, blocks), "")):
            is_large = not pending and len(block) >= MIN_BULK
            if bulk and is_large and _has_arrow(self._path, block) and (count := bulk(block)):
                line += count
                continue
            pending.extend(() if pending else lines_of(block))
            try:
                cells = next(reader)
                if len(taken) > 1 and _are_rows(taken, way):
                    cause = "a quote joins this row and the next, as a ditto or an inch mark would"
                    if not self._keep_spaces:  # An answer may well hold a table of its own.
                        raise csv.Error(cause)
                    note(f"{cause}. They are read as one. Check this row's quotes.", self.place(way, line))
            except csv.Error as error:
                cause = f"{error}. Check this row's quotes, and that the file is whole."
                raise InputError(f"{self.place(way, line)}: {cause}") from None
            yield line, cells if self._keep_spaces else [cell.strip() for cell in cells]
            line += len(taken)
            taken.clear()

    def _reader(self, lines: Iterable[str], way: str, skip_spaces: bool = True) -> Any:
        if way == " ":
            lines = (line.strip().replace("\t", " ") for line in lines)
        return csv.reader(lines, delimiter=way, skipinitialspace=skip_spaces, strict=True)

    def _split(self, lines: list[str], way: str) -> list[str]:
        try:
            return [cell.strip() for cell in next(self._reader(lines, way), [])]
        except csv.Error:
            return []


def _tabs_are_blanks(lines: list[str]) -> bool:
    """Whether the lines are equally wide only if blanks part cells too, and no blank lies within a text."""
    rows = [line.rstrip() for line in lines if line.strip() and not line.startswith("#")]
    if len({len(row.split()) for row in rows}) != 1 or len({row.count("\t") for row in rows}) == 1:
        return False
    spaced = (cell.split() for row in rows[1:] for cell in row.split("\t") if " " in cell.strip())
    return all(readings(word) or word.casefold() in GAPS for words in spaced for word in words)


def _are_rows(lines: list[str], separator: str) -> bool:
    """Whether the lines of one quoted cell would be rows without the quotes.

    They are if the quotes stand alone in one column, or if the lines have numbers in the same columns.
    """
    first, *others = (
        re.split(r"[ \t]+" if separator == " " else re.escape(separator), line.strip(" \n")) for line in lines
    )
    ends = zip(first, others[-1], strict=False)
    if len(first) == len(others[-1]) > 1 and any(one.strip() == other.strip() == '"' for one, other in ends):
        return True
    numbers = [at for at, cell in enumerate(first) if readings(cell.strip())]
    rows = [row for row in others if any(row)]
    return bool(numbers) and all(
        len(row) == len(first) and all(readings(cell := row[at].strip()) or cell.casefold() in GAPS for at in numbers)
        for row in rows
    )


def _has_arrow(path: Path, block: str) -> bool:
    if not (found := bool(find_spec("pyarrow"))) and len(block) > 32 * MIN_BULK:
        note(f"a large table is read many times faster with the 'parquet' extra: {how_to_install('parquet')}", path)
    return found


class Sheets:
    def __init__(self, path: Path, keep_spaces: bool):
        self._path, self._sheets = path, read_sheets(path, keep_spaces)
        self.ways = list(self._sheets)

    def place(self, way: str, line: int) -> str:
        return f"{self._path}, sheet {way!r}, row {line}"

    def head(self, way: str) -> list[list[str]]:
        sheet = self._sheets[way]
        rows = [[cell.strip() for cell in row] for row in sheet.rows[:HEAD]]
        shown = [[] if number in sheet.looks.hidden_rows else row for number, row in enumerate(rows)]
        # A hidden first row may be the header, unless one that is shown has taken its place.
        first = next((number for number, row in enumerate(rows) if any(row)), None)
        if first is not None and set(filter(None, rows[first])).isdisjoint(next(filter(any, shown), ())):
            shown[first] = rows[first]
        return shown

    def rows(self, way: str, start: int, width: int, headed: bool) -> Iterator[Row]:
        """The rows of a table of `width` columns. Those that are hidden, or a part of its header, are empty."""
        for other in self.ways:
            if other != way:
                note("this sheet is not read. If it has examples, save it as a file.", f"{self._path}, sheet {other!r}")
        sheet = self._sheets[way]
        first = sheet.header_end(start) if headed else start
        sheet.spread_across(first, width)
        for number, row in enumerate(sheet.rows[start:], start):
            if number in sheet.looks.hidden_rows and number >= first and any(row):
                note("this row is hidden, and is not read. Show it if it is an example.", self.place(way, number + 1))
            if number in sheet.looks.hidden_rows or number < first:
                row = []
            if any(row[width:]) and not row[width]:
                note("a cell lies apart from the table, and is not read.", self.place(way, number + 1))
                row = row[:width]
            yield number + 1, row + [""] * (width - len(row))


class Columns:
    """Parquet or Arrow."""

    ways = ("",)

    def __init__(self, path: Path, kind: str):
        self._path, self._batches = path, read_batches(path, kind)
        self._names = next(self._batches)

    def place(self, way: str, line: int) -> str:
        return f"{self._path}, row {line}"

    def head(self, way: str) -> list[list[str]]:
        return [self._names]

    def rows(self, way: str, start: int, bulk: Bulk | None) -> Iterator[Row]:
        line = 1
        for batch in self._batches:
            if len(batch) and not (bulk and bulk(batch)):
                yield from enumerate(map(list, zip(*map(cells_of, batch.columns), strict=True)), line)
            line += len(batch)
