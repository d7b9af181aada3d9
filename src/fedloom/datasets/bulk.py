"""Converts whole columns at once, which is many times quicker than cell by cell.

It takes only regular rows. For anything unusual a function here returns None, and the caller converts those rows one
by one, so that a message can name the line.

pyarrow imports pandas as soon as it converts a Python value or calls `to_numpy`, which takes as long as reading half a
million rows. So this module does neither.
"""

import contextlib
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedloom.datasets.cells import GAPS, LARGEST, DoubtfulCell, Numbers
from fedloom.datasets.csv_parser import read_columns
from fedloom.datasets.formats import cells_of
from fedloom.datasets.summaries import WORDS

#: The first cell of a row that may be a summary, or a comment.
_SUMMARY = rf"((grand )?({'|'.join(WORDS)})[ :.]*(\(.*)?|#+\s.*)"
#: A number whose mark may part thousands or decimals, such as 1.234.
_DOUBTFUL = r"[1-9]\d{0,2}[.,]\d{3}"
#: A cell in quotes that has no line break.
_QUOTED_CELL = r'"(?:[^"\n]|"")*"'
_GAP = "|".join(map(re.escape, sorted(GAPS)))
_GAP_SPELLINGS = [spelling for gap in GAPS for spelling in (gap, gap.upper())]


def batch_columns(batch: Any, picks: Sequence[int]) -> list[Any] | None:
    """The picked columns of an Arrow batch."""
    for column in map(_plain, batch.columns[:3]):
        if _is_text(column) and _matches(column, rf"(?i)^\s*{_SUMMARY}$"):
            return None
    return [_plain(batch.column(pick)) for pick in picks]


def text_columns(
    lines: str, separator: str, width: int, picks: Sequence[int], numbers: Numbers, floats: Collection[int]
) -> list[Any] | None:
    """The picked columns of some lines. Those in `floats` may come as numbers, which is quicker than as text."""
    if separator == " ":
        lines = lines.replace("\t", " ")
    text = _as_one_cell(lines)
    # A search for one character is much quicker than one for two.
    if separator != " " and " " in lines and ' "' in lines:
        # pyarrow takes a quote after a space for text. Every quoted cell is matched, so that none is changed inside.
        text = pc.replace_substring_regex(text, rf"(?m)(^|[{separator}]) *({_QUOTED_CELL})", r"\1\2")
        lines = text[0].as_py()
    one_line_cell = rf'({_QUOTED_CELL}|[^"\n{separator}]*)'
    if '"' in lines and not _matches(text, rf"^({one_line_cell}[\n{separator}])*{one_line_cell}$"):
        return None
    if separator == " " and _matches(text, r"(?m)^ | $|  "):
        return None

    # The first doubtful number must be seen as text, so that `numbers` can remember it.
    if not numbers.mark or (numbers.awaits_doubtful_cell and _matches(text, rf"(^|\D){_DOUBTFUL}(\D|$)")):
        floats = ()
    first_line = lines[: lines.find("\n")]
    ends_in_separator = first_line.endswith(separator) and first_line.count(separator) == width
    places = [0, *picks, width] if ends_in_separator else [0, *picks]
    types = {at: "float64" if at in floats else "string" for at in places}
    cells_in_row = width + 1 if ends_in_separator else width
    try:
        columns = read_columns(lines, separator, cells_in_row, types, gaps=_GAP_SPELLINGS, decimal=numbers.mark or ".")
    except pa.ArrowInvalid:
        return text_columns(lines, separator, width, picks, numbers, ()) if floats else None
    if ends_in_separator and _matches(columns[width], "."):
        return None

    # A summary's label is its first cell that is not empty. To look at the first column alone is much quicker.
    may_have_label = columns[0].null_count if 0 in floats else _matches(columns[0], rf"(?i)^\s*({_SUMMARY})?$")
    if may_have_label and _matches(text, rf'(?im)^[ "{separator}]*{_SUMMARY}["{separator}\n]'):
        return None
    return [columns[pick].combine_chunks() for pick in picks]


