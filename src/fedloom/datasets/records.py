"""Records from a file of any format, each with its place, for messages."""

import ast
import contextlib
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from fedloom.datasets.folders import unpacked_name
from fedloom.datasets.formats import as_text, format_of, read_batches, values_of
from fedloom.datasets.jsonfile import read_json
from fedloom.datasets.table import read_named_rows
from fedloom.datasets.text import open_bytes

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".parquet", ".arrow", ".feather", ".csv", ".tsv", ".xlsx", ".xls", ".ods")
SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES)

#: How a list of messages, or one message, begins when it is written into a cell.
_MESSAGES = re.compile(r"""\s*\[?\s*\{\s*["'](role|content|from|value)["']\s*:""")


@dataclass(frozen=True, slots=True)
class DataRecord:
    fields: dict[str, Any]
    where: str


class RecordFiles(NamedTuple):
    """Files that a task is about to read, and how."""

    kind: str
    #: Each file, with the client that it would be part of.
    clients: Mapping[Path, str]
    encoding: str | None
    #: The fields from which the model may learn.
    names: Collection[str]
    files_are_clients: bool
    #: The fields that name a record's client and its person.
    client_field: str | None
    person: str | None


class RecordsInUse(NamedTuple):
    """The first so many records of a file, without some."""

    first: int
    without: tuple[int, ...]

    def among(self, records: Iterable[DataRecord]) -> Iterator[DataRecord]:
        without = set(self.without)
        return (record for number, record in enumerate(islice(records, self.first)) if number not in without)

    @property
    def is_empty(self) -> bool:
        return len(self.without) == self.first


#: By it, a federation's site keeps new records waiting. A file that it does not name is used whole.
RecordChoice = Callable[[RecordFiles], dict[Path, RecordsInUse]]


def has_records(path: Path) -> bool:
    return unpacked_name(path).lower().endswith(SUFFIXES)


def read_records(path: Path, encoding: str | None = None, names: Collection[str] = ()) -> Iterator[DataRecord]:
    """The objects of a JSON file, or the rows of a table, whose header is the row with the most of `names`."""
    kind = format_of(path)
    if kind == "text" and not _is_delimited(path):
        for line, fields in read_json(path, encoding):
            yield DataRecord(fields, f"{path}, line {line}")
    elif kind in ("text", "workbook"):
        for where, cells in read_named_rows(path, names, encoding):
            fields = {name: _messages_or_text(cell) for name, cell in cells.items()}
            yield DataRecord(fields, where)
    else:
        batches = read_batches(path, kind, rows=256)
        columns = next(batches)
        rows = (row for batch in batches for row in zip(*map(values_of, batch.columns), strict=True))
        for number, row in enumerate(rows, 1):
            yield DataRecord(_as_in_json(dict(zip(columns, row, strict=True))), f"{path}, row {number}")


def _messages_or_text(cell: str) -> Any:
    """The messages that a cell spells, or else its text. Other JSON stays text: {"from": "Paris", "to": "Rome"}."""
    value = decoded(cell) if _MESSAGES.match(cell) else None
    if isinstance(value, list | dict):
        first = value[0] if isinstance(value, list) else value
        has_role = {"role", "from"} & first.keys()
        has_content = {"content", "value", "tool_calls", "function_call"} & first.keys()
        if has_role and has_content:
            return value
    return cell or None


def _is_delimited(path: Path) -> bool:
    """Whether the file is named like a text table, and does not begin like JSON."""
    if not unpacked_name(path).lower().endswith((".csv", ".tsv")):
        return False
    with open_bytes(path) as stream:
        return not re.match(rb'[\s\[]*\{\s*"', stream.peek(80))


def decoded(value: Any) -> Any:
    """The list or the object that a cell spells, as JSON or as pandas writes it. Other values stay."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                # NumPy leaves out the commas between objects.
                return parse(re.sub(r"\}\n +\{", "}, {", value.strip()))
    return value


def _as_in_json(value: Any, in_tool: bool = False) -> Any:
    """An Arrow value as JSON would have it: bytes as text, and no nulls inside tools and their calls.

    Arrow gives all objects in a column the same keys, so each tool has a null for every other's arguments.
    """
    if isinstance(value, list):
        return [_as_in_json(item, in_tool) for item in value]
    if isinstance(value, dict):
        return {
            key: _as_in_json(item, in_tool or key in ("tools", "functions", "tool_calls", "function_call"))
            for key, item in value.items()
            if item is not None or not in_tool
        }
    return as_text(value) if isinstance(value, bytes) else value
