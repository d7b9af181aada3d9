"""`clients.json`: the sizes of the clients that have trained, for reports."""

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path

from fedloom.algorithm import ClientResult
from fedloom.system.files import write_file

_MAX_CLIENTS = 10_000  # a sample is enough, and memory stays flat


class Census:
    def __init__(self, path: Path, resumed: bool) -> None:
        self._path = path
        self._sizes: dict[str, int] = {}
        if resumed:
            with contextlib.suppress(OSError, ValueError, TypeError):
                self._sizes = dict(json.loads(path.read_bytes()))

    def add(self, clients: Iterable[ClientResult]) -> None:
        for client in clients:
            if len(self._sizes) < _MAX_CLIENTS:
                self._sizes[client.id] = client.examples

    def write(self) -> None:
        write_file(self._path, [json.dumps(self._sizes, sort_keys=True).encode()])
