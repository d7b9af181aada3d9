"""The table in a file: where it starts, which column is which, and which lines are not rows of data."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from fedloom.datasets.cells import number_values
from fedloom.datasets.reporting import note
from fedloom.datasets.row_sources import ArrowRows, Row, RowSource, TakeMany, TextRows, open_sources
from fedloom.datasets.workbooks import UNCOMPUTED, ErrorCell, Uncomputed
from fedloom.errors import InputError, suggest

_COMMENT = re.compile(r"#+\s+\S")  # Not a spreadsheet's #DIV/0! or ####.
_START_OF_NUMBER = re.compile(r"[-+.?\d]")
#: The end of a Markdown code fence, and the end-of-file mark of DOS.
_END_MARKS = ("```", "\x1a")


class OtherTableError(InputError):
    """The file lacks a column that was asked for."""


class _Start(NamedTuple):
    """The row where a table begins."""

    source: RowSource
    #: Its place in the source's head, from 0.
    offset: int

    @property
    def cells(self) -> list[str]:
        return self.source.head[self.offset]

    @property
    def place(self) -> str:
        return self.source.place(self.offset + 1)


def _starts(sources: Sequence[RowSource], depth: int | None = None) -> Iterator[_Start]:
    for source in sources:
        for offset in range(len(source.head[:depth])):
            yield _Start(source, offset)


class TableFile:
    """The rows of a file that has the `wanted` columns.

    `columns` names all columns of a file that has no header, and such a file may lack the column `optional`.
    Without `search`, no row of data is compared with the names: the header is the first line, or there is none if
    `columns` is given. With `takes_any_row`, a row of the wrong width is one of empty cells.
    """

    def __init__(
        self,
        path: Path,
        wanted: Sequence[str],
        columns: Sequence[str] | None = None,
        encoding: str | None = None,
        optional: str | None = None,
        search: bool = True,
        takes_any_row: bool = False,
    ):
        self.path = path
        self.takes_any_row = takes_any_row
        #: Whether the number of rows must not depend on that of `columns`.
        self._ignores_width = bool(columns) and not search
        sources = open_sources(path, encoding)
        if any(isinstance(source, ArrowRows) for source in sources):
            columns = None  # Such a file always names its columns.

        start = None
        if search:
            start = _find_header(sources, wanted)
        elif not columns:
            start = None if _begins_with_data(sources) else _find_header(sources, wanted, depth=1)
        self._has_header = start is not None

        if start:
            #: The names of all columns, as they are written.
            self.header = _header_at(start)
            #: The keys of a row that repeats the header, as where files were joined.
            self._header_keys = _keys(start.cells)
        elif columns:
            if search:
                start, self.header = _find_rows_without_header(sources, wanted, columns, optional)
            else:
                start, self.header = _first_row_of_any_width(sources), list(columns)
            if not start:
                advice = f", and no row with the {len(self.header)} cells of task.columns"
                raise _no_header(path, sources, wanted, advice)
            self._header_keys = _keys(self.header) if search else []
        elif not search and _begins_with_data(sources):
            raise OtherTableError(
                f"{path}: here the header must be the first line, and have no number. "
                "Mend it, or name all columns in task.columns."
            )
        else:
            raise _no_header(path, sources, wanted, ". If the file has no header, name all its columns in task.columns")
        self.source = start.source
        self._start = start.offset

        for line, cells in enumerate(self.source.head[: self._start], 1):
            if search and _is_data(cells, len(self.header)):
                raise self.error(line, f"this row is above the header, on line {self._start + 1}. Move it.")
        #: The places of the wanted columns.
        self.picks = [self._place_of_column(name) for name in wanted]
        self._needed = max(self.picks) + 1
        #: The lines among the rows that were passed over: empty rows, comments and further headers.
        self.skipped: list[int] = []

    def rows(self, take_many: TakeMany | None = None, as_written: bool = False) -> Iterator[Row]:
        """Each row that `take_many` does not take, with a cell for every column unless `as_written`. Runs once."""
        width = len(self.header)
        for line, cells in self.source.rows(self._start, width, self._has_header, take_many):
            if _is_filler(cells, len(cells) if self._ignores_width else width) or self._is_header(cells):
                if line > self._start + 1:
                    self.skipped.append(line)
                continue
            if as_written:
                yield line, cells
                continue
            if not self.fits(cells):
                if not self.takes_any_row:
                    raise self.error(line, _wrong_width(cells, width, "the table"))
                note(f"this row does not have the table's {width} cells, and teaches nothing.", self.place(line))
                cells = [""] * width
            if cells[0].startswith("#") and _COMMENT.match(cells[0]):
                note("this row begins like a comment, and is read. Remove it if it is no example.", self.place(line))
            if len(cells) < width:
                note("this row ends early, but has every column that is read. Check its cells.", self.place(line))
            yield line, cells[:width] + [""] * (width - len(cells))

    def fits(self, cells: list[str]) -> bool:
        """Whether a row has every wanted column, and nothing beyond the table's last."""
        return len(cells) >= self._needed and not any(cells[len(self.header) :])

    def place(self, line: int) -> str:
        return self.source.place(line)

    def error(self, line: int, cause: str) -> InputError:
        return InputError(f"{self.place(line)}: {cause}")

    def _is_header(self, cells: list[str]) -> bool:
        # The first cell alone rules out nearly every row, and is much quicker to compare.
        if not self._header_keys or column_key(cells[0]) != self._header_keys[0]:
            return False
        return _keys(cells) == self._header_keys

    def _place_of_column(self, name: str) -> int:
        keys = self._column_keys
        key = column_key(name)
        if key not in keys:
            raise InputError(f"task.columns lacks the column '{name}'. Add it at its place.")
        if keys.count(key) > 1:
            raise self.error(self._start + 1, f"the column '{name}' is there twice. Rename one.")
        return keys.index(key)

    @cached_property
    def _column_keys(self) -> list[str]:
        return [column_key(name) for name in self.header]


