"""Delimited text as cells. `read_columns` is the one place that parses it, with pyarrow.

pyarrow tells no line numbers, and reads on past a stray quote. So `Dialect` finds where each row ends first.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

_QUOTED_TEXT = r'"(?:[^"]++|"")*+'
#: Text that was read from a file has neither of these, and pyarrow takes the first for the end of a line.
_END_OF_CELL = "\r"
_END_OF_ROW = "\0"
#: Rows are split in batches of about this many characters, since a cell takes many times the memory of its text.
_BATCH = 2**17


def read_columns(
    text: str,
    separator: str,
    width: int,
    types: Mapping[int, str],
    *,
    gaps: Sequence[str] = (),
    decimal: str = ".",
) -> dict[int, Any]:
    """The columns that `types` names by their place, as Arrow arrays, from rows of `width` cells.

    In a column of numbers, `gaps` are null. A row of another width raises ValueError.
    """
    # Every master imports this module, and few read a table.
    import pyarrow as pa
    from pyarrow import csv

    # Arrow's own memory, since its threads may let go of a Python object only while the interpreter runs.
    stream = pa.BufferOutputStream()
    stream.write(text.encode())
    content = stream.getvalue()
    table = csv.read_csv(
        pa.BufferReader(content),
        # As one block, so that a row may have any length.
        csv.ReadOptions(column_names=[str(at) for at in range(width)], use_threads=False, block_size=content.size + 1),
        csv.ParseOptions(delimiter=separator, newlines_in_values=True, ignore_empty_lines=False),
        csv.ConvertOptions(
            include_columns=[str(at) for at in types],
            column_types={str(at): name for at, name in types.items()},
            null_values=list(gaps),
            decimal_point=decimal,
            check_utf8=False,
        ),
    )
    return dict(zip(types, table.columns, strict=True))


class Dialect:
    """How a text's cells are separated. With `skip_spaces`, the spaces at the start of a cell are no part of it."""

    def __init__(self, separator: str, skip_spaces: bool = True):
        self.separator = separator
        self._skip_spaces = skip_spaces
        between = re.escape(separator)
        spaces = " *" if skip_spaces else ""
        cell = rf'(?:{spaces}{_QUOTED_TEXT}"|(?!{spaces}")[^{between}\n]*+)'
        self._row = re.compile(rf"(?:{cell}{between})*{cell}(?=\n)")
        self._row_with_open_quote = re.compile(rf"(?:{cell}{between})*{spaces}{_QUOTED_TEXT}")
        self._separator_and_spaces = re.compile(f"{between} +")
        # Quoted cells are matched too, so that the spaces inside them are passed over.
        self._leading_spaces = re.compile(rf'(?<![^{between}\n])(?: *({_QUOTED_TEXT}")| +)')

    def tidy(self, lines: str) -> str:
        """The same lines, as the other methods need them: each ends in a newline."""
        if "\N{BYTE ORDER MARK}" in lines:  # Files that were joined have one each.
            lines = re.sub("(?m)^\N{BYTE ORDER MARK}+", "", lines) or "\n"
        if self.separator == " ":
            tidied = [line.strip().replace("\t", " ") for line in lines.removesuffix("\n").split("\n")]
            return "\n".join(tidied) + "\n"
        return lines if lines.endswith("\n") else lines + "\n"

    def first_row(self, lines: str, start: int = 0) -> str | None:
        """The text of the row that begins at `start`. None if its quotes are faulty, or do not close in `lines`."""
        found = self._row.match(lines, start)
        return found[0] if found else None

    def find_rows(self, lines: str) -> tuple[list[str], str]:
        """The text of each row up to the first whose quotes are faulty or do not close, and all that is left."""
        if '"' not in lines:
            return lines.split("\n")[:-1], ""
        rows = []
        start = 0
        while (row := self.first_row(lines, start)) is not None:
            rows.append(row)
            start += len(row) + 1
        return rows, lines[start:]

    def ends_inside_quotes(self, lines: str) -> bool:
        """Whether `lines` is the sound beginning of one row, which further lines may finish."""
        return bool(self._row_with_open_quote.fullmatch(lines))

    def split(self, rows: Iterable[str]) -> Iterator[list[str]]:
        """The cells of each row. An empty row has none."""
        batch = []
        size = 0
        for row in rows:
            batch.append(row)
            size += len(row) + 1
            if size >= _BATCH:
                yield from self._split_batch(batch)
                batch = []
                size = 0
        if batch:
            yield from self._split_batch(batch)

    def _split_batch(self, rows: list[str]) -> Iterator[list[str]]:
        """pyarrow needs rows of one width, and these may differ. So it gets each cell on a line of its own."""
        if self._skip_spaces:
            rows = [self._without_leading_spaces(row) for row in rows]
        text = "".join(f"{row}{_END_OF_CELL}{_END_OF_ROW}{_END_OF_CELL}" for row in rows)
        column = read_columns(text.replace(self.separator, _END_OF_CELL), self.separator, 1, {0: "string"})[0]
        cells = column.to_pylist()
        if '"' in text:  # A separator between quotes is part of its cell.
            cells = [cell.replace(_END_OF_CELL, self.separator) for cell in cells]

        start = 0
        for row in rows:
            end = cells.index(_END_OF_ROW, start)
            yield cells[start:end] if row else []
            start = end + 1

    def _without_leading_spaces(self, row: str) -> str:
        row = row.lstrip(" ")
        if f"{self.separator} " not in row:
            return row
        if '"' not in row:  # Several times quicker.
            return self._separator_and_spaces.sub(self.separator, row)
        return self._leading_spaces.sub(r"\1", row)
