"""Which rows of a data set a site's jobs may use. One record holds for all jobs and statistics.

Two answers that differ in a few rows show those rows by subtraction. So the rows in use change only by `minimum` or
more at a time, in the data set and in each group that a job has made a client of:

- New rows wait until there are enough.
- A row that was deleted is never used again. If too few rows come in with that change, others rest in its place, until
  the next rows come in.
- A changed row is a deleted one and a new one.

A row is known by a hash of its cells in the columns that any job has read, so other columns may change freely. A record
or a picture is a row too. If the site names its persons, all of this counts persons.
"""

import hashlib
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, Field

from fedloom.errors import InputError
from fedloom.federation.policy import SiteSettings
from fedloom.system.files import read_sealed, write_sealed, writing

#: In a site's folder. Without it, all rows come in at once.
FOLDER = "rows"
#: Of rows. The first is a table's, and each has a record of its own.
KINDS = ("", "conversations", "documents", "pictures", "test-pictures")
#: A way to group the rows, and one of its groups. The first way has one group, the whole data set.
_Group = tuple[int, str]
#: The person of a row that has none. No job uses such a row, so it hides no other.
NOBODY = ""


class Row(NamedTuple):
    digest: str
    #: For each of the record's groupings, a hash of the row's group.
    groups: tuple[str, ...]
    #: A hash of its person's id, or `NOBODY`. None if each row counts for itself.
    person: str | None = None

    def memberships(self) -> list[_Group]:
        return list(enumerate(("", *self.groups)))


class Record(BaseModel):
    #: The columns that jobs have read, and those by which they have made clients.
    columns: list[str] = Field(default_factory=list)
    groupings: list[str] = Field(default_factory=list)
    used: list[Row] = Field(default_factory=list)
    resting: list[Row] = Field(default_factory=list)
    #: How many new rows were waiting when a job last read the data.
    waiting: int = 0
    #: How often the rows in use have changed.
    edition: int = 0

    def describe(self, minimum: int) -> str:
        text = f"{len(self.used):,} rows are in use, and {self.waiting:,} new or changed rows wait"
        if self.waiting:
            text += f" until their client has {minimum}"
        if self.resting:
            text += f". {len(self.resting):,} more rest until new rows come in, to hide rows that were taken out"
        return text


class Admission(NamedTuple):
    """Places among the rows. All other rows wait."""

    used: list[int]
    resting: list[int]
    #: Whether other rows are in use than before.
    has_changed: bool = False


def record_path(folder: Path, settings: SiteSettings, name: str, kind: str = "") -> Path:
    """Names for the same place share a record. It follows a name to another place, such as next month's file."""
    place = settings.place(name, folder)
    aliases = sorted(other for other in settings.data if settings.place(other, folder) == place)
    ending = f".{kind}.json" if kind else ".json"
    paths = [folder / FOLDER / (hashlib.sha256(alias.encode()).hexdigest()[:32] + ending) for alias in aliases]
    return next(filter(Path.exists, paths), paths[0])


def read_record(path: Path) -> Record | None:
    try:
        return Record.model_validate(read_sealed(path))
    except FileNotFoundError:
        return None
    except ValueError:
        raise InputError(
            f"{path}, the record of the rows in use, is damaged. Restore it. If you delete it instead, all rows come "
            "in at once, and the difference from earlier answers may show a few of them."
        ) from None


def write_record(path: Path, record: BaseModel) -> None:
    with writing(path.parent):
        path.parent.mkdir(mode=0o700, exist_ok=True)
    write_sealed(path, record.model_dump(mode="json"))


def admit(record: Record, rows: Sequence[Row], minimum: int, secret: bytes) -> Admission:
    """The digests of `rows` are of the record's columns. `secret` decides which rows rest."""
    used, others, deleted = _match(record.used, rows, range(len(rows)))
    resting, new, _ = _match(record.resting, rows, others)
    coming = _in_large_groups(new, rows, minimum)
    renewed = _sizes(rows[at] for at in coming)
    returning = {at for at in resting if all(group in renewed for group in rows[at].memberships())}
    exposed = Counter({group: count for group, count in _sizes(deleted).items() if group not in renewed})
    # The draw depends on no cell, so that a row's values decide nothing about other rows.
    draw = random.Random(secret + str(len(record.used)).encode())
    covering = _cover(exposed, deleted, used, rows, minimum, draw)
    return Admission(
        used=sorted({*used, *coming, *returning} - covering),
        resting=sorted({*resting, *covering} - returning),
        has_changed=bool(coming or deleted),
    )


def _match(known: Sequence[Row], rows: Sequence[Row], places: Iterable[int]) -> tuple[list[int], list[int], list[Row]]:
    """Those of the places whose rows are known, the other places, and the known rows that are not there."""
    unmatched = defaultdict(list)
    for row in known:
        unmatched[row.digest].append(row)
    found = []
    others = []
    for at in places:
        if equal := unmatched.get(rows[at].digest):
            equal.pop()
            found.append(at)
        else:
            others.append(at)
    return found, others, [row for equal in unmatched.values() for row in equal]


def _sizes(rows: Iterable[Row]) -> Counter[_Group]:
    """Each group's number of persons, or of rows."""
    owners = {(group, _owner(row, at)) for at, row in enumerate(rows) for group in row.memberships()}
    return Counter(group for group, owner in owners if owner != NOBODY)


def _owner(row: Row, place: int) -> str | int:
    return place if row.person is None else row.person


def _in_large_groups(places: list[int], rows: Sequence[Row], minimum: int) -> list[int]:
    """The most of these rows of which every group has none or enough."""
    while True:
        sizes = _sizes(rows[at] for at in places)
        kept = [at for at in places if all(sizes[group] >= minimum for group in rows[at].memberships())]
        if len(kept) == len(places):
            return kept
        places = kept


def _cover(
    exposed: Counter[_Group],
    deleted: list[Row],
    used: list[int],
    rows: Sequence[Row],
    minimum: int,
    draw: random.Random,
) -> set[int]:
    """Rows to take out with the deleted ones: so many that each group which loses any loses enough, or all it has."""
    if minimum == 1 or not exposed:
        return set()
    members: dict[_Group, dict[str | int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for at in used:
        for group in rows[at].memberships() if rows[at].person != NOBODY else ():
            members[group][_owner(rows[at], at)].append(at)
    counted = {row.person for row in deleted}
    covering: set[int] = set()
    pending = set(exposed)
    done = set()
    while pending:
        group = max(pending)  # the whole data set comes last, since its groups' rows count for it too
        done.add(group)
        others = [places for owner, places in members[group].items() if owner not in counted]
        free = [places for places in others if covering.isdisjoint(places)]
        taken_out = exposed[group] + len(others) - len(free)
        lacking = minimum - taken_out
        if len(free) - lacking < minimum:  # what is left must be enough for an upload
            lacking = len(free) if lacking > 0 else 0
        for places in draw.sample(free, max(lacking, 0)):
            covering.update(places)
            pending.update(group for at in places for group in rows[at].memberships())
        pending -= done
    return covering