def _find_header(sources: Sequence[RowSource], wanted: Sequence[str], depth: int | None = None) -> _Start | None:
    """The first row that has all the wanted names, among the first `depth` rows of each source."""
    wanted_keys = {column_key(name) for name in wanted}
    for start in _starts(sources, depth):
        if wanted_keys.issubset(_keys(start.cells)):
            return start
    return None


def _header_at(start: _Start) -> list[str]:
    """A name for each cell of the rows below. NumPy begins a header with "# ", and R's row names have no header."""
    source = start.source
    header = start.cells[: len(_keys(start.cells))]
    rows = [row for row in source.head[start.offset + 1 :] if not _is_filler(row, len(header))]
    if not isinstance(source, TextRows) or not rows:
        return header
    if header[0] == "#" and all(len(row) < len(header) for row in rows):
        return header[1:]
    if any(len(row) != len(header) + 1 for row in rows) or not any(row[-1] for row in rows):
        return header

    first_cells = [row[0] for row in rows]
    are_quoted = all(line.startswith('"') for line in source.lines[start.offset :] if line.strip())
    are_names = are_quoted and len(set(first_cells)) == len(rows)
    are_counted = len(rows) > 1 and first_cells == [str(number) for number in range(1, len(rows) + 1)]
    # Between commas, a decimal comma would make each row one too long as well.
    if are_names or (are_counted and source.separator != ","):
        return ["", *header]
    return header


def _first_row_of_any_width(sources: Sequence[RowSource]) -> _Start | None:
    """The first row with several cells, in the source that has the most rows of one width."""

    def rows_of_one_width(source: RowSource) -> int:
        return max(Counter(len(cells) for cells in source.head if len(cells) > 1).values(), default=0)

    likeliest = sorted(sources, key=rows_of_one_width, reverse=True)[:1]
    starts = (start for start in _starts(likeliest) if _count_filled(start.cells) > 1)
    return next((start for start in starts if not _is_comment(start.cells)), None)


