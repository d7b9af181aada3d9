"""The audit log that each end keeps in `audit.jsonl`: a line of JSON for each event, only ever appended to.

Each line has a `time` and an `event`, and where they apply a `job`, a `site`, a `run` and a `user`. It ends with
`previous`, the SHA-256 of all bytes from the start of the last line that has that key, or else of the file. So the
chain also covers a line that a crash cut short, and the lines of an earlier release. The events are:

- `created`, `added`, `renewed`, `removed`: the folder was made, or a site's membership changed.
- `started`, `offered`, `approved`: a master started, a site got a job, or it approved one. At the site, `by` names who.
- `submitted`, `queued`, `paused`, `finished`, `failed`, `cancelled`, `fetched`: the life of a user's run at the
  coordinator. A line with `by: its master` is the word of a process that runs that user's code.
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

import copy
import hashlib
import io
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

from fedloom.errors import InputError
from fedloom.federation.identity import now
from fedloom.system.files import writing
from fedloom.system.locks import lock_if_possible

_CHAINED_END = re.compile(rb', "previous": "([0-9a-f]{64})"}\n\Z')
_TAIL_BYTES = 4096


def _append(file: BinaryIO, make_line: Callable[[], dict[str, Any]]) -> None:
    """Several processes may share the file."""
    lock_if_possible(file)
    size = os.fstat(file.fileno()).st_size
    if size and os.pread(file.fileno(), 1, size - 1) != b"\n":  # a crash or a full disk cut the last line short
        file.write(b"\n")
        file.flush()
    file.write(json.dumps(make_line()).encode() + b"\n")
    file.flush()
    os.fsync(file.fileno())


def append_line(path: Path, line: dict[str, Any]) -> None:
    with writing(path), path.open("ab+") as file:
        _append(file, lambda: line)


def _last_link(file: BinaryIO) -> bytes:
    """The last line that has `previous`, with all after it. If none has, it is the whole file."""
    size = os.fstat(file.fileno()).st_size
    count = _TAIL_BYTES
    while True:
        start = max(0, size - count)
        lines = io.BytesIO(os.pread(file.fileno(), size - start, start)).readlines()
        for index in reversed(range(1 if start else 0, len(lines))):  # the first may be the end of a longer one
            if _CHAINED_END.search(lines[index]):
                return b"".join(lines[index:])
        if not start:
            return b"".join(lines)
        count *= 16


class Chain(NamedTuple):
    lines: int
    #: The hash that the next line will have as `previous`. It vouches for all that is before it.
    head: str


class Audit:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._always: dict[str, Any] = {}

    def about(self, **always: Any) -> Self:
        """The same log, with these fields in each line."""
        marked = copy.copy(self)
        marked._always = self._always | always
        return marked

    def note(self, event: str, **fields: Any) -> None:
        self._append(event, self._always | fields)

    def _append(self, event: str, fields: dict[str, Any]) -> None:
        def line() -> dict[str, Any]:
            previous = hashlib.sha256(_last_link(file)).hexdigest()
            return {"time": now().isoformat(timespec="milliseconds"), "event": event, **fields, "previous": previous}

        path = self._folder / "audit.jsonl"
        with writing(path), path.open("ab+") as file:
            _append(file, line)

    def verify(self, earlier_head: str | None = None) -> Chain:
        """Raises if a line has been changed, added or taken out, or if the log does not go on from `earlier_head`."""
        path = self._folder / "audit.jsonl"
        link = hashlib.sha256()
        has_passed = earlier_head is None
        has_chain = False
        number = 0
        try:
            with path.open("rb") as file:
                for number, text in enumerate(file, 1):
                    if found := _CHAINED_END.search(text):
                        if found[1].decode() != link.hexdigest():
                            raise InputError(f"{path} has been changed, at or just before line {number:,}")
                        has_chain = True
                        link = hashlib.sha256()
                    link.update(text)
                    has_passed = has_passed or link.hexdigest() == earlier_head
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        if not has_chain:
            raise InputError(f"{path} has no chain. An earlier release wrote all of it, or it has been converted.")
        if not has_passed:
            raise InputError(f"{path} never had the hash {earlier_head:.80}, so it was cut short or written anew")
        return Chain(number, link.hexdigest())

    def lines(self, event: str) -> Iterator[dict[str, Any]]:
        """Those that a crash has cut short are left out."""
        mention = json.dumps({"event": event})[1:-1].encode()
        with suppress(FileNotFoundError), (self._folder / "audit.jsonl").open("rb") as file:
            for text in file:
                if mention in text:
                    with suppress(ValueError):
                        yield json.loads(text)
