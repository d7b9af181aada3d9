"""The audit log that each end keeps: a line of JSON for each event, only ever appended to."""

import json
import os
from pathlib import Path
from typing import Any

from fedloom.federation.identity import now
from fedloom.system.files import writing


def append_line(path: Path, line: dict[str, Any]) -> None:
    """In one write, since several processes append."""
    with writing(path), path.open("ab+") as file:
        size = os.fstat(file.fileno()).st_size
        torn = size and os.pread(file.fileno(), 1, size - 1) != b"\n"  # by a crash, or a full disk
        file.write((b"\n" if torn else b"") + json.dumps(line).encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())


class Audit:
    def __init__(self, folder: Path, **always: Any) -> None:
        self._folder, self._always = folder, always

    def about(self, **always: Any) -> "Audit":
        """The same log, with these fields in each line."""
        return Audit(self._folder, **self._always, **always)

    def note(self, event: str, **fields: Any) -> None:
        line = {"time": now().isoformat(timespec="milliseconds"), "event": event, **self._always, **fields}
        append_line(self._folder / "audit.jsonl", line)