def by_value(column: Any, read: Callable[[str], float | None]) -> np.ndarray | None:
    """What `read` gives for each cell. It is called once for each distinct cell."""
    try:
        encoded = pc.dictionary_encode(column, null_encoding="encode")
        values = [read(cell) for cell in cells_of(encoded.dictionary)]
    except (ValueError, pa.ArrowNotImplementedError):
        return None
    if None in values:
        return None
    indices: np.ndarray = np.from_dlpack(encoded.indices)
    return np.array(values, np.float64)[indices]


def plain_numbers(column: Any, name: str, numbers: Numbers, gaps: Sequence[float]) -> np.ndarray | None:
    """The values of a column that has only gaps, and numbers with no unit and no groups of digits."""
    if pa.types.is_integer(column.type) or pa.types.is_float32(column.type) or pa.types.is_float64(column.type):
        values = _typed_numbers(column)
    elif _is_text(column) and not (gaps and numbers.mark == ","):
        values = _parse_numbers(column, name, numbers)
        if values is None:
            values = _parse_numbers(_with_gaps_as_nulls(column), name, numbers)
    else:
        values = None
    if values is None:
        return None

    if gaps:
        values = np.where(np.isin(values, np.array(gaps, values.dtype)), np.nan, values)
    if (abs(values) > 0).any():
        try:
            numbers.check_unit("", name)
        except ValueError:
            return None
    return values


def _typed_numbers(column: Any) -> np.ndarray | None:
    values = _floats(column.cast(pa.float64(), safe=False) if pa.types.is_integer(column.type) else column)
    return None if (abs(values) >= LARGEST).any() else values


def _with_gaps_as_nulls(column: Any) -> Any:
    trimmed = pc.utf8_trim_whitespace(column)
    is_gap = pc.match_substring_regex(pc.ascii_lower(trimmed), f"^({_GAP})$")
    return pc.if_else(is_gap, pa.nulls(len(trimmed), trimmed.type), trimmed)


def _parse_numbers(column: Any, name: str, numbers: Numbers) -> np.ndarray | None:
    mark = numbers.mark
    if mark != "." and pc.any(pc.match_substring(column, ".")).as_py():
        return None
    texts = pc.replace_substring(column, ",", ".") if mark == "," else column
    try:
        texts[:64].cast(pa.float64())  # A cast goes on to the end after its first failure, so try a few cells first.
        values = _floats(texts.cast(pa.float64()))
    except pa.ArrowInvalid:
        return None
    if np.count_nonzero(abs(values) < LARGEST) + column.null_count < len(values):
        return None
    if mark and numbers.awaits_doubtful_cell:
        doubtful = column.filter(pc.match_substring_regex(column, f"^[-+]?{_DOUBTFUL}$"))
        if len(doubtful):
            numbers.first_doubtful = DoubtfulCell(None, name, doubtful[0].as_py())
    return values


def _as_one_cell(text: str) -> Any:
    content = text.encode()
    bounds = np.array([0, len(content)], np.int64)
    return pa.LargeStringArray.from_buffers(1, pa.py_buffer(bounds), pa.py_buffer(content))


def _floats(column: Any) -> np.ndarray:
    """With NaN for null."""
    return pa.RecordBatch.from_arrays([column], [""]).to_tensor(null_to_nan=True).to_numpy()[:, 0]


def _plain(column: Any) -> Any:
    """The column without a dictionary, and with its text in a type that all of pyarrow's functions take."""
    if pa.types.is_dictionary(column.type):
        return _plain(column.dictionary).take(column.indices)
    if pa.types.is_string_view(column.type):
        return column.cast(pa.large_string())
    if pa.types.is_binary_view(column.type):
        column = column.cast(pa.large_binary())
    if pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type):
        with contextlib.suppress(pa.ArrowInvalid):  # The bytes are no text.
            return column.cast(pa.large_string())
    return column


def _is_text(column: Any) -> bool:
    return pa.types.is_string(column.type) or pa.types.is_large_string(column.type)


def _matches(texts: Any, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(texts, pattern)).as_py())
