"""Many rows at once, through pyarrow. It takes only regular rows, and gives what reading them one by one would.

Whatever is unusual gives None, and those rows are then read one by one, where each has its line for a message.
"""

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from fedloom.datasets.cells import GAPS, LARGEST, Numbers
from fedloom.datasets.formats import cells_of
from fedloom.datasets.summaries import WORDS

#: The first cell of a row that may be a summary, or a comment.
_SUMMARY = rf"((grand )?({'|'.join(WORDS)})[ :.]*(\(.*)?|#+\s.*)"
_DOUBTFUL = r"[1-9]\d{0,2}[.,]\d{3}"
_GAPS = pa.array(sorted(GAPS))


def batch_columns(batch: Any, picks: Sequence[int]) -> list[Any] | None:
    texts = filter(_is_text, map(_plain, batch.columns[:3]))
    labelled = any(_has(text, rf"(?i)^\s*{_SUMMARY}$") for text in texts)
    return None if labelled else [_plain(batch.column(pick)) for pick in picks]


def text_columns(
    lines: str, separator: str, width: int, picks: Sequence[int], numbers: Numbers, floats: Collection[int]
) -> list[Any] | None:
    """The picked columns. Those in `floats` may come as numbers, which is quicker than as text."""
    if separator == " ":
        lines = lines.replace("\t", " ")
    text = pa.array([lines], pa.large_string())
    cell = rf'("([^"\n]|"")*"|[^"\n{separator}]*)'
    if '"' in lines and not _has(text, rf"^({cell}[\n{separator}])*{cell}$"):
        return None
    if separator == " " and _has(text, r"(?m)^ | $|  "):
        return None
    if not numbers.mark or (not (numbers.decimal or numbers.trusted) and _has(text, rf"(^|\D){_DOUBTFUL}(\D|$)")):
        floats = ()
    first = lines[: lines.find("\n")]
    count = width + (first.endswith(separator) and first.count(separator) == width)  # Rows may end in a separator.
    types = {str(at): pa.float64() if at in floats else pa.string() for at in (0, *picks, *range(width, count))}
    try:
        table = csv.read_csv(
            pa.BufferReader(text.buffers()[2]),
            csv.ReadOptions(column_names=[str(at) for at in range(count)], block_size=2**19),
            csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
            csv.ConvertOptions(
                include_columns=list(types),
                column_types=types,
                null_values=[spelt for gap in GAPS for spelt in (gap, gap.upper())],
                decimal_point=numbers.mark or ".",
                check_utf8=False,
            ),
        )
    except pa.ArrowInvalid:
        return text_columns(lines, separator, width, picks, numbers, ()) if floats else None
    if count > width and _has(table[str(width)], "."):
        return None
    may_be_label = table["0"].null_count if 0 in floats else _has(table["0"], rf"(?i)^\s*({_SUMMARY})?$")
    if may_be_label and _has(text, rf'(?im)^[ "{separator}]*{_SUMMARY}["{separator}\n]'):
        return None
    return [table[str(pick)].combine_chunks() for pick in picks]


def by_value(column: Any, read: Callable[[str], float | None]) -> np.ndarray | None:
    """`read` is asked once for each distinct cell."""
    try:
        encoded = pc.dictionary_encode(column, null_encoding="encode")
        values = [read(cell) for cell in cells_of(encoded.dictionary)]
    except (ValueError, pa.ArrowNotImplementedError):
        return None
    return None if None in values else np.array(values, np.float64)[encoded.indices.to_numpy()]


def plain_numbers(column: Any, name: str, numbers: Numbers, gaps: Sequence[float]) -> np.ndarray | None:
    """A column that has nothing but numbers with no unit and no groups of digits, and gaps."""
    if pa.types.is_integer(column.type) or pa.types.is_float32(column.type) or pa.types.is_float64(column.type):
        values = column.to_numpy(zero_copy_only=False)
        values = values if values.dtype.kind == "f" else values.astype(np.float64)
        if (abs(values) >= LARGEST).any():
            return None
    elif _is_text(column) and not (gaps and numbers.mark == ","):
        if (values := _parsed(column, name, numbers)) is None:
            column = pc.utf8_trim_whitespace(column)
            column = pc.if_else(pc.is_in(pc.ascii_lower(column), _GAPS), None, column)
            if (values := _parsed(column, name, numbers)) is None:
                return None
    else:
        return None
    if gaps:
        values = np.where(np.isin(values, np.array(gaps, values.dtype)), np.nan, values)
    if (abs(values) > 0).any():
        try:
            numbers.use("", name)
        except ValueError:
            return None
    return values


def _parsed(column: Any, name: str, numbers: Numbers) -> np.ndarray | None:
    mark = numbers.mark
    if mark != "." and pc.any(pc.match_substring(column, ".")).as_py():
        return None
    texts = pc.replace_substring(column, ",", ".") if mark == "," else column
    try:
        texts[:64].cast(pa.float64())  # A cast goes on to the end after its first failure.
        values = texts.cast(pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None
    if np.count_nonzero(abs(values) < LARGEST) + column.null_count < len(values):
        return None
    if mark and not numbers.decimal and not numbers.trusted:
        # If the file turns out to have both marks, a number such as 1.234 must be refused.
        short = column.filter(pc.less_equal(pc.binary_length(column), 8))
        for cell in short.filter(pc.match_substring_regex(short, f"^[-+]?{_DOUBTFUL}$"))[:1].to_pylist():
            numbers.trusted = None, name, cell
    return values


def _plain(column: Any) -> Any:
    """Without a dictionary, and with text in a type that all of pyarrow's functions take."""
    if pa.types.is_dictionary(column.type):
        return _plain(column.dictionary).take(column.indices)
    if pa.types.is_string_view(column.type):
        return column.cast(pa.large_string())
    if pa.types.is_binary_view(column.type):
        column = column.cast(pa.large_binary())
    if pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type):
        with contextlib.suppress(pa.ArrowInvalid):  # It is no text.
            return column.cast(pa.large_string())
    return column


def _is_text(column: Any) -> bool:
    return pa.types.is_string(column.type) or pa.types.is_large_string(column.type)


def _has(texts: Any, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(texts, pattern)).as_py())
