"""A run's status through its folder, for those who share a disk with the master but cannot call it."""

import json
import os
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedloom.evaluation.history import SECTIONS
from fedloom.report.run import Run
from fedloom.system.text import strict

_NAME = ".status.json"
#: Long enough for a network file system's caches, and for clocks that differ a little.
_STALE_SECONDS = 120.0


def publish(folder: Path, status: Mapping[str, Any]) -> None:
    partial = folder / f"{_NAME}.partial"
    with suppress(OSError):  # a full disk is reported by what must be written
        partial.write_text(json.dumps({"host": socket.gethostname(), "pid": os.getpid(), "status": strict(status)}))
        partial.replace(folder / _NAME)


def withdraw(folder: Path) -> None:
    for name in (_NAME, f"{_NAME}.partial"):
        with suppress(OSError):
            (folder / name).unlink()


def _published(folder: Path) -> dict[str, Any] | None:
    """The status, if the master that wrote it still runs."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads((folder / _NAME).read_bytes())
        if record["host"] == socket.gethostname():
            with suppress(PermissionError):  # another user's process
                os.kill(record["pid"], 0)
        if time.time() - (folder / _NAME).stat().st_mtime < _STALE_SECONDS:
            return dict(record["status"])
    return None


def folder_status(run: Run) -> dict[str, Any]:
    if status := _published(run.folder):
        return status
    done = 0
    metrics: dict[str, Any] = {}
    for line in run.lines():
        done = line["round"]
        metrics |= {section: line[section] for section in SECTIONS if isinstance(line.get(section), dict)}
    phase = "finished" if run.summary else "stopped"
    status = {"phase": phase, "round": done, "rounds": run.settings.get("rounds"), "metrics": metrics}
    return status | {"workers": [], "waiting_for": []} | ({"reason": run.summary.get("reason")} if run.summary else {})
