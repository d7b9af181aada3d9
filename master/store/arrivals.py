"""`arrivals.jsonl`: which deltas made each buffered round. A resume and a replay follow it."""

import json
import os
from collections.abc import Iterator, Mapping
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from fedloom.config import yamlfile
from fedloom.config.job import Job
from fedloom.config.jobfile import flatten
from fedloom.errors import InputError
from fedloom.system.files import seal, writing

ARRIVALS = "arrivals.jsonl"
_MAX_LINE_BYTES = 256 << 20


class Assignment(NamedTuple):
    """One client's training, from when it is sampled."""

    #: The round in which it began, and so the version that it trains on.
    round: int
    #: How many clients were sampled before it. That breaks ties between those that end at the same time.
    number: int
    #: On the simulated clock: when it ends, and whether the client then drops out.
    ends: float
    drops: bool


class Arrivals(BaseModel):
    """One buffered round. The rounds up to it together tell which clients are still training."""

    model_config = ConfigDict(populate_by_name=True)

    round: int
    #: In the order of their arrival, each with the round in which it began.
    arrived: dict[str, int] = Field(default_factory=dict)
    #: The clients that were given up, each with the reason.
    left_out: dict[str, str] = Field(default_factory=dict)
    #: Those that began in this round, and still train at its end.
    began: dict[str, Assignment] = Field(default_factory=dict)
    #: How many clients have been sampled so far. The file has it under another name.
    sampled: int = Field(default=0, validation_alias="trips", serialization_alias="trips")
    #: The simulated time.
    seconds: float = 0.0
    #: Whether the clients that began on one version were trained together, under `client.lockstep`.
    batched: bool = False


def _read(path: Path) -> Iterator[tuple[Arrivals, int]]:
    """The rounds up to the first that is not whole, each with the place in the file where it ends."""
    try:
        with path.open("rb") as file:
            for round in count(1):
                text = file.readline(_MAX_LINE_BYTES)
                content = json.loads(text)
                if content.pop("crc") != seal(content) or content["round"] != round or not text.endswith(b"\n"):
                    return
                yield Arrivals.model_validate(content), file.tell()
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _next_round(rounds: Iterator[tuple[Arrivals, int]]) -> Arrivals | None:
    arrivals, _ = next(rounds, (None, 0))
    return arrivals


def check_arrivals(job: Job, run: Path, rounds: int) -> None:
    """Raises if the run of this job is buffered, and lacks the arrivals of any of its first rounds."""
    if not job.asynchronous:
        return
    whole = sum(1 for _ in islice(_read(run / ARRIVALS), rounds))
    if whole < rounds:
        raise InputError(f"{run / ARRIVALS} is damaged at round {whole + 1}. Restore it.")


def check_replay(job: Job) -> None:
    """Raise unless the job can follow the arrivals that `asynchronous.replay` names. Changes nothing."""
    source = job.asynchronous.replay if job.asynchronous else None
    if source is None:
        return
    if source == job.out:
        raise InputError("asynchronous.replay names this run's own folder. Choose another 'out'.")
    if not ((source / "job.yaml").is_file() and next(_read(source / ARRIVALS), None)):
        raise InputError(
            f"asynchronous.replay: {source} has no round in {ARRIVALS}. Name an asynchronous run's folder."
        )
    theirs = yamlfile.read(source / "job.yaml")
    their_sizes = _sizes(flatten(theirs) if isinstance(theirs, dict) else {})
    for name, (key, ours) in _sizes(flatten(job.plain())).items():
        _, was = their_sizes[name]
        if repr(ours) != repr(was):  # 1 is a client, and 1.0 is all
            raise InputError(f"{key} is {ours}, but the arrivals in {source} were made with {was}. Set it to that.")


def _sizes(job: Mapping[str, object]) -> dict[str, tuple[str, object]]:
    """What a replay must share with its source, each with the key that sets it."""
    keys = {name: f"asynchronous.{name}" for name in ("buffer", "concurrency", "max_staleness")}
    if not job.get(keys["concurrency"]):
        keys["concurrency"] = "clients_per_round"
    return {name: (key, job.get(key)) for name, key in keys.items()}


class ArrivalsFile:
    def __init__(self, run: Path, replay: Path | None) -> None:
        self.path = run / ARRIVALS
        self._replay = replay
        #: What `upcoming` gave last, and the place in the file where that round ends.
        self._upcoming: Arrivals | None = None
        self._upcoming_end = 0

    def rewind(self, done: int) -> Iterator[Arrivals]:
        """Gives the first `done` rounds. After that, `upcoming` goes on from there."""
        self._own = _read(self.path)
        self._end = 0  # where the last round that counts ends in the file
        self._source = _read(self._replay / ARRIVALS) if self._replay else None
        for round in range(1, done + 1):
            arrivals, self._end = next(self._own, (None, 0))
            if arrivals is None:
                raise InputError(
                    f"{self.path} is damaged at round {round}. Restore it, or start again with --overwrite."
                )
            if self._source and arrivals != _next_round(self._source):
                raise InputError(
                    f"asynchronous.replay: round {round} of {self._replay} is not the one that this run has made. "
                    "Name the run that it began with, or start again with --overwrite."
                )
            yield arrivals

    def upcoming(self, round: int) -> Arrivals | None:
        """The next round, if it has been decided: by the run that is replayed, or by this one before a crash."""
        self._upcoming, self._upcoming_end = next(self._source or self._own, (None, 0))
        if self._source and self._upcoming is None:
            raise InputError(
                f"asynchronous.replay: the arrivals of {self._replay} end, or are damaged, after round {round - 1}. "
                f"Set rounds={round - 1} to finish there, or remove the key to go on with real arrivals."
            )
        return self._upcoming

    def write(self, arrivals: Arrivals, durably: bool) -> None:
        """Make this the next round. If it is not the one that the file has there, all later ones go too."""
        if arrivals is self._upcoming and not self._source:
            self._end = self._upcoming_end
            return
        content = arrivals.model_dump(mode="json", by_alias=True)
        self._own = iter(())
        with writing(self.path), self.path.open("ab") as file:
            file.truncate(self._end)
            self._end += file.write(json.dumps(content | {"crc": seal(content)}).encode() + b"\n")
            if durably:
                file.flush()
                os.fsync(file.fileno())