def _begins_with_data(sources: Sequence[RowSource]) -> bool:
    """Whether the first line has a number. To take it for a header would let the wanted names test its cells."""
    start = _first_row_of_any_width(sources)
    return start is not None and start.offset == 0 and any(map(number_values, start.cells))


def _find_rows_without_header(
    sources: Sequence[RowSource], wanted: Sequence[str], columns: Sequence[str], optional: str | None
) -> tuple[_Start | None, list[str]]:
    """The first row of data, and its columns: all of `columns`, or all but the `optional` one."""
    if not optional:
        wanted_keys = {column_key(name) for name in wanted}
        needed = max((at + 1 for at, name in enumerate(columns) if column_key(name) in wanted_keys), default=0)
        return _find_first_row(sources, len(columns), needed), list(columns)
    try:
        return _find_first_row(sources, len(columns), len(columns)), list(columns)
    except InputError:
        others = [name for name in columns if column_key(name) != column_key(optional)]
        if len(others) == len(columns):
            raise
        return _find_first_row(sources, len(others), len(others)), others


def _find_first_row(sources: Sequence[RowSource], width: int, needed: int) -> _Start | None:
    """The first row that has `width` cells, or ends early after the `needed` ones.

    Titles and comments are passed over. A row of several cells that does not fit is an error, and no title.
    """
    by_spaces = [source for source in sources if source.separator == " "]
    first_by_spaces = next((start for start in _starts(by_spaces) if _is_data(start.cells, width)), None)
    depth = max((len(source.head) for source in sources), default=0)
    for offset in range(depth):
        starts = [_Start(source, offset) for source in sources if offset < len(source.head)]
        starts = [start for start in starts if _count_filled(start.cells) > 1]
        if any(_is_comment(start.cells) for start in starts):
            continue
        # Spaces part the cells of a row of numbers, but not the words of a title.
        starts = [start for start in starts if start.source not in by_spaces or _START_OF_NUMBER.match(start.cells[0])]
        if not starts:
            continue

        for start in starts:
            ends_early = needed <= len(start.cells) < width and any(_fits(row, width) for row in start.source.head)
            if _fits(start.cells, width) or ends_early:
                if start.source in by_spaces and first_by_spaces and first_by_spaces.offset < offset:
                    return first_by_spaces
                return start
        if first_by_spaces:
            return first_by_spaces
        widest = max(starts, key=lambda start: len(start.cells))
        raise InputError(f"{widest.place}: {_wrong_width(widest.cells, width, 'task.columns')}")
    return first_by_spaces


def _no_header(path: Path, sources: Sequence[RowSource], wanted: Sequence[str], advice: str) -> OtherTableError:
    """Says what the row that is most like the header lacks."""
    lines = sources[0].lines if sources and isinstance(sources[0], TextRows) else []
    text = "".join(lines).lstrip()
    if text.startswith(("<", "{", "[{", "[\n")):
        return OtherTableError(
            f"{path} looks like HTML, XML or JSON, and is no table. Save it as CSV, Parquet or .xlsx."
        )
    if not text and not any(_keys(start.cells) for start in _starts(sources)):
        return OtherTableError(f"{path} is empty.")

    wanted_keys = {column_key(name) for name in wanted}
    best = max(_starts(sources), key=lambda start: (len(wanted_keys.intersection(_keys(start.cells))), -start.offset))
    keys = _keys(best.cells)
    absent = next((name for name in wanted if column_key(name) not in keys), None)
    if absent is None:
        return OtherTableError(f"{best.place}: here the header must be the first line. Move it.")

    hint = suggest(absent, keys[:50])
    may_be_garbled = bool(lines) and not lines[best.offset].isascii()
    if isinstance(best.source, ArrowRows):
        message = f"{path} has no column '{absent}'. {hint}"
    elif wanted_keys.intersection(keys):
        message = f"{best.place}: the header has no column '{absent}'. {hint}"
        if may_be_garbled:
            message += " If the file is not in UTF-8 or Windows-1252, set task.encoding."
    else:
        message = f"{path} has no header with the column '{absent}'{advice}."
        if may_be_garbled:
            message += " If its letters come out wrong, set task.encoding."
    return OtherTableError(message)


