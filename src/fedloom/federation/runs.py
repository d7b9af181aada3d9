"""What the runs of one job leave at a site. `runs/ID` keeps the last result until a new one is whole."""

import logging
import shutil
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from fedloom.system.files import crc_of, read_sealed, sync, write_sealed, writing

MODEL, STATS = "model.safetensors", "stats.json"
#: A site keeps so many earlier results of a job, and as many of its runs that gave none.
KEPT = 10
_RECORD = "run.json"
_MAX_NAME = 64

log = logging.getLogger("fedloom")


class _Record(NamedTuple):
    #: The master's name for the run.
    name: str = ""
    #: The hash of the master's file from which the model was made, or of the statistics.
    received: str = ""
    #: Of the result as the site has stored it.
    checksum: int | None = None


@cache
def _warn_of_damage(path: Path) -> None:
    log.warning("%s is damaged. The site gets its result anew when the coordinator runs the job again.", path)


def _read(folder: Path) -> _Record:
    path = folder / _RECORD
    if not path.exists():  # the first format has a file for each field, and no checksum
        files = (folder / "name", folder / "received")
        name, received = (file.read_text(errors="replace") if file.exists() else "" for file in files)
        return _Record(name, received if received.isascii() and received.isalnum() and len(received) == 64 else "")
    try:
        return _Record(**read_sealed(path))
    except (ValueError, TypeError):
        _warn_of_damage(path)
        return _Record()


def _result_in(folder: Path) -> Path | None:
    return next((path for path in (folder / MODEL, folder / STATS) if path.exists()), None)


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
        """Empty unless the result is here and whole. Also once a later run has begun, which may end with the same."""
        record, result = _read(self.last), _result_in(self.last)
        if result is None or self._next.exists():
            return ""
        status = result.stat()
        if record.checksum not in (None, _checksum(result, status.st_ino, status.st_size, status.st_ctime_ns)):
            _warn_of_damage(result)
            return ""
        return record.received

    def folder_for(self, run: str) -> Path:
        """Where a run keeps its files until it has its result."""
        beside = _result_in(self.last) or self._next.exists()
        return self.open(self._next if beside else self.last, run)

    def open(self, folder: Path, run: str) -> Path:
        """Make `folder` this run's. What another run has left in it is put aside."""
        run = run[:_MAX_NAME]
        if folder.exists() and _read(folder).name != run:
            self._put_aside(folder, run)
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        write_sealed(folder / _RECORD, _Record(run)._asdict())
        return folder

    def finish(self, folder: Path, received: str) -> None:
        """The result in `folder` is whole, and becomes the job's last."""
        result = _result_in(folder)
        assert result is not None
        record = _Record(_read(folder).name, received, crc_of(result))
        write_sealed(folder / _RECORD, record._asdict())
        if folder == self.last:
            return
        if self.last.exists():
            self._put_aside(self.last, record.name)
        with writing(self.last):
            folder.rename(self.last)
            sync(self.last.parent)

    def _earlier(self) -> dict[int, Path]:
        """By number, the oldest first."""
        folders = self.last.parent.glob(f"{self.last.name}.*")
        return dict(sorted((int(path.suffix[1:]), path) for path in folders if path.suffix[1:].isdecimal()))

    def _states_of(self, run: str) -> list[Path]:
        return list(self._states.glob(f"*/{run}")) if run.isalnum() else []

    def _put_aside(self, folder: Path, running: str) -> None:
        with writing(folder):
            if {path.name for path in folder.iterdir()} <= {_RECORD} and not self._states_of(_read(folder).name):
                shutil.rmtree(folder)  # its run never began
                return
            number = max(self._earlier(), default=0) + 1
            folder.rename(self.last.with_suffix(f".{number}"))
        # The first format promised to keep every run, so those stay.
        earlier = [path for path in self._earlier().values() if (path / _RECORD).exists()]
        finished = [path for path in earlier if _result_in(path)]
        unfinished = [path for path in earlier if path not in finished]
        for path in finished[:-KEPT] + unfinished[:-KEPT]:
            self._delete(path, running)

    def _delete(self, folder: Path, running: str) -> None:
        """With its clients' state, unless the run has gone on in another folder, as under a job with more rounds."""
        log.info("deleting %s, since the site keeps the last %d runs of a job", folder, KEPT)
        run = _read(folder).name
        with suppress(OSError):  # the operator may have protected it
            shutil.rmtree(folder)
        others = {_read(path).name for path in self.last.parent.iterdir() if path.is_dir()}
        if run != running and run not in others:
            for states in self._states_of(run):
                shutil.rmtree(states, ignore_errors=True)
