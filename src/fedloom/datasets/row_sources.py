"""A file as rows of cells. It may offer several sources of rows: one for each separator, or for each sheet."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from fedloom.datasets.cells import GAPS, number_values
from fedloom.datasets.csv_parser import Dialect
from fedloom.datasets.formats import cells_of, format_of, read_batches
from fedloom.datasets.reporting import note
from fedloom.datasets.text import MAX_LINE, read_whole_lines
from fedloom.datasets.workbooks import Sheet, read_sheets
from fedloom.errors import InputError

#: A table must start within this many lines.
HEAD = 100
#: Each cell of the head is kept. So the head of a very wide table ends at this many characters, or at the fewest lines.
_HEAD_CHARACTERS = 2**20
_FEWEST_HEAD_LINES = 10
#: Less text than this is converted row by row.
MIN_BULK = 2**16

#: In the order in which they are tried. Decimal commas can pass for separators, so the comma comes late.
_SEPARATORS = ";\t|, "
#: ASCII's unit separator. It serves a table of one column, in whose texts a comma or a semicolon is just that.
_NO_SEPARATOR = "\x1f"
_CHECK_QUOTES = "Check this row's quotes, and that the file is whole."

#: A line's number, and its cells.
Row = tuple[int, list[str]]
#: Is offered many rows, as whole lines or as an Arrow batch, with the number of the first line.
#: It takes all of them and returns their count, or takes none and returns 0.
TakeMany = Callable[[Any, int], int]


class RowSource(ABC):
    """One way to read a file as rows."""

    #: None unless the file is text.
    separator: str | None = None

    @abstractmethod
    def place(self, line: int) -> str:
        """Where a row is, for a message."""

    @property
    @abstractmethod
    def head(self) -> list[list[str]]:
        """The row that would begin on each of the first lines."""

    @abstractmethod
    def rows(self, start: int, width: int, has_header: bool, take_many: TakeMany | None = None) -> Iterator[Row]:
        """The rows of a table that begins at `head[start]`, but for those that `take_many` takes. Can be run once."""

    def cells_in(self, many: Any) -> Iterator[list[str]]:
        """The rows in what `take_many` took, as `rows` would have given them."""
        raise NotImplementedError


def open_sources(path: Path, encoding: str | None, keep_spaces: bool = False) -> list[RowSource]:
    kind = format_of(path)
    if kind == "workbook":
        sheets = read_sheets(path, keep_spaces)
        return [SheetRows(path, name, sheets) for name in sheets]
    if kind != "text":
        return [ArrowRows(path, kind)]

    lines, blocks = _take_head(read_whole_lines(path, encoding, table=True))
    separators = _SEPARATORS
    if not keep_spaces and _tabs_are_blanks(lines):
        separators = separators.replace("\t", "")
    return [TextRows(path, lines, blocks, separator, keep_spaces) for separator in separators]


def _take_head(blocks: Iterator[str]) -> tuple[list[str], Iterator[str]]:
    """The first lines, and blocks of the others."""
    lines = []
    characters = 0
    for block in blocks:
        start = 0
        while start < len(block):
            newline = block.find("\n", start)
            end = len(block) if newline < 0 else newline + 1
            lines.append(block[start:end])
            characters += end - start
            start = end
            if len(lines) == HEAD or (len(lines) >= _FEWEST_HEAD_LINES and characters >= _HEAD_CHARACTERS):
                return lines, chain([block[start:]], blocks)
    return lines, blocks


class TextRows(RowSource):
    """A text file, split by one separator. `lines` are its first lines, and `blocks` has the others."""

    separator: str

    def __init__(self, path: Path, lines: list[str], blocks: Iterator[str], separator: str, keep_spaces: bool):
        self.lines = lines
        self.separator = separator
        self._path = path
        self._blocks = blocks
        self._keep_spaces = keep_spaces

    def as_one_column(self) -> "TextRows":
        return TextRows(self._path, self.lines, self._blocks, _NO_SEPARATOR, self._keep_spaces)

    def place(self, line: int) -> str:
        return f"{self._path}, line {line}"

    @cached_property
    def head(self) -> list[list[str]]:
        dialect = Dialect(self.separator)
        lines = [dialect.tidy(line) for line in self.lines]
        text = "".join(lines)
        rows = []
        start = 0
        for line in lines:
            if '"' in line:
                rows.append(dialect.first_row(text, start) or "")
            else:
                rows.append(line.removesuffix("\n"))
            start += len(line)
        return [_stripped(cells) for cells in dialect.split(rows)]

    def rows(self, start: int, width: int, has_header: bool, take_many: TakeMany | None = None) -> Iterator[Row]:
        # Spaces after a separator belong to a text, unless the header has them too.
        skip_spaces = not self._keep_spaces or f"{self.separator} " in self.lines[start]
        dialect = Dialect(self.separator, skip_spaces)
        blocks = chain(["".join(self.lines[start:])], filter(None, self._blocks))
        line = start + 1
        unfinished = ""  # a row whose quoted cell goes on in the next block
        for number, block in enumerate(blocks):
            # The first block may hold the header.
            if take_many and number > 0 and not unfinished and len(block) >= MIN_BULK:
                taken = take_many(block, line)
                line += taken
                if taken:
                    continue

            texts, unfinished = dialect.find_rows(unfinished + dialect.tidy(block))
            for text, cells in zip(texts, dialect.split(texts), strict=True):
                if "\n" in text:
                    self._check_for_joined_rows(text, line)
                yield line, cells if self._keep_spaces else _stripped(cells)
                line += text.count("\n") + 1
            if unfinished and not dialect.ends_inside_quotes(unfinished):
                raise InputError(f"{self.place(line)}: a cell goes on after its closing quote. {_CHECK_QUOTES}")
            if len(unfinished) > MAX_LINE:
                break
        if unfinished:
            raise InputError(f"{self.place(line)}: a quote is not closed. {_CHECK_QUOTES}")

    def cells_in(self, many: str) -> Iterator[list[str]]:
        dialect = Dialect(self.separator)
        texts, _ = dialect.find_rows(dialect.tidy(many))
        rows = dialect.split(texts) if '"' in many else (text.split(self.separator) for text in texts)
        yield from map(_stripped, rows)

    def _check_for_joined_rows(self, text: str, line: int) -> None:
        if not _would_be_rows(text.split("\n"), self.separator):
            return
        cause = "a quote joins this row and the next, as a ditto or an inch mark would"
        if not self._keep_spaces:
            raise InputError(f"{self.place(line)}: {cause}. {_CHECK_QUOTES}")
        # The cells are texts, and a model's answer may well hold a table of its own.
        note(f"{cause}. They are read as one. Check this row's quotes.", self.place(line))


def _stripped(cells: list[str]) -> list[str]:
    return list(map(str.strip, cells))


def _is_number_or_gap(cell: str) -> bool:
    return bool(number_values(cell)) or cell.casefold() in GAPS


def _tabs_are_blanks(lines: list[str]) -> bool:
    """Whether the lines are equally wide only if blanks part cells too, and no blank lies within a text."""
    rows = [line.rstrip() for line in lines if line.strip() and not line.startswith("#")]
    widths_by_blanks = {len(row.split()) for row in rows}
    widths_by_tabs = {row.count("\t") for row in rows}
    if len(widths_by_blanks) != 1 or len(widths_by_tabs) == 1:
        return False
    cells_with_blanks = [cell for row in rows[1:] for cell in row.split("\t") if " " in cell.strip()]
    return all(_is_number_or_gap(word) for cell in cells_with_blanks for word in cell.split())


def _would_be_rows(lines: list[str], separator: str) -> bool:
    """Whether the lines of one quoted cell would be rows without the quotes.

    They would if the quotes stand alone in one column, or if the lines have numbers in the same columns.
    """
    between = " +" if separator == " " else re.escape(separator)
    first, *others = (_stripped(re.split(between, line.strip(" "))) for line in lines)
    last = others[-1]
    if len(first) == len(last) > 1 and ('"', '"') in zip(first, last, strict=True):
        return True
    number_places = [at for at, cell in enumerate(first) if number_values(cell)]
    if not number_places:
        return False
    for row in filter(any, others):
        if len(row) != len(first) or not all(_is_number_or_gap(row[at]) for at in number_places):
            return False
    return True


class SheetRows(RowSource):
    """One of a workbook's `sheets`."""

    def __init__(self, path: Path, name: str, sheets: dict[str, Sheet]):
        self._path = path
        self._name = name
        self._sheet = sheets[name]
        self._other_names = [other for other in sheets if other != name]

    def place(self, line: int) -> str:
        return f"{self._path}, sheet {self._name!r}, row {line}"

    @cached_property
    def head(self) -> list[list[str]]:
        rows = [_stripped(row) for row in self._sheet.rows[:HEAD]]
        shown = [[] if number in self._sheet.layout.hidden_rows else row for number, row in enumerate(rows)]
        # A hidden first row may be the header, unless one that is shown has taken its place.
        first = next((number for number, row in enumerate(rows) if any(row)), None)
        first_shown = next(filter(any, shown), [])
        if first is not None and set(filter(None, rows[first])).isdisjoint(first_shown):
            shown[first] = rows[first]
        return shown

    def rows(self, start: int, width: int, has_header: bool, take_many: TakeMany | None = None) -> Iterator[Row]:
        """Rows that are hidden, or a part of the header, come as empty rows."""
        for other in self._other_names:
            note("this sheet is not read. If it has examples, save it as a file.", f"{self._path}, sheet {other!r}")
        sheet = self._sheet
        first_data = sheet.header_end(start) if has_header else start
        sheet.spread_across(first_data, width)
        for number, row in enumerate(sheet.rows[start:], start):
            line = number + 1
            if number < first_data:
                row = []
            elif number in sheet.layout.hidden_rows:
                if any(row):
                    note("this row is hidden, and is not read. Show it if it is an example.", self.place(line))
                row = []
            if any(row[width:]) and not row[width]:
                note("a cell lies apart from the table, and is not read.", self.place(line))
                row = row[:width]
            yield line, row + [""] * (width - len(row))


class ArrowRows(RowSource):
    """A Parquet or Arrow file."""

    def __init__(self, path: Path, kind: str):
        self._path = path
        self._batches = read_batches(path, kind)
        self._names = next(self._batches)

    def place(self, line: int) -> str:
        return f"{self._path}, row {line}"

    @property
    def head(self) -> list[list[str]]:
        return [self._names]

    def rows(self, start: int, width: int, has_header: bool, take_many: TakeMany | None = None) -> Iterator[Row]:
        line = 1
        for batch in filter(len, self._batches):
            if not take_many or not take_many(batch, line):
                yield from enumerate(self.cells_in(batch), line)
            line += len(batch)

    def cells_in(self, many: Any) -> Iterator[list[str]]:
        yield from map(list, zip(*map(cells_of, many.columns), strict=True))
