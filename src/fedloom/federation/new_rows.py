"""Keeping a few new rows out of a job. A table's rows wait, and a job on other data waits as a whole."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, Field

from fedloom.config.components import Component
from fedloom.datasets.cells import category
from fedloom.datasets.features import Schema
from fedloom.datasets.persons import person_id
from fedloom.datasets.reporting import reporting
from fedloom.datasets.table import column_key
from fedloom.datasets.workbooks import Uncomputed
from fedloom.errors import InputError
from fedloom.federation import intake, policy
from fedloom.federation.egress import EgressFilter
from fedloom.federation.intake import Record, Row
from fedloom.federation.policy import SiteSettings
from fedloom.program import Program
from fedloom.system.files import read_sealed
from fedloom.system.keys import key_pem
from fedloom.tasks.tabular import Csv, LabelColumns, RowChoice
from fedloom.worker.job import Workload

#: The grouping in which each file is a client. No column has this name.
_BY_FILE = "file"

log = logging.getLogger("fedloom")


@lru_cache(maxsize=1 << 16)
def _plain(cell: str) -> str:
    """One spelling for a cell, so that 55.0 in the next export is still 55."""
    return repr(category(cell))


def _hash(cells: Sequence[str]) -> str:
    return hashlib.blake2b("\0".join(cells).encode(errors="replace"), digest_size=8).hexdigest()


def _extended(known: list[str], further: Sequence[str]) -> list[str]:
    return list(dict.fromkeys([*known, *further]))


class _Sizes(BaseModel):
    """What a site remembers of data that is no table."""

    sizes: dict[str, int] = Field(default_factory=dict)
    edition: int = 0
    #: The approval under which they were seen. A person who approves the job again lets any change in.
    approval: str = ""


@dataclass(frozen=True)
class _TableTask(Component[Any]):
    rows_in_use: RowChoice | None = None

    def build(self, worker: int = 0) -> Any:
        task = super().build(worker)
        task.rows_in_use = self.rows_in_use
        return task


class NewRows:
    """For one reading of a job's data. Its records are written only once the site has accepted the job's clients."""

    def __init__(self, egress: EgressFilter, settings: SiteSettings) -> None:
        self._egress = egress
        self._site = egress.job.site
        self._settings = settings
        self._minimum = settings.policy.min_examples
        self._records: dict[Path, tuple[str, Record]] = {}

    def applied_to(self, program: Program) -> Program:
        """The program, with a task that sees only the rows which are in use."""
        if not issubclass(program.task.cls, Csv):
            return program
        return replace(program, task=_TableTask(**vars(program.task), rows_in_use=self._select))

    def _select(self, task: Csv, files: list[Path], others: LabelColumns, ends: list[int]) -> np.ndarray:
        """Whether each row that the task has read from the files is in use."""
        used = np.ones(ends[-1], bool)
        spans = dict(zip(files, pairwise([0, *ends]), strict=True))
        for name, own_files in self._by_data_set(files).items():
            places = np.concatenate([np.arange(*spans[file]) for file in own_files])
            in_use = self._admit(name, task, own_files, others)
            if len(in_use) != len(places):
                raise InputError(f"the data set {name!r} has changed while it was read. Run the job again.")
            used[places] = in_use
        return used

    def _root(self, name: str) -> Path:
        return self._site.folder / self._settings.data[name].expanduser()

    def _by_data_set(self, files: list[Path]) -> dict[str, list[Path]]:
        """A file belongs to the innermost data set that holds it, whichever name the job has used."""
        roots = {name: self._root(name) for name in sorted(self._settings.data)}
        found: dict[str, list[Path]] = {}
        for file in files:
            holders = [name for name, root in roots.items() if _lies_in(file, root)]
            if holders:
                found.setdefault(
                    max(holders, key=lambda name: (roots[name].is_file(), len(roots[name].parts))), []
                ).append(file)
        return found

    def _admit(self, name: str, task: Csv, files: list[Path], others: LabelColumns) -> np.ndarray:
        path = intake.record_path(self._site.folder, self._settings, name)
        earlier = self._records[path][1] if path in self._records else intake.read_record(path)
        known = earlier or Record()
        columns, grouping = _read_by(task, files[0], others)
        record = Record(columns=_extended(known.columns, columns), groupings=_extended(known.groupings, grouping))
        as_known = []
        rows = []
        is_read = []
        for file in files:
            place = {_BY_FILE: os.path.relpath(file, self._root(name))}
            for cells, has_person in _cells(task.schema, file, others, record.columns, path):
                named = dict(zip(record.columns, cells, strict=True)) | place
                groups = tuple(_hash([named[column]]) for column in record.groupings)
                as_known.append(Row(_hash(cells[: len(known.columns)]), groups))
                rows.append(Row(_hash(cells), groups))
                is_read.append(has_person)

        admission = intake.Admission(list(range(len(rows))), [])
        if earlier:
            secret = hashlib.sha256(b"resting rows" + key_pem(self._site.key())).digest()
            admission = intake.admit(earlier, as_known, self._minimum, secret)
        record.used = [rows[at] for at in admission.used]
        record.resting = [rows[at] for at in admission.resting]
        record.edition = known.edition + admission.has_changed
        record.waiting = len(rows) - len(record.used) - len(record.resting)
        self._records[path] = name, record
        in_use = np.zeros(len(rows), bool)
        in_use[admission.used] = True
        return in_use[np.array(is_read, bool)]

    def commit(self, sizes: Callable[[], dict[str, int]]) -> None:
        """Call it before anything leaves. `sizes` gives each client's number of examples."""
        editions = [record.edition for _, record in self._records.values()] or [self._check_growth(sizes())]
        for path, (name, record) in self._records.items():
            intake.write_record(path, record)
            if record.waiting or record.resting:
                log.warning("of the data set %r, %s (policy.min_examples)", name, record.describe(self._minimum))
        self._egress.data_edition = str(editions) if any(editions) else ""

    def _check_growth(self, sizes: dict[str, int]) -> int:
        """For data whose examples the site cannot tell apart: it compares the clients' sizes. Gives the edition."""
        job = self._egress.job
        path = job.sizes
        try:
            earlier = _Sizes.model_validate(read_sealed(path))
        except FileNotFoundError:
            earlier = _Sizes()
        except (ValueError, TypeError):
            raise InputError(f"{path} is damaged. Restore it, or delete it to let all examples in at once.") from None
        changes = [abs(size - earlier.sizes.get(client, size)) for client, size in sizes.items()]
        if earlier.approval == job.approval and any(0 < change < self._minimum for change in changes):
            raise self._egress.refuse(
                f"policy.min_examples: a client has gained or lost fewer than {self._minimum} examples since the job "
                "last ran, and the difference would show them. Wait for more, and then approve the job again.",
                policy.NeedsApproval,
            )
        now = _Sizes(sizes=earlier.sizes | sizes, edition=earlier.edition + any(changes), approval=job.approval)
        if now != earlier:
            intake.write_record(path, now)
        return now.edition


