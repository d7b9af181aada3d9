"""Delimited tables as people save them: any usual separator, titles above the header, empty rows."""

import csv
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from fedloom.datasets.cells import readings, totals_label
from fedloom.datasets.text import read_lines
from fedloom.errors import InputError, suggest

#: The table must start within this many lines.
MAX_TITLE_LINES = 100

_SEPARATORS = ";\t|, "  # Decimal commas can pass for separators, so the comma is tried late.
_COMMENT = re.compile(r"#+\s+\S")  # Not a spreadsheet's #DIV/0! or ####.
#: Where a table starts: the line's index, the separator and the columns' keys.
_Start = tuple[int, str, list[str]]
#: A line's number, and its cells.
Row = tuple[int, list[str]]


class Table:
    """The `wanted` columns of a file. `columns` names all of them, for a file that has no header.

    With `whole`, all of a row's cells follow the wanted ones. A file with no header may lack the column `optional`.
    """

    def __init__(
        self,
        path: Path,
        wanted: Sequence[str],
        columns: Sequence[str] | None = None,
        whole: bool = False,
        optional: str | None = None,
    ):
        self.path = path
        lines = (line for _, line in read_lines(path, windows_1252=True))
        head = list(islice(lines, MAX_TITLE_LINES))
        keys = [column_key(name) for name in wanted]
        found = header = _find_header(head, keys)
        if columns and not header:
            shorter = [name for name in columns if optional is None or column_key(name) != column_key(optional)]
            try:
                found = self._find_first_row(head, columns)
            except InputError:
                if len(shorter) == len(columns):
                    raise
                found = self._find_first_row(head, columns := shorter)
        if not found:
            raise self._no_header(head, wanted)
        self._start, self.separator, self._names = found
        #: The names of all columns, as they are written.
        self.header = _split(head[self._start], self.separator)[: len(self._names)] if header else list(columns or ())
        self._refuse_rows_above(head[: self._start])
        self._lines = chain(head[self._start :], lines)
        for key, name in zip(keys, wanted, strict=True):
            if key not in self._names:
                raise InputError(f"task.columns lacks the column '{name}'. Add it at its place.")
            if self._names.count(key) > 1:
                raise self.error(self._start + 1, f"the column '{name}' is there twice. Rename one.")
        self._picks = [self._names.index(key) for key in keys] + list(range(len(self._names) if whole else 0))
        #: The lines among the rows that were passed over: empty rows, comments and further headers.
        self.skipped: list[int] = []
        #: Once the rows are read: the last one, if it looks like a row of totals.
        self.totals: Row | None = None

    def __iter__(self) -> Iterator[Row]:
        """Each row but `totals`. Can be run once."""
        labels = set()
        for line, cells in self._rows():
            if self.totals:
                yield self.totals
                self.totals = None
            row = line, [cells[pick] for pick in self._picks]
            # A word that begins other rows too is a value, as in a column of "Total" and "Partial".
            if (label := totals_label(cells)) and label not in labels:
                labels.add(label)
                self.totals = row
            else:
                yield row

    def _rows(self) -> Iterator[Row]:
        reader = _reader(self._lines, self.separator)
        width, first = len(self._names), self._picks[0]
        line = self._start + 1
        try:
            for raw in reader:
                cells = [cell.strip() for cell in raw]
                # The header comes again where files were joined.
                is_header = len(cells) > first and column_key(cells[first]) == self._names[first]
                if not (_is_filler(cells, width) or (is_header and _names(cells) == self._names)):
                    if not _fits(cells, width):
                        raise self.error(line, _wrong_width(cells, width))
                    yield line, cells
                elif line > self._start + 1:
                    self.skipped.append(line)
                line = self._start + reader.line_num + 1
        except csv.Error as error:
            raise self.error(line, f"{error}. Check this row's quotes, and that the file is whole.") from None

    def error(self, line: int, cause: str) -> InputError:
        return InputError(f"{self.path}, line {line}: {cause}")

    def _find_first_row(self, head: list[str], columns: Sequence[str]) -> _Start | None:
        width = len(columns)
        for index, line in enumerate(head):
            # Spaces part the cells of a row of numbers, but not the words of a title.
            marks = _SEPARATORS if re.match(r"\s*[-+.?\d]", line) else _SEPARATORS[:-1]
            splits = {mark: cells for mark in marks if sum(map(bool, cells := _split(line, mark))) > 1}
            if _COMMENT.match(line):
                continue
            for mark, cells in splits.items():
                if _fits(cells, width):
                    return index, mark, [column_key(name) for name in columns]
            if splits:
                raise self.error(index + 1, _wrong_width(max(splits.values(), key=len), width, "task.columns"))
        return None

    def _refuse_rows_above(self, titles: list[str]) -> None:
        for index, line in enumerate(titles):
            cells = _split(line, self.separator)
            is_full = _fits(cells, len(self._names)) and sum(map(bool, cells)) > len(self._names) / 2
            if is_full and any(map(readings, cells)) and not _COMMENT.match(line):
                raise self.error(index + 1, f"this row is above the header, on line {len(titles) + 1}. Move it.")

    def _no_header(self, head: list[str], wanted: Sequence[str]) -> InputError:
        if not "".join(head).strip():
            return InputError(f"{self.path} is empty.")
        keys = set(map(column_key, wanted))
        lines = [(index, _names(_split(line, mark))) for index, line in enumerate(head) for mark in _SEPARATORS]
        index, names = max(lines, key=lambda found: len(keys.intersection(found[1])))
        if not keys.intersection(names):
            return InputError(
                f"{self.path} has no header with the column '{wanted[0]}'. "
                "If the file has no header, name all its columns in task.columns."
            )
        absent = next(name for name in wanted if column_key(name) not in names)
        return self.error(index + 1, f"the header has no column '{absent}'. {suggest(absent, names[:50])}")


def column_key(name: str) -> str:
    """Letter case, and spaces for underscores or hyphens, do not make another column."""
    words = unicodedata.normalize("NFKC", name).casefold().replace("_", " ").replace("-", " ").strip("\ufeff# ").split()
    return "_".join(words)


def _find_header(head: list[str], keys: list[str]) -> _Start | None:
    for separator in _SEPARATORS:
        for index, line in enumerate(head):
            names = _names(_split(line, separator))
            if set(keys) <= set(names):
                return index, separator, names
    return None


def _names(cells: list[str]) -> list[str]:
    names = [column_key(cell) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _reader(lines: Iterable[str], separator: str) -> Any:
    if separator == " ":
        lines = (line.strip() for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)


def _split(line: str, separator: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(_reader([line], separator), [])]
    except csv.Error:
        return []


def _fits(cells: list[str], width: int) -> bool:
    return len(cells) >= width and not any(cells[width:])


def _is_filler(cells: list[str], width: int) -> bool:
    """An empty row, a comment, the end of a Markdown code fence, or the end-of-file mark of DOS."""
    if not any(cells) or cells in (["```"], ["\x1a"]):
        return True
    return bool(_COMMENT.match(" ".join(cells))) and not (_fits(cells, width) and any(cells[1:]))


def _wrong_width(cells: list[str], width: int, source: str = "the table") -> str:
    return f"{source} has {width} columns, and this row has {len(cells)}. Mend or remove the row."
