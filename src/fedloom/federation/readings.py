"""How a site reads the rows of a table, of files of records and of a folder of pictures, to tell which are new.

A job chooses which columns are read. It must not be able to make a row's cells look other than they did.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

from fedloom.datasets.cells import category
from fedloom.datasets.features import Schema
from fedloom.datasets.fields import lowered
from fedloom.datasets.persons import person_id
from fedloom.datasets.records import RecordFiles, has_records, read_records
from fedloom.datasets.reporting import reporting
from fedloom.datasets.table import column_key
from fedloom.datasets.workbooks import Uncomputed
from fedloom.errors import InputError
from fedloom.federation.intake import NOBODY
from fedloom.tasks.tabular import Csv, LabelColumns

#: The grouping in which each file, or each folder of files, is a client. No column has this name.
BY_FILE = "file"


class Cells(NamedTuple):
    values: list[str]
    #: The id of the row's person, or `NOBODY`. None if the job names no column for that.
    person: str | None = None


class Reading(NamedTuple):
    #: One of `intake.KINDS`.
    kind: str
    #: Those that tell rows apart for this job. The person's is not among them, since an export may give everybody a
    #: new pseudonym.
    columns: list[str]
    #: That by which the job makes clients, if there is one.
    grouping: list[str]
    #: Gives each row of a file, with its cells in the columns that are asked for.
    rows: Callable[[Path, list[str]], Iterator[Cells]]
    #: For `BY_FILE`: the client of each file that is no client by itself.
    clients: Mapping[Path, str] = {}


class LackingColumn(InputError):
    pass


def _person(value: object) -> str:
    try:
        return NOBODY if isinstance(value, Uncomputed) else person_id(value)
    except ValueError:
        return NOBODY


def of_table(task: Csv, file: Path, others: LabelColumns) -> Reading:
    schema = task.schema
    with reporting([]):
        table = schema.open(file, *filter(None, others))
    ids = _column_ids(schema, table.header)
    count = len(schema.features) + 1 + bool(others.client)
    columns = [ids[pick] for pick in table.picks[:count]]
    grouping = []
    if task.partition is None:
        grouping = [BY_FILE]
    elif others.client and task.partition.name == "column":
        grouping = [columns[-1]]
    return Reading("", columns, grouping, partial(_table_rows, schema, others))


def _column_ids(schema: Schema, header: Sequence[str]) -> list[str]:
    """Where the job names the columns, they are known by their places, since another job could swap the names."""
    if schema.columns:
        return [f"#{at}" for at in range(len(header))]
    return [f"={column_key(name)}" for name in header]


@lru_cache(maxsize=1 << 16)
def _plain(cell: str) -> str:
    """One spelling for a cell, so that 55.0 in the next export is still 55."""
    return repr(category(cell))


def _table_rows(schema: Schema, others: LabelColumns, file: Path, columns: list[str]) -> Iterator[Cells]:
    with reporting([]):  # the task has warned already
        table = schema.open(file, *filter(None, others))
        places = {column: int(column[1:]) for column in columns if column.startswith("#")}
        places |= {id: at for at, id in enumerate(_column_ids(schema, table.header))}
        if lacking := [column for column in columns if column not in places]:
            raise LackingColumn(
                f"{file} lacks the column {lacking[0][1:]!r} that an earlier job has read, or this job's task.columns "
                "hides its name."
            )
        picks = [places[column] for column in columns]
        # As they are written, or a job could make all rows look new by naming too few columns.
        for _, cells in table.rows(as_written=True):
            person = None
            if others.person:
                person = _person(cells[table.picks[-1]]) if table.fits(cells) else NOBODY
            yield Cells([_plain(cells[pick] if pick < len(cells) else "") for pick in picks], person)


def of_records(source: RecordFiles) -> Reading:
    """A record's fields are its columns."""
    names = {*source.names, *(name.partition(".")[0] for name in source.names)}
    columns = sorted(f"={name}" for name in names - {source.person})
    grouping = [BY_FILE] if source.files_are_clients else []
    if source.client_field:
        grouping = [f"={source.client_field}"]
    return Reading(
        source.kind, [*columns, *set(grouping) - {BY_FILE}], grouping, partial(_records, source), source.clients
    )


def _records(source: RecordFiles, file: Path, columns: list[str]) -> Iterator[Cells]:
    """None for plain text, and none for a Natural Instructions task, which is one record."""
    if not has_records(file):
        return
    with reporting([]):
        for record in read_records(file, source.encoding, source.names):
            fields = lowered(record.fields)
            if "instances" in fields:
                return
            values = [fields.get(column[1:]) for column in columns]
            texts = ["" if value is None else json.dumps(value, default=str, sort_keys=True) for value in values]
            yield Cells(texts, _person(fields.get(source.person)) if source.person else None)


def of_pictures(clients: Mapping[Path, str] | None, is_test: bool) -> Reading:
    """`clients` has each picture's client, if those are folders."""
    kind = "test-pictures" if is_test else "pictures"
    return Reading(kind, ["=picture"], [BY_FILE] if clients else [], _picture, clients or {})


def _picture(file: Path, _: list[str]) -> Iterator[Cells]:
    """Its folder stands for its class. Its name may change."""
    try:
        with file.open("rb") as stream:
            content = hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError:  # the task meets the same error, and knows what follows from it
        content = ""
    yield Cells([f"{file.parent.name}/{content}"])