def sizes_of(workload: Workload) -> dict[str, int]:
    """By the task's own ids. A client that raises is dealt with when it is asked for."""
    sizes = {}
    for client in workload.ids:
        with suppress(Exception):
            sizes[str(workload.key(client))] = len(workload.data(client))
    return sizes


def _lies_in(file: Path, root: Path) -> bool:
    return file.is_relative_to(root) or file.resolve().is_relative_to(root.resolve())


def _column_ids(schema: Schema, header: Sequence[str]) -> list[str]:
    """Where the job names the columns, they are known by their places, since another job could swap the names."""
    if schema.columns:
        return [f"#{at}" for at in range(len(header))]
    return [f"={column_key(name)}" for name in header]


def _read_by(task: Csv, file: Path, others: LabelColumns) -> tuple[list[str], list[str]]:
    """The columns that tell rows apart for this job, and the grouping by which it makes clients, if there is one.

    The person's is not among them, since an export may give everybody a new pseudonym.
    """
    schema = task.schema
    with reporting([]):
        table = schema.open(file, *filter(None, others))
    ids = _column_ids(schema, table.header)
    count = len(schema.features) + 1 + bool(others.client)
    columns = [ids[pick] for pick in table.picks[:count]]
    if task.partition is None:
        return columns, [_BY_FILE]
    if others.client and task.partition.name == "column":
        return columns, [columns[-1]]
    return columns, []


def _cells(
    schema: Schema, file: Path, others: LabelColumns, columns: list[str], record: Path
) -> Iterator[tuple[list[str], bool]]:
    """Each row's cells in these columns, and whether it has the person without whom the task leaves it out."""
    with reporting([]):  # the task has warned already
        table = schema.open(file, *filter(None, others))
        places = {column: int(column[1:]) for column in columns if column.startswith("#")}
        places |= {id: at for at, id in enumerate(_column_ids(schema, table.header))}
        if lacking := [column for column in columns if column not in places]:
            raise InputError(
                f"{file} lacks the column {lacking[0][1:]!r} that an earlier job has read, or this job's task.columns "
                "hides its name. So the site cannot tell which rows are new. Put the column back, or delete "
                f"{record} to let all rows in at once."
            )
        picks = [places[column] for column in columns]
        # As they are written, or a job could make all rows look new by naming too few columns.
        for _, cells in table.rows(as_written=True):
            has_person = not others.person or (table.fits(cells) and _is_person(cells[table.picks[-1]]))
            yield [_plain(cells[pick] if pick < len(cells) else "") for pick in picks], has_person


def _is_person(cell: str) -> bool:
    try:
        person_id(cell)
    except ValueError:
        return False
    return not isinstance(cell, Uncomputed)
