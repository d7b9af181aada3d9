"""Run one trial, and watch it from outside."""

import contextlib
import json
import re
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import isolation
import psutil
from prepare import WORK
from trials import Trial

#: One trial's figures. Times are in seconds, and memory is in bytes.
Run = dict[str, Any]

_POLL_SECONDS, _LIMIT_SECONDS = 0.02, 600
_COMPARED_ROUND = 3


class TrialError(Exception):
    pass


class _Watcher:
    """Follows `metrics.jsonl`, and the process that writes it: the master, or a peer's server."""

    def __init__(self, path: Path, pid: int) -> None:
        self._path, self._pid, self._read, self._began = path, pid, 0, time.monotonic()
        self.lines: list[dict[str, Any]] = []
        self.start = self.peak = 0.0
        #: The server's CPU seconds so far, by the round after which they were read.
        self.cpu: dict[int, float] = {}

    def look(self) -> None:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError, psutil.NoSuchProcess):
            if self._path.stat().st_size > self._read:
                self._read_lines()
            if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self._pid}/status").read_text()):
                self.peak = int(found[1]) * 1024

    def _read_lines(self) -> None:
        with self._path.open("rb") as file:
            file.seek(self._read)
            whole, end, _ = file.read().rpartition(b"\n")
        self._read += len(whole + end)
        self.lines += map(json.loads, whole.splitlines())
        if self.lines and (round := self.lines[-1].get("round")):
            self.start = self.start or time.monotonic() - self._began
            self._pid = self.lines[-1].get("pid", self._pid)
            self.cpu.setdefault(round, sum(psutil.Process(self._pid).cpu_times()[:2]))


def _follow(trial: Trial, process: subprocess.Popen, watcher: _Watcher) -> int | None:
    """The exit code, or None if time ran out."""
    deadline = time.monotonic() + _LIMIT_SECONDS
    while time.monotonic() < deadline:
        code = process.poll()
        watcher.look()
        if code is not None or (trial.lingers and len(watcher.lines) == trial.rounds):
            return code or 0
        time.sleep(_POLL_SECONDS)
    return None


def measure(trial: Trial) -> Run:
    if (free := psutil.virtual_memory().available) < trial.needs:
        raise TrialError(f"needs {trial.needs / 1e9:.1f} GB of free memory, and {free / 1e9:.1f} GB are free")
    log = WORK / "logs" / f"{trial.key.replace('/', '-')}.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    began = time.monotonic()
    with tempfile.TemporaryDirectory(dir=WORK) as scratch, log.open("w") as output:
        out = Path(scratch, "out")
        out.mkdir()
        process = subprocess.Popen(
            trial.command(out), cwd=scratch, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
        watcher = _Watcher(out / "metrics.jsonl", process.pid)
        try:
            code = _follow(trial, process, watcher)
        finally:
            isolation.end_leftovers()
        with contextlib.suppress(FileNotFoundError):
            shutil.copy(out / "metrics.jsonl", log.with_suffix(".jsonl"))
    rounds = [line for line in watcher.lines if line.get("round")]
    if code != 0:
        raise TrialError(f"{'timed out' if code is None else f'exited with {code}'}; see {log}")
    if [line["clients"] for line in rounds] != [trial.cohort] * trial.rounds:
        raise TrialError(f"did not finish {trial.rounds} rounds of {trial.cohort} clients; see {log}")
    return _figures(watcher, rounds) | {"wall": time.monotonic() - began}


def _figures(watcher: _Watcher, rounds: list[dict[str, Any]]) -> Run:
    warm_up = min(1, len(rounds) - 1)
    seconds = [line["seconds"] for line in rounds]
    seconds[-1] -= rounds[-1].get("time", {}).get("evaluation", 0)  # the peers' last test is in no round either
    run = {
        "round": statistics.median(seconds[warm_up:]),
        "rounds": len(rounds),
        "start": watcher.start,
        "memory": watcher.peak,
    }
    if tested := [line["test"]["accuracy"] for line in watcher.lines if "test" in line]:
        run["accuracy"] = tested[-1]
    if len(rounds) >= _COMPARED_ROUND and "train" in rounds[_COMPARED_ROUND - 1]:
        run["loss"] = rounds[_COMPARED_ROUND - 1]["train"]["loss"]
    # The last round is left out, since the work of finishing may have begun when it is seen.
    if len(seen := [round for round in watcher.cpu if round < len(rounds)]) > 1:
        run["cpu"] = (watcher.cpu[seen[-1]] - watcher.cpu[seen[0]]) / (seen[-1] - seen[0])
    return run
