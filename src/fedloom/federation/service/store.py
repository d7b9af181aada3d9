"""What outlasts a coordinator: every run and the sites' last calls in `queue.sqlite`, and each run's folder."""

import os
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from fedloom.errors import FedloomError, InputError
from fedloom.federation.user_calls import RunRow, SiteRow

_TABLES = """
CREATE TABLE IF NOT EXISTS runs (id INTEGER PRIMARY KEY AUTOINCREMENT, state TEXT NOT NULL, record TEXT NOT NULL);
CREATE INDEX IF NOT EXISTS runs_by_state ON runs (state);
CREATE TABLE IF NOT EXISTS sites (name TEXT PRIMARY KEY, record TEXT NOT NULL);
"""
_MAX_ID_DIGITS = 18


class RunTerms(BaseModel):
    """What a run needs of the sites. Its master works this out, and so a run can wait without one."""

    #: The sites that get the offer. None stands for every member.
    sites: list[str] | None = None
    #: How many of them must be there to begin, and how many of those that began to go on. None stands for all.
    to_begin: int | None = None
    to_go_on: int | None = None
    why_plain: str = ""


class StoredRun(RunRow):
    #: The name of the folder with its files, which the runs of a sweep share.
    submission: str
    #: As in `NewRun`.
    file: str
    stats: bool = False
    overrides: list[str] = Field(default_factory=list)
    named_sites: list[str] = Field(default_factory=list)
    terms: RunTerms | None = None
    #: The federation's members when it was offered. With others, its master may make another offer.
    members: dict[str, str] = Field(default_factory=dict)
    #: The sites that have been told to work on it.
    sites: list[str] = Field(default_factory=list)
    has_begun: bool = False

    def row(self) -> RunRow:
        return RunRow(**{key: getattr(self, key) for key in RunRow.model_fields})


class RunPaths:
    def __init__(self, federation: Path, run: StoredRun) -> None:
        self.job = submissions_in(federation) / run.submission
        self.folder = _runs_in(federation) / run.id
        self.offer = self.folder / "offer.json"
        self.log = self.folder / "log.txt"
        #: All that the run's master can write. Whatever is read from here may be a trap, such as a link to a key.
        self.work = self.folder / "work"
        self.out = self.work / "run"


def _runs_in(federation: Path) -> Path:
    return federation / "runs"


def submissions_in(federation: Path) -> Path:
    return federation / "submissions"


def _number(id: str) -> int:
    """0 for a text that is no run's id."""
    return int(id) if id.isascii() and id.isdecimal() and len(id) <= _MAX_ID_DIGITS else 0


class Store:
    """Any thread may use it. Each change is on the disk when its method returns."""

    def __init__(self, federation: Path) -> None:
        self._path = federation / "queue.sqlite"
        self._lock = threading.Lock()
        #: A queue from a backup lacks the newest runs. A run with the id of one would get its folder, and its results.
        self._last_folder = 0
        with suppress(FileNotFoundError):
            self._last_folder = max(map(_number, os.listdir(_runs_in(federation))), default=0)
        with self._reporting():
            self._database = sqlite3.connect(self._path, check_same_thread=False)
            self._database.executescript(_TABLES)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            raise FedloomError(f"cannot use {self._path}: {error}. Make room or mend the disk.") from None
        except (sqlite3.DatabaseError, ValidationError):
            raise FedloomError(f"{self._path} is damaged. Restore it from a backup.") from None

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._reporting(), self._database:
            yield self._database

    def close(self) -> None:
        with self._lock:
            self._database.close()

    def new_ids(self, count: int) -> list[str]:
        """None is given twice, even if its run is never saved."""
        with self._transaction() as database:
            [last] = database.execute("SELECT COALESCE(MAX(seq), 0) FROM sqlite_sequence").fetchone()
            last = max(last, self._last_folder)
            database.execute("DELETE FROM sqlite_sequence")
            database.execute("INSERT INTO sqlite_sequence VALUES ('runs', ?)", (last + count,))
        return [str(last + 1 + index) for index in range(count)]

    def save(self, *runs: StoredRun) -> None:
        """All or none."""
        with self._transaction() as database:
            rows = [(run.id, run.state, run.model_dump_json()) for run in runs]
            database.executemany("INSERT OR REPLACE INTO runs VALUES (?, ?, ?)", rows)

    def _select(self, clause: str, *values: int) -> list[StoredRun]:
        with self._transaction() as database:
            rows = database.execute(f"SELECT record FROM runs {clause}", values)
            return [StoredRun.model_validate_json(record) for (record,) in rows]

    def get(self, id: str) -> StoredRun:
        for run in self._select("WHERE id = ?", _number(id)):
            return run
        raise InputError(f"there is no run {id!r:.40}. `fedloom user runs` lists them.")

    def newest(self, limit: int, before: str | None) -> list[StoredRun]:
        bound = 10**_MAX_ID_DIGITS if before is None else _number(before)
        return self._select("WHERE id < ? ORDER BY id DESC LIMIT ?", bound, limit)

    def unfinished(self) -> list[StoredRun]:
        return self._select("WHERE state IN ('waiting', 'running') ORDER BY id")

    def counts(self) -> dict[str, int]:
        """Of the runs, by state."""
        with self._transaction() as database:
            return dict(database.execute("SELECT state, COUNT(*) FROM runs GROUP BY state"))

    def sites(self) -> list[SiteRow]:
        with self._transaction() as database:
            return [SiteRow.model_validate_json(record) for (record,) in database.execute("SELECT record FROM sites")]

    def save_sites(self, sites: Sequence[SiteRow]) -> None:
        with self._transaction() as database:
            rows = [(site.name, site.model_dump_json()) for site in sites]
            database.executemany("INSERT OR REPLACE INTO sites VALUES (?, ?)", rows)
