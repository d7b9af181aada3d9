"""Delimited tables as people save them: any usual separator, titles above the header, empty rows."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from fedloom.datasets.text import read_lines
from fedloom.errors import InputError, suggest

#: The table must start within this many lines.
MAX_TITLE_LINES = 100

_SEPARATORS = ",;\t| "


class Table:
    """The `wanted` columns of a file. `columns` names all of them, for a file that has no header."""

    def __init__(self, path: Path, wanted: Sequence[str], columns: Sequence[str] | None = None):
        self.path = path
        lines = (line for _, line in read_lines(path, windows_1252=True))
        head = list(islice(lines, MAX_TITLE_LINES))
        keys = [column_key(name) for name in wanted]
        found = _find_header(head, keys) or (columns and self._find_first_row(head, columns))
        if not found:
            raise self._no_header(head, wanted)
        self._start, self.separator, self._names = found
        self._lines = chain(head[self._start :], lines)
        for key, name in zip(keys, wanted, strict=True):
            if self._names.count(key) > 1:
                raise self.error(self._start + 1, f"the column '{name}' is there twice. Rename one.")
        self._picks = [self._names.index(key) for key in keys]

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        """Each row's line number and its wanted cells. Can be run once."""
        reader = _reader(self._lines, self.separator)
        width, first = len(self._names), self._picks[0]
        line = self._start + 1
        try:
            for raw in reader:
                cells = [cell.strip() for cell in raw]
                # The header comes again where files were joined.
                is_header = len(cells) > first and column_key(cells[first]) == self._names[first]
                if not (_is_filler(cells, width) or (is_header and _names(cells) == self._names)):
                    if len(cells) < width or any(cells[width:]):
                        raise self.error(line, _wrong_width(cells, width))
                    yield line, [cells[pick] for pick in self._picks]
                line = self._start + reader.line_num + 1
        except csv.Error as error:
            raise self.error(line, f"{error}. Check this row's quotes, and that the file is whole.") from None

    def error(self, line: int, cause: str) -> InputError:
        return InputError(f"{self.path}, line {line}: {cause}")

    def _find_first_row(self, head: list[str], columns: Sequence[str]) -> tuple[int, str, list[str]] | None:
        for index, line in enumerate(head):
            splits = {separator: _split(line, separator) for separator in _SEPARATORS}
            separator = max(
                _SEPARATORS[:-1], key=lambda mark: (len(splits[mark]) == len(columns), len(splits[mark]))
            )
            for mark in (
                ";",
                "\t",
                "|",
                ",",
                " ",
            ):  # Decimal commas can pass for separators, so they come late.
                cells = splits[mark]
                fits = len(cells) >= len(columns) and not any(cells[len(columns) :])
                is_data = sum(map(bool, cells)) > 1 and not line.startswith("#")
                if fits and is_data and (mark != " " or line.lstrip()[0] in "0123456789+-.?"):
                    return index, mark, [column_key(name) for name in columns]
            if sum(map(bool, splits[separator])) > 1 and not line.startswith("#"):
                raise self.error(index + 1, _wrong_width(splits[separator], len(columns), "task.columns"))
        return None

    def _no_header(self, head: list[str], wanted: Sequence[str]) -> InputError:
        if not "".join(head).strip():
            return InputError(f"{self.path} is empty.")
        keys = set(map(column_key, wanted))
        lines = [
            (index, _names(_split(line, mark))) for index, line in enumerate(head) for mark in _SEPARATORS
        ]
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
    words = name.casefold().replace("_", " ").replace("-", " ").strip("\ufeff# ").split()
    return "_".join(words)


def _find_header(head: list[str], keys: list[str]) -> tuple[int, str, list[str]] | None:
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


def _reader(lines: Iterable[str], separator: str) -> "csv._reader":
    if separator == " ":
        lines = (line.strip() for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)


def _split(line: str, separator: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(_reader([line], separator), [])]
    except csv.Error:
        return []


def _is_filler(cells: list[str], width: int) -> bool:
    """An empty row, a comment, or the end-of-file mark of DOS."""
    return not any(cells) or cells == ["\x1a"] or (cells[0].startswith("#") and len(cells) != width)


def _wrong_width(cells: list[str], width: int, source: str = "the table") -> str:
    return f"this row has {len(cells)} cells, and {source} has {width} columns. Mend or remove the row."
