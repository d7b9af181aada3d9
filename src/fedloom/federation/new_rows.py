"""Keeping a few new rows out of a job. A table's rows, records and pictures wait, and `growth.py` has other data."""

import hashlib
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from fedloom.config.components import Component
from fedloom.datasets.records import RecordFiles, RecordsInUse
from fedloom.errors import InputError
from fedloom.federation import intake, readings
from fedloom.federation.egress import EgressFilter
from fedloom.federation.growth import check_growth
from fedloom.federation.intake import NOBODY, Record, Row
from fedloom.federation.policy import SiteSettings
from fedloom.federation.readings import BY_FILE, LackingColumn, Reading
from fedloom.program import Program
from fedloom.system.keys import key_pem
from fedloom.system.start import no_collection
from fedloom.tasks.tabular import Csv, LabelColumns

log = logging.getLogger("fedloom")


def _hash(cells: Sequence[str]) -> str:
    return hashlib.blake2b("\0".join(cells).encode(errors="replace"), digest_size=8).hexdigest()


def _extended(known: list[str], further: Sequence[str]) -> list[str]:
    return list(dict.fromkeys([*known, *further]))


@dataclass(frozen=True)
class _WaitingTask(Component[Any]):
    #: By the name of the task's attribute, what tells it which of its rows are in use.
    choices: Mapping[str, Callable[..., Any]] = field(default_factory=dict)

    def build(self, worker: int = 0) -> Any:
        task = super().build(worker)
        vars(task).update(self.choices)
        return task


@dataclass
class _FileRows:
    """For each row of a file."""

    is_used: np.ndarray
    has_person: np.ndarray