def read_named_rows(path: Path, names: Collection[str], encoding: str | None) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row's place, and its cells by name with their spaces. The header is the row with the most of `names`."""

    def rank(start: _Start) -> tuple[int, int, int]:
        known = sum(cell.lower() in names for cell in start.cells)
        return known, -start.offset, len(start.cells)

    sources = [source for source in open_sources(path, encoding, keep_spaces=True) if source.separator != " "]
    start = max((start for start in _starts(sources) if any(start.cells)), key=rank, default=None)
    if start is None:
        raise InputError(f"{path} is empty.")
    source = start.source
    if len(start.cells) == 1 and isinstance(source, TextRows):
        source = source.as_one_column()
    header_keys = _keys(start.cells)
    header = start.cells[: len(header_keys)]
    width = len(header)
    lowered = [name.lower() for name in header if name]
    if len(set(lowered)) < len(lowered):
        raise InputError(f"{start.place}: two columns have the same name. Rename one.")

    for line, cells in source.rows(start.offset, width, has_header=True):
        if "".join(cells).strip() in ("", *_END_MARKS):
            continue
        if _keys([cell[:200] for cell in cells]) == header_keys:  # The key of a long text would be slow to make.
            continue
        where = source.place(line)
        if _fits(cells, width):
            yield where, _check_workbook_cells(dict(zip(header, cells, strict=False)), names, where)
        elif _is_filler(cells, width):
            note("this line is taken for a comment.", where)
        else:
            raise InputError(f"{where}: {_wrong_width(cells, width, 'the table')}")


def _check_workbook_cells(cells: dict[str, str], used: Collection[str], where: str) -> dict[str, str]:
    """Refuses a formula with no result and notes an error, in the columns that are `used`."""
    for name, cell in cells.items():
        if isinstance(cell, Uncomputed):
            if name.lower() in used:
                raise InputError(f"{where}, column '{name}': {UNCOMPUTED}.")
            cells[name] = ""
        elif isinstance(cell, ErrorCell) and name.lower() in used:
            note("a cell has an error, and is taken for empty.", where)
    return cells


def column_key(name: str) -> str:
    """The form in which names are compared. Letter case, and spaces for underscores or hyphens, make no difference."""
    plain = unicodedata.normalize("NFKC", name).casefold()
    words = plain.replace("_", " ").replace("-", " ").strip("\ufeff# ").split()
    return "_".join(words)


def _keys(cells: Sequence[str]) -> list[str]:
    """The cells as columns' keys, without the empty ones at the end."""
    keys = [column_key(cell) for cell in cells]
    while keys and not keys[-1]:
        keys.pop()
    return keys


def _count_filled(cells: list[str]) -> int:
    return len(cells) - cells.count("")


def _fits(cells: list[str], width: int) -> bool:
    return len(cells) >= width and not any(cells[width:])


def _is_comment(cells: list[str]) -> bool:
    return cells[0].startswith("#") and bool(_COMMENT.match(" ".join(cells)))


def _is_data(cells: list[str], width: int) -> bool:
    """Whether the row is as wide as the table, mostly filled, and has a number."""
    if not _fits(cells, width) or _count_filled(cells) <= width / 2:
        return False
    return any(map(number_values, cells)) and not _is_comment(cells)


def _is_filler(cells: list[str], width: int) -> bool:
    """Whether the row is empty, an end mark or a comment. A whole row of cells after a "#" is no comment."""
    if not any(cells) or (len(cells) == 1 and cells[0] in _END_MARKS):
        return True
    return _is_comment(cells) and not (_fits(cells, width) and any(cells[1:]))


def _wrong_width(cells: list[str], width: int, source: str) -> str:
    return f"{source} has {width} columns, and this row has {len(cells)}. Mend or remove the row."
