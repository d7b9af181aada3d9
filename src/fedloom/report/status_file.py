"""A run's status through its folder, for those who share a disk with the master but cannot call it."""

import json
import logging
import os
import socket
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedloom.evaluation.history import EPSILONS, SECTIONS, Line
from fedloom.report.run import RunReader
from fedloom.system.files import read_sealed, seal
from fedloom.system.text import strict

_NAME = ".status.json"
#: Long enough for a network file system's caches, and for clocks that differ a little.
_STALE_SECONDS = 120.0

log = logging.getLogger("fedloom")


def publish(folder: Path, status: Mapping[str, Any]) -> None:
    partial = folder / f"{_NAME}.partial"
    with suppress(OSError):  # a full disk is reported by what must be written
        record = {"host": socket.gethostname(), "pid": os.getpid(), "status": strict(status)}
        partial.write_text(json.dumps(record | {"crc": seal(record)}))  # it need not outlast a crash
        partial.replace(folder / _NAME)


def withdraw(folder: Path) -> None:
    for name in (_NAME, f"{_NAME}.partial"):
        with suppress(OSError):
            (folder / name).unlink()


def _published(folder: Path) -> dict[str, Any] | None:
    """The status, if the master that wrote it still runs."""
    try:
        # A file that a killed master has left is not even read.
        if time.time() - (folder / _NAME).stat().st_mtime >= _STALE_SECONDS:
            return None
        record = dict(json.loads((folder / _NAME).read_bytes()))
        if "crc" in record:  # the checksum is optional, since the master may run another release than this command
            record = read_sealed(folder / _NAME)
    except OSError:
        return None
    except (ValueError, TypeError):
        log.warning("%s is damaged, so it is not known whether a master still runs", folder / _NAME)
        return None
    with suppress(OSError, KeyError, TypeError, ValueError):
        if record["host"] == socket.gethostname():
            with suppress(PermissionError):  # another user's process
                os.kill(record["pid"], 0)  # raises if there is no such process
        return dict(record["status"])
    return None


def folder_status(run: RunReader, lines: Iterable[Line] | None = None) -> dict[str, Any]:
    """If no master has the run, the status is read from `lines`, which by default are all of the run's."""
    if status := _published(run.folder):
        return status
    done = 0
    metrics: dict[str, Any] = {}
    for line in run.lines() if lines is None else lines:
        done = line["round"]
        metrics |= {section: line[section] for section in SECTIONS if isinstance(line.get(section), dict)}
        metrics |= {key: line[key] for key in EPSILONS if key in line}
    phase = "finished" if run.summary else "stopped"
    status = {"phase": phase, "round": done, "rounds": run.settings.get("rounds"), "metrics": metrics}
    status |= {"workers": [], "waiting_for": [], "choices": []}
    if run.summary:
        status["reason"] = run.summary.get("reason")
    if "analysis.name" in run.settings:
        status["sums"] = len(list(run.folder.glob("checkpoints/sums/[0-9]*.json")))
    return status
