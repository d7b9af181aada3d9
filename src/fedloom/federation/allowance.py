"""How much one approval lets a master ask for, and the site's own count of it.

A sum is whatever the site gives for one model in one round: its update, or one kind of figures. The master names the
runs. If it keeps one name, that run's sums are soon spent, and if it changes the name, the month's runs are.
"""

import hashlib
import json
import time
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from fedloom.config.job import Job
from fedloom.federation.audit import append_line
from fedloom.federation.policy import NeedsApproval
from fedloom.system.files import writing
from fedloom.system.locks import locked

MONTH_DAYS = 30
#: The kinds of sum that are no evaluation.
TRAINING = "training"
STATISTICS = "statistics"
ANALYSIS = "analysis"
_MONTH_SECONDS = MONTH_DAYS * 86400.0
_AGAIN = "The site's operator can allow as much again with `fedloom site approve`."


def sums_allowed(job: Job, kind: str) -> int:
    """What a run needs, and a few more for rounds that come out another way after a crash, as on some GPUs."""
    if kind == STATISTICS:
        return 1
    if job.analysis:  # a site runs it only if its class declares the same number
        declared = job.analysis.options.get("max_sums")
        return declared if kind == ANALYSIS and isinstance(declared, int) else 0
    if kind == TRAINING:
        needed = job.rounds
    elif job.eval.every:
        needed = job.rounds // job.eval.every + 2  # the starting model and the last one are evaluated too
    else:
        return 0
    return needed + 3 + needed // 10


def rounds_pinned(job: Job, monthly_runs: int) -> int:
    """For a job with noise and no ε of its own: an approval lets it spend what so many rounds cost.

    The quarter more is for the scaling of a table's columns, and for rounds that are charged again.
    """
    return monthly_runs * (job.rounds + job.rounds // 4 + 3)


@dataclass
class _Run:
    #: When it last asked for a new sum.
    active_at: float = 0.0
    #: By kind, a hash of each sum's request.
    sums: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))


def _short_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


class Allowance:
    """The file has a line for each sum. A new approval deletes it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._runs: dict[str, _Run] = {}
        #: The file's size when it was last read or written here.
        self._size = 0

    def charge(self, job: Job, monthly_runs: int, run_name: str, kind: str, request: bytes) -> None:
        """Count a sum before it leaves, or raise `NeedsApproval`. A request that the run has made before is free."""
        with writing(self._path), locked(self._path.with_suffix(".lock")):  # jobs of one approval may run at once
            self._charge(job, monthly_runs, run_name, kind, request)

    def _charge(self, job: Job, monthly_runs: int, run_name: str, kind: str, request: bytes) -> None:
        name = _short_hash(run_name.encode())
        recent = self._recent()
        if name not in recent and len(recent) >= monthly_runs:
            raise NeedsApproval(
                f"approval: it allows {monthly_runs} runs in {MONTH_DAYS} days (policy.monthly_runs), and the master "
                f"asks for another. {_AGAIN}"
            )
        asked = recent.get(name, _Run()).sums[kind]
        digest = _short_hash(request)
        if digest in asked:
            return
        limit = sums_allowed(job, kind)
        if len(asked) >= limit:
            raise NeedsApproval(
                f"approval: it allows a run {limit} sums for {kind}, and the master asks for another. {_AGAIN}"
            )
        line = {"run": name, "kind": kind, "request": digest, "at": time.time()}
        append_line(self._path, line)
        self._count(**line)  # type: ignore[arg-type]
        self._size = self._size_on_disk()

    def recent_runs(self) -> int:
        return len(self._recent())

    def reset(self) -> None:
        self._path.unlink(missing_ok=True)

    def _recent(self) -> dict[str, _Run]:
        if self._size != self._size_on_disk():
            self._read()
        since = time.time() - _MONTH_SECONDS
        return {name: run for name, run in self._runs.items() if run.active_at > since}

    def _count(self, run: str, kind: str, request: str, at: float) -> None:
        if run not in self._runs or at - self._runs[run].active_at > _MONTH_SECONDS:
            self._runs[run] = _Run()  # a name that has rested for a month is another run's
        self._runs[run].active_at = at
        self._runs[run].sums[kind].add(request)

    def _size_on_disk(self) -> int:
        return self._path.stat().st_size if self._path.exists() else 0

    def _read(self) -> None:
        content = self._path.read_bytes() if self._path.exists() else b""
        self._runs = {}
        self._size = len(content)
        for text in content.splitlines():
            try:
                line = json.loads(text)
                self._count(str(line["run"]), str(line["kind"]), str(line["request"]), float(line["at"]))
            except (ValueError, KeyError, TypeError):
                continue  # a crash cut the line short, so its sum never left
