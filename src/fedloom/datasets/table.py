"""The table in a file: where it starts, which column is which, and which rows are none."""

import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from fedloom.datasets.cells import readings
from fedloom.datasets.grids import Bulk, Columns, Delimited, Row, open_grid, rows_of
from fedloom.datasets.reading import note
from fedloom.datasets.workbooks import UNCOMPUTED, ErrorCell, Uncomputed
from fedloom.errors import InputError, suggest

_COMMENT = re.compile(r"#+\s+\S")  # Not a spreadsheet's #DIV/0! or ####.
#: For a table of one column, in whose texts a comma or a semicolon is just that. No text has a zero byte.
_NO_SEPARATOR = "\0"


class OtherTableError(InputError):
    """The file lacks a column that was asked for."""


class Table:
    """The rows of a file that has the `wanted` columns. `columns` names all of them, for a file with no header.

    Such a file may lack the column `optional`. Without `search`, no row of data is compared with the names: the
    header is the first line, or there is none if `columns` is given.
    """

    def __init__(
        self,
        path: Path,
        wanted: Sequence[str],
        columns: Sequence[str] | None = None,
        encoding: str | None = None,
        optional: str | None = None,
        search: bool = True,
    ):
        self.path, self.grid = path, open_grid(path, encoding)
        keys = [column_key(name) for name in wanted]
        heads = {way: self.grid.head(way) for way in self.grid.ways}
        depth = None if search else int(not columns or isinstance(self.grid, Columns))
        starts = ((way, index, row) for way, head in heads.items() for index, row in enumerate(head[:depth]))
        found = next((start for start in starts if set(keys) <= set(_names(start[2]))), None)
        self._headed = found is not None
        if found:
            self.way, self._start, header = found
            self._again = _names(header)
            #: The names of all columns, as they are written.
            self.header = _aligned(header[: len(self._again)], heads[self.way][self._start + 1 :], self.way, self.grid)
        elif columns and not isinstance(self.grid, Columns):
            shorter = [name for name in columns if optional is None or column_key(name) != column_key(optional)]
            needed = max((at + 1 for at, name in enumerate(columns) if column_key(name) in keys), default=0)
            try:
                first = self._first_row(heads, len(columns), len(columns) if optional else needed)
            except InputError:
                if len(shorter) == len(columns):
                    raise
                first = self._first_row(heads, len(columns := shorter), len(shorter))
            if not first:
                raise self._no_header(heads, wanted, f", and no row with the {len(columns)} cells of task.columns")
            (self.way, self._start), self.header, self._again = (
                first,
                list(columns),
                _names(columns) if search else [""],
            )
        else:
            raise self._no_header(heads, wanted, ". If the file has no header, name all its columns in task.columns")
        names = [column_key(name) for name in self.header]
        for index, row in enumerate(heads[self.way][: self._start], 1):
            if _is_data(row, len(names)):
                raise self.error(index, f"this row is above the header, on line {self._start + 1}. Move it.")
        for key, name in zip(keys, wanted, strict=True):
            if key not in names:
                raise InputError(f"task.columns lacks the column '{name}'. Add it at its place.")
            if names.count(key) > 1:
                raise self.error(self._start + 1, f"the column '{name}' is there twice. Rename one.")
        #: The places of the wanted columns.
        self.picks = [names.index(key) for key in keys]
        #: The lines among the rows that were passed over: empty rows, comments and further headers.
        self.skipped: list[int] = []

    def rows(self, bulk: Bulk | None = None) -> Iterator[Row]:
        """Each row that `bulk` does not take, with a cell for every column. Can be run once."""
        width, needed = len(self.header), max(self.picks) + 1
        for line, cells in rows_of(self.grid, self.way, self._start, width, self._headed, bulk):
            # The header comes again where files were joined.
            if _is_filler(cells, width) or (column_key(cells[0]) == self._again[0] and _names(cells) == self._again):
                self.skipped += [line] * (line > self._start + 1)
                continue
            if len(cells) < needed or any(cells[width:]):
                raise self.error(line, _wrong_width(cells, width, "the table"))
            if cells[0][:1] == "#" and _COMMENT.match(cells[0]):
                note("this row begins like a comment, and is read. Remove it if it is no example.", self.place(line))
            if len(cells) < width:
                note("this row ends early, but has every column that is read. Check its cells.", self.place(line))
            yield line, cells[:width] + [""] * (width - len(cells))

    def place(self, line: int | None) -> str:
        return str(self.path) if line is None else self.grid.place(self.way, line)

    def error(self, line: int, cause: str) -> InputError:
        return InputError(f"{self.place(line)}: {cause}")

    def _first_row(self, heads: dict[str, list[list[str]]], width: int, needed: int) -> tuple[str, int] | None:
        """Spaces part the cells of a row of numbers, but not the words of a title."""
        spaced = ((" ", index) for index, row in enumerate(heads.get(" ", [])) if _is_data(row, width))
        for index in range(max(map(len, heads.values()), default=0)):
            rows = {way: head[index] for way, head in heads.items() if head[index:] and sum(map(bool, head[index])) > 1}
            if any(_COMMENT.match(" ".join(row)) for row in rows.values()):
                continue
            if " " in rows and not re.match(r"[-+.?\d]", rows[" "][0]):
                del rows[" "]
            for way, row in rows.items():
                if _fits(row, width) or (needed <= len(row) < width and any(_fits(one, width) for one in heads[way])):
                    return min((way, index), next(spaced, (way, index))) if way == " " else (way, index)
            if rows and not (earlier := next(spaced, None)):
                way = max(rows, key=lambda way: len(rows[way]))
                raise InputError(f"{self.grid.place(way, index + 1)}: {_wrong_width(rows[way], width, 'task.columns')}")
            if rows:
                return earlier
        return next(spaced, None)

    def _no_header(self, heads: dict[str, list[list[str]]], wanted: Sequence[str], advice: str) -> InputError:
        keys = set(map(column_key, wanted))
        rows = [(way, index, _names(row)) for way, head in heads.items() for index, row in enumerate(head, 1)]
        if not any(names for *_, names in rows) and not "".join(getattr(self.grid, "lines", "")).strip():
            return OtherTableError(f"{self.path} is empty.")
        way, index, names = max(rows, key=lambda found: (len(keys.intersection(found[2])), -found[1]))
        if (absent := next((name for name in wanted if column_key(name) not in names), None)) is None:
            return OtherTableError(f"{self.grid.place(way, index)}: here the header must be the first line. Move it.")
        hint = suggest(absent, names[:50])
        if isinstance(self.grid, Delimited) and not "".join(self.grid.lines[index - 1 : index]).isascii():
            hint += " If the file is not in UTF-8 or Windows-1252, set task.encoding."
        if isinstance(self.grid, Delimited) and "".join(self.grid.lines).lstrip().startswith(("<", "{", "[{", "[\n")):
            message = f"{self.path} looks like HTML, XML or JSON, and is no table. Save it as CSV, Parquet or .xlsx."
        elif isinstance(self.grid, Columns):
            message = f"{self.path} has no column '{absent}'. {hint}"
        elif keys.intersection(names):
            message = f"{self.grid.place(way, index)}: the header has no column '{absent}'. {hint}"
        else:
            message = f"{self.path} has no header with the column '{absent}'{advice}."
            message += " If its letters come out wrong, set task.encoding." * ("task.encoding" in hint)
        return OtherTableError(message)


