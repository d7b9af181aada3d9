"""What the runs of one job leave at a site.

`runs/ID` keeps the last result, a model or statistics, until a new one is whole. Meanwhile the new run works in
`runs/ID.next`. Earlier runs move to `runs/ID.1`, `runs/ID.2` and so on. The site keeps ten of those that have a result
and ten that have none, and deletes older ones with their clients' state.
"""

import logging
import shutil
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from fedloom.system.files import crc_of, read_sealed, sync, write_sealed, writing
from fedloom.system.results import ANALYSIS_FILE

MODEL = "model.safetensors"
STATS = "stats.json"
RECORD = "run.json"
#: A site keeps so many earlier results of a job, and as many of its runs that gave none.
KEPT = 10
_MAX_NAME = 64

log = logging.getLogger("fedloom")


class _RunRecord(NamedTuple):
    #: The master's name for the run.
    name: str = ""
    #: The hash of the master's file from which the model was made, or of the statistics. Empty until there is one.
    received: str = ""
    #: The CRC of the result as the site has stored it.
    checksum: int | None = None
    #: Whether the run stays however many others follow it.
    permanent: bool = False


@cache
def _warn_of_damage(path: Path) -> None:
    log.warning("%s is damaged. The site gets its result anew when the coordinator runs the job again.", path)


def _read_record(folder: Path) -> _RunRecord:
    path = folder / RECORD
    try:
        return _RunRecord(**read_sealed(path))
    except (FileNotFoundError, NotADirectoryError):
        return _RunRecord(permanent=True)  # it may be the operator's own
    except (ValueError, TypeError):
        _warn_of_damage(path)
        return _RunRecord()


def write_record(folder: Path, name: str, received: str = "", permanent: bool = False) -> None:
    result = _result_in(folder)
    checksum = crc_of(result) if received and result else None
    write_sealed(folder / RECORD, _RunRecord(name, received, checksum, permanent)._asdict())


def name_of_run(folder: Path) -> str:
    return _read_record(folder).name


def site_run_of(path: Path) -> Path | None:
    """The folder of a run at a site, if `path` is that folder or a model in it."""
    candidates = [path, *path.resolve().parents[:2]] if path.is_file() else [path]
    return next(
        (
            folder.resolve()
            for folder in candidates
            if (folder / RECORD).is_file() and not (folder / "job.yaml").exists()
        ),
        None,
    )


def _result_in(folder: Path) -> Path | None:
    for name in (MODEL, STATS, ANALYSIS_FILE):
        if (folder / name).exists():
            return folder / name
    return None


@lru_cache(maxsize=8)
def _checksum(path: Path, *version: int) -> int:
    """A served site asks every second, so a file is read again only if its `version` has changed."""
    return crc_of(path)


class Runs:
    def __init__(self, site: Path, job: str) -> None:
        self._states = site / "state"
        self.last = site / "runs" / job
        self._next = self.last.with_suffix(".next")

    @property
    def received(self) -> str:
        """The hash of the last result. Empty if that is missing or damaged, or once a later run has begun."""
        record = _read_record(self.last)
        result = _result_in(self.last)
        if result is None or not record.received or self._next.exists():
            return ""
        status = result.stat()
        if record.checksum != _checksum(result, status.st_ino, status.st_size, status.st_ctime_ns):
            _warn_of_damage(result)
            return ""
        return record.received

    def folder_for(self, run: str) -> Path:
        """Where a run keeps its files until it has its result."""
        if _result_in(self.last) or self._next.exists():
            return self.open(self._next, run)
        return self.open(self.last, run)

    def open(self, folder: Path, run: str) -> Path:
        """Make `folder` this run's. What another run has left in it is put aside."""
        run = run[:_MAX_NAME]
        if folder.exists() and _read_record(folder).name != run:
            self._put_aside(folder, run)
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        write_record(folder, run)
        return folder

    def finish(self, folder: Path, received: str) -> None:
        """The result in `folder` is whole, and becomes the job's last."""
        run = _read_record(folder).name
        write_record(folder, run, received)
        if folder == self.last:
            return
        if self.last.exists():
            self._put_aside(self.last, run)
        with writing(self.last):
            folder.rename(self.last)
            sync(self.last.parent)

    def _earlier(self) -> dict[int, Path]:
        """The folders of earlier runs by their numbers, the oldest first."""
        numbered = {}
        for path in self.last.parent.glob(f"{self.last.name}.*"):
            number = path.suffix.removeprefix(".")
            if number.isdecimal():
                numbered[int(number)] = path
        return dict(sorted(numbered.items()))

    def _states_of(self, run: str) -> list[Path]:
        if not run.isalnum():  # the master chooses the name, so it must not be a path or a pattern
            return []
        return list(self._states.glob(f"*/{run}"))

    def _put_aside(self, folder: Path, running: str) -> None:
        with writing(folder):
            has_files = any(path.name != RECORD for path in folder.iterdir())
            if not has_files and not self._states_of(_read_record(folder).name):
                shutil.rmtree(folder)  # its run never began
                return
            number = max(self._earlier(), default=0) + 1
            folder.rename(self.last.with_suffix(f".{number}"))
        earlier = [path for path in self._earlier().values() if not _read_record(path).permanent]
        finished = [path for path in earlier if _result_in(path)]
        unfinished = [path for path in earlier if path not in finished]
        for path in finished[:-KEPT] + unfinished[:-KEPT]:
            self._delete(path, running)

    def _delete(self, folder: Path, running: str) -> None:
        """Its clients' state goes too, unless the run has gone on in another folder, as under a longer job."""
        log.info("deleting %s, since the site keeps the last %d runs of a job", folder, KEPT)
        run = _read_record(folder).name
        with suppress(OSError):  # the operator may have protected it
            shutil.rmtree(folder)
        others = {_read_record(path).name for path in self.last.parent.iterdir() if path.is_dir()}
        if run != running and run not in others:
            for states in self._states_of(run):
                shutil.rmtree(states, ignore_errors=True)