class NewRows:
    """For one reading of a job's data. Its records are written only once the site has accepted the job's clients."""

    def __init__(self, egress: EgressFilter, settings: SiteSettings) -> None:
        self._egress = egress
        self._site = egress.job.site
        self._settings = settings
        self._minimum = settings.policy.min_examples
        self._records: dict[Path, tuple[str, Record]] = {}
        #: Whether the task has also read a file that has no rows, such as plain text.
        self._has_other_data = False

    def applied_to(self, program: Program) -> Program:
        """The program, with a task that sees only the rows which are in use."""
        choices: dict[str, Callable[..., Any]] = {
            "rows_in_use": self._rows_in_use,
            "records_in_use": self._records_in_use,
            "pictures_in_use": self._pictures_in_use,
        }
        choices = {name: choice for name, choice in choices.items() if getattr(program.task.cls, name, True) is None}
        return replace(program, task=_WaitingTask(**vars(program.task), choices=choices))

    def _rows_in_use(self, task: Csv, files: list[Path], others: LabelColumns, ends: list[int]) -> np.ndarray:
        """Whether each row that the task has read from the files is in use. It has left out the rows of nobody."""
        found = self._admitted(files, lambda first: readings.of_table(task, first, others))
        masks = []
        for file, count in zip(files, np.diff([0, *ends]), strict=True):
            masks.append(found[file].is_used[found[file].has_person] if file in found else np.ones(count, bool))
            if len(masks[-1]) != count:
                raise InputError(f"{file} has changed while it was read. Run the job again.")
        return np.concatenate(masks)

    def _records_in_use(self, source: RecordFiles) -> dict[Path, RecordsInUse]:
        in_use = {}
        for file, rows in self._admitted(list(source.clients), lambda _: readings.of_records(source)).items():
            if len(rows.is_used):
                in_use[file] = RecordsInUse(len(rows.is_used), tuple(np.flatnonzero(~rows.is_used).tolist()))
            else:
                self._has_other_data = True
        return in_use

    def _pictures_in_use(self, files: list[Path], clients: Mapping[Path, str] | None, is_test: bool) -> set[Path]:
        found = self._admitted(files, lambda _: readings.of_pictures(clients, is_test))
        return {file for file in files if file not in found or found[file].is_used.all()}

    def _admitted(self, files: list[Path], reading_of: Callable[[Path], Reading]) -> dict[Path, _FileRows]:
        """Of the files that lie in the site's data sets. `reading_of` gets the first file of each of those."""
        found: dict[Path, _FileRows] = {}
        for name, own_files in self._by_data_set(files).items():
            found |= self._admit(name, own_files, reading_of(own_files[0]))
        return found

    def _root(self, name: str) -> Path:
        return self._site.folder / self._settings.data[name].expanduser()

    def _by_data_set(self, files: list[Path]) -> dict[str, list[Path]]:
        """A file belongs to the innermost data set that holds it, whichever name the job has used."""
        roots = {name: self._root(name) for name in sorted(self._settings.data)}
        innermost_first = sorted(roots, key=lambda name: (not roots[name].is_file(), -len(roots[name].parts)))
        places = [(name, roots[name], roots[name].resolve()) for name in innermost_first]
        found: dict[str, list[Path]] = {}
        for file in files:
            real = file.resolve()
            for name, root, real_root in places:
                if file.is_relative_to(root) or real.is_relative_to(real_root):
                    found.setdefault(name, []).append(file)
                    break
        return found

    @no_collection()  # It makes several objects for each row, and none of them is garbage.
    def _admit(self, name: str, files: list[Path], reading: Reading) -> dict[Path, _FileRows]:
        path = intake.record_path(self._site.folder, self._settings, name, reading.kind)
        earlier = self._records[path][1] if path in self._records else intake.read_record(path)
        known = earlier or Record()
        columns = _extended(known.columns, reading.columns)
        record = Record(columns=columns, groupings=_extended(known.groupings, reading.grouping))
        # The earlier record's digests are of fewer columns, if this job reads further ones.
        reads_more = bool(earlier) and columns != known.columns
        group_places = [None if column == BY_FILE else columns.index(column) for column in record.groupings]
        groups_of = cache(lambda *names: tuple(_hash([name]) for name in names))
        as_known = []
        rows = []
        has_person = []
        ends = []
        try:
            for file in files:
                client = reading.clients.get(file) or os.path.relpath(file, self._root(name))
                for cells, person in reading.rows(file, columns):
                    groups = groups_of(*(client if at is None else cells[at] for at in group_places))
                    row = Row(_hash(cells), groups, self._counted_as(person))
                    rows.append(row)
                    as_known.append(row._replace(digest=_hash(cells[: len(known.columns)])) if reads_more else row)
                    has_person.append(person != NOBODY)
                ends.append(len(rows))
        except LackingColumn as lack:
            raise InputError(
                f"{lack} So the site cannot tell which rows are new. Put the column back, or delete {path} to let all "
                "rows in at once."
            ) from None

        admission = intake.Admission(list(range(len(rows))), [])
        if earlier:
            secret = hashlib.sha256(b"resting rows" + key_pem(self._site.key())).digest()
            admission = intake.admit(earlier, as_known, self._minimum, secret)
        record.used = [rows[at] for at in admission.used]
        record.resting = [rows[at] for at in admission.resting]
        record.edition = known.edition + admission.has_changed
        record.waiting = len(rows) - len(record.used) - len(record.resting)
        if rows or earlier:
            self._records[path] = name, record
        is_used = np.zeros(len(rows), bool)
        is_used[admission.used] = True
        parts = (np.split(mask, ends[:-1]) for mask in (is_used, np.array(has_person, bool)))
        return dict(zip(files, map(_FileRows, *parts), strict=True))

    def _counted_as(self, person: str | None) -> str | None:
        """Only the site may say what a person is. If it does, each job's `task.person` is that column."""
        if not self._settings.policy.person or person is None:
            return None
        return person and _hash([person])

    def commit(self, sizes: Callable[[], dict[str, int]]) -> None:
        """Call it before anything leaves. `sizes` gives each client's number of examples."""
        editions = [record.edition for _, record in self._records.values()]
        if self._has_other_data or not editions:
            editions.append(check_growth(self._egress, self._settings, sizes()))
        for path, (name, record) in self._records.items():
            intake.write_record(path, record)
            if record.waiting or record.resting:
                log.warning("of the data set %r, %s (policy.min_examples)", name, record.describe(self._minimum))
        self._egress.data_edition = str(editions) if any(editions) else ""
