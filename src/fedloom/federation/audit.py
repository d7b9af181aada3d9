"""The audit log that each end keeps in `audit.jsonl`: a line of JSON for each event, only ever appended to.

Each line has a `time` and an `event`, and where they apply a `job` and a `site`. The events are:

- `created`, `added`, `renewed`, `removed`: the folder was made, or a site's membership changed.
- `started`, `offered`, `approved`: a master started, a site got a job, or it approved one. At the site, `by` names who.
- `held`: a job waits for a person although `policy.approve` is `builtin`, for this `reason`.
- `allowed`: the operator allowed a secure `sum` that the site had refused.
- `refused`, `error`: a site refused a job or failed at it, or the master refused a connection. Repeated connections
  are counted once a minute.
- `joined`, `entered`: a site joined the federation or a run, or its clients count from this `round` on.
- `absent`: a run ended in which this member took no part, for this `reason`.
- `release`: something that depends on the data has passed the site's door. `kinds` says of each part whether it is
  masked, noisy or plain. Only the site has this line.
- `upload`: an update, a metric or statistics were sent, with the `kind`, `bytes`, `sha256` and `round`. Both ends
  record the same hash. If the transfer broke off, only the site has a line, with no hash.
- `model`: the site got the final model, with this `sha256`.
- `ledger`: the site began its record of spent privacy.
"""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedloom.federation.identity import now
from fedloom.system.files import writing


def append_line(path: Path, line: dict[str, Any]) -> None:
    """Append in one write, since several processes share the file."""
    content = json.dumps(line).encode() + b"\n"
    with writing(path), path.open("ab+") as file:
        size = os.fstat(file.fileno()).st_size
        if size and os.pread(file.fileno(), 1, size - 1) != b"\n":  # a crash or a full disk cut the last line short
            content = b"\n" + content
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


class Audit:
    def __init__(self, folder: Path, **always: Any) -> None:
        self._folder = folder
        self._always = always

    def about(self, **always: Any) -> "Audit":
        """The same log, with these fields in each line."""
        return Audit(self._folder, **self._always, **always)

    def note(self, event: str, **fields: Any) -> None:
        line = {"time": now().isoformat(timespec="milliseconds"), "event": event, **self._always, **fields}
        append_line(self._folder / "audit.jsonl", line)

    def lines(self, event: str) -> Iterator[dict[str, Any]]:
        """Those that a crash has cut short are left out."""
        mention = json.dumps({"event": event})[1:-1].encode()
        with suppress(FileNotFoundError), (self._folder / "audit.jsonl").open("rb") as file:
            for text in file:
                if mention in text:
                    with suppress(ValueError):
                        yield json.loads(text)