def read_named_rows(path: Path, names: Collection[str], encoding: str | None) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row's place and its cells by name, with their spaces. The header has the most of `names`."""
    grid = open_grid(path, encoding, keep_spaces=True)
    starts = [
        (sum(cell.lower() in names for cell in row), -index, len(row), way, row)
        for way in grid.ways
        for index, row in enumerate(grid.head(way))
        if any(row) and way != " "
    ]
    if not starts:
        raise InputError(f"{path} is empty.")
    *_, way, header = best = max(starts, key=lambda start: start[:3])
    if len(header) == 1 and isinstance(grid, Delimited):
        way = _NO_SEPARATOR
    header = header[: len(again := _names(header))]
    if len(named := [name.lower() for name in header if name]) > len(set(named)):
        raise InputError(f"{grid.place(way, 1 - best[1])}: two columns have the same name. Rename one.")
    for line, cells in rows_of(grid, way, -best[1], len(header), headed=True):
        if "".join(cells).strip() not in ("", "```", "\x1a") and _names([cell[:200] for cell in cells]) != again:
            if not _fits(cells, len(header)):
                if _is_filler(cells, len(header)):
                    note("this line is taken for a comment.", grid.place(way, line))
                    continue
                raise InputError(f"{grid.place(way, line)}: {_wrong_width(cells, len(header), 'the table')}")
            where = grid.place(way, line)
            yield where, _computed(dict(zip(header, cells, strict=False)), names, where)


def _computed(cells: dict[str, str], names: Collection[str], where: str) -> dict[str, str]:
    for name, cell in cells.items():
        if isinstance(cell, Uncomputed):
            if name.lower() in names:
                raise InputError(f"{where}, column '{name}': {UNCOMPUTED}.")
            cells[name] = ""
        elif isinstance(cell, ErrorCell) and name.lower() in names:
            note("a cell has an error, and is taken for empty.", where)
    return cells


def column_key(name: str) -> str:
    """Letter case, and spaces for underscores or hyphens, do not make another column."""
    words = unicodedata.normalize("NFKC", name).casefold().replace("_", " ").replace("-", " ").strip("\ufeff# ").split()
    return "_".join(words)


def _names(cells: Sequence[str]) -> list[str]:
    names = [column_key(cell) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _aligned(header: list[str], below: list[list[str]], way: str, grid: object) -> list[str]:
    """NumPy begins a header with "# ", and R gives its row names no header."""
    rows = [row for row in below if not _is_filler(row, len(header))]
    if not isinstance(grid, Delimited) or not rows:
        return header
    if header[0] == "#" and all(len(row) < len(header) for row in rows):
        return header[1:]
    if all(len(row) == len(header) + 1 for row in rows) and any(row[-1] for row in rows):
        quoted = all(line.startswith('"') for line in grid.lines[-len(below) - 1 :] if line.strip())
        # A decimal comma would make a row too long as well.
        counted = way != "," and len(rows) > 1 and all(row[0] == str(at) for at, row in enumerate(rows, 1))
        if (quoted and len({row[0] for row in rows}) == len(rows)) or counted:
            return ["", *header]
    return header


def _fits(cells: list[str], width: int) -> bool:
    return len(cells) >= width and not any(cells[width:])


def _is_data(cells: list[str], width: int) -> bool:
    is_full = _fits(cells, width) and sum(map(bool, cells)) > width / 2
    return is_full and any(map(readings, cells)) and not _COMMENT.match(" ".join(cells))


def _is_filler(cells: list[str], width: int) -> bool:
    """An empty row, a comment, the end of a Markdown code fence, or the end-of-file mark of DOS."""
    if not any(cells) or cells in (["```"], ["\x1a"]):
        return True
    return (
        cells[0][:1] == "#" and bool(_COMMENT.match(" ".join(cells))) and not (_fits(cells, width) and any(cells[1:]))
    )


def _wrong_width(cells: list[str], width: int, source: str) -> str:
    return f"{source} has {width} columns, and this row has {len(cells)}. Mend or remove the row."
