"""Clients' state on disk: a file for each version, so a checkpoint copies nothing and memory stays flat.

A crash loses whatever is newer than the last checkpoint. So up to `_HELD_BYTES` of small states wait in memory for the
next one, and most are replaced before they are ever written.

Where the state itself stays at the site, these files hold the receipts that name the site's files.
"""

import io
import json
import math
import os
import secrets
import struct
import tempfile
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

import torch
from safetensors import SafetensorError, deserialize, safe_open
from safetensors.torch import load_file

from fedloom.errors import FedloomError
from fedloom.model.tensors import DTYPES, Tensors, is_finite, memory_of, payload, safetensors_header
from fedloom.system.files import crc_of, writing
from fedloom.system.state_files import (
    FileInMemory,
    NewState,
    file_name,
    home_of,
    is_whole,
    read_small,
    version_names,
    versions,
    write_small,
)
from fedloom.transport.channel import Faulty
from fedloom.transport.link import Link
from fedloom.transport.wire import BUNDLE_BYTES, SMALL_STATE_BYTES, Spec, stacked_from

#: The end of a receipt's file: its round and its number.
_RECEIPT = struct.Struct("<2q")
#: The most memory for committed states, and again for those that a round has received. Each takes this much extra.
_HELD_BYTES = 16 << 20
_BOOKKEEPING_BYTES = 1 << 10
_NOT_FINITE = "it sent a client's state that is not finite"
_MALFORMED = "it sent a client's state that is no safetensors file"


@dataclass(slots=True)
class _Held:
    """A client's newest state, which has no file yet."""

    round: int
    name: str
    content: bytes
    #: What `kept_at_site` has read from the client's older versions.
    older_receipts: list[str] | None

    @property
    def size(self) -> int:
        return len(self.content) + _BOOKKEEPING_BYTES


def _site_file_of(receipt: bytes) -> str:
    return file_name(*_RECEIPT.unpack(receipt[-_RECEIPT.size :]))


def _crc_of_name(home: Path, name: str) -> int:
    return zlib.crc32(f"{home.name}/{name}".encode())


def _specs_in(header: bytes) -> dict[str, Spec]:
    entries = json.loads(header)
    del entries["__metadata__"]
    return {name: Spec(DTYPES[entry["dtype"]], tuple(entry["shape"])) for name, entry in entries.items()}


class ClientStates:
    def __init__(self, folder: Path, scratch: Path) -> None:
        self._folder = folder
        self._scratch = scratch
        #: The XOR of the checksums of the names of all clients' newest files. By it a resume notices a missing one.
        self.digest = 0
        #: By a client's folder, its newest file, if no checkpoint has flushed that to disk yet.
        self._unsynced: dict[Path, str] = {}
        #: By client. An entry goes only once a file has taken its place, so sessions read with no lock.
        self._held: dict[str, _Held] = {}
        self._held_bytes = 0
        self._received_bytes = 0
        #: The rounds whose states must stay on disk.
        self._checkpoints: Sequence[int] = ()
        self._lock = threading.RLock()

    def _homes(self) -> Iterator[Path]:
        return self._folder.glob("*/*")

    def newest(self, client: str, until: float = math.inf) -> Path | None:
        with self._lock:
            if client in self._held:
                self._write(client)
        paths = [path for round, path in versions(home_of(self._folder, client)) if round <= until]
        if not paths:
            return None
        path = paths[-1]
        if not is_whole(path):
            raise FedloomError(f"{path}, the state of the client {client!r}, is damaged. Restore it to go on.")
        return path

    @contextmanager
    def opened(self, client: str | None) -> Iterator[tuple[dict[str, Spec], BinaryIO]]:
        """The tensors of the client's newest state in their order, and its file at the first one's bytes."""
        file: BinaryIO
        if client is not None and (held := self._held.get(client)):
            file = io.BytesIO(held.content)
        elif client is not None and (path := self.newest(client)):
            file = path.open("rb")
        else:
            yield {}, io.BytesIO()
            return
        with file:
            yield _specs_in(file.read(int.from_bytes(file.read(8), "little"))), file

    def kept_at_site(self, client: str) -> list[str]:
        """The site's files for which the client has a receipt. A damaged one stands for every file of its round."""
        held = self._held.get(client)
        if held is None:
            return self._receipts_on_disk(client)
        if held.older_receipts is None:
            held.older_receipts = self._receipts_on_disk(client)
        return [*held.older_receipts, _site_file_of(held.content)]

    def _receipts_on_disk(self, client: str) -> list[str]:
        home = home_of(self._folder, client)
        names = []
        for round, name in version_names(home):
            content = read_small(home, name, SMALL_STATE_BYTES)
            names.append(_site_file_of(content) if content else str(round))
        return names

    def bundle(self, clients: Iterable[str]) -> tuple[dict[str, Spec], dict[str, bytes | None]]:
        """The newest states of the first of these clients, for as long as they are small and have the same tensors.

        Gives those tensors' description, and by client their bytes, or None if it has no state.
        """
        header = b""
        found: dict[str, bytes | None] = {}
        size = 0
        for client in clients:
            content: bytes | None
            if held := self._held.get(client):
                content = held.content
            elif names := version_names(home := home_of(self._folder, client)):
                content = read_small(home, names[-1][1], SMALL_STATE_BYTES)
            else:
                found[client] = None
                continue
            if content is None:  # it travels by itself, or is then reported as damaged
                break
            header = header or content[: 8 + int.from_bytes(content[:8], "little")]
            size += len(content)
            if size > BUNDLE_BYTES or not content.startswith(header):
                break
            found[client] = content[len(header) :]
        return _specs_in(header[8:]) if header else {}, found

    def read(self, clients: Iterable[str]) -> Iterator[tuple[str, Tensors]]:
        """The newest state of each of these clients that has one."""
        for client in clients:
            if path := self.newest(client):
                yield client, load_file(path)

    def receive(self, link: Link, specs: Mapping[str, Spec]) -> Path:
        """Take a new state into the scratch folder, and check it. It counts once committed."""
        with writing(self._scratch):
            descriptor, name = tempfile.mkstemp(dir=self._scratch)
            path = Path(name)
            try:
                with open(descriptor, "wb") as file:
                    file.write(safetensors_header(specs))
                    link.receive_file(file, payload(specs))
                with safe_open(path, "pt") as state:
                    if not all(is_finite(state.get_tensor(key)) for key in state.keys()):  # noqa: SIM118
                        raise Faulty(_NOT_FINITE)
                return path.rename(f"{path}-{crc_of(path):08x}")
            except SafetensorError:
                raise Faulty(_MALFORMED) from None
            finally:
                path.unlink(missing_ok=True)

    def receive_bundle(self, link: Link, specs: Mapping[str, Spec], count: int) -> Iterator[NewState]:
        """As `receive`, for so many small states with the same tensors."""
        rows = torch.empty(count, payload(specs), dtype=torch.uint8)
        link.receive({"states": rows})
        header = safetensors_header(specs)
        try:
            deserialize(header + memory_of(rows[0]))
        except SafetensorError:
            raise Faulty(_MALFORMED) from None
        if not all(map(is_finite, stacked_from(specs, rows).values())):
            raise Faulty(_NOT_FINITE)
        with self._lock:
            self._received_bytes += rows.nbytes + count * (len(header) + _BOOKKEEPING_BYTES)
            has_room = self._received_bytes <= _HELD_BYTES
        if has_room:
            yield from (FileInMemory(header + row.data) for row in rows.numpy())
            return
        prefix = secrets.token_hex(8)
        with writing(self._scratch):
            for index, row in enumerate(rows.numpy()):
                content = header + row.data
                path = self._scratch / f"{prefix}{index}-{zlib.crc32(content):08x}"
                write_small(str(path), content, 0o600)
                yield path

    def commit(self, round: int, received: Mapping[str, NewState], checkpoints: Sequence[int]) -> None:
        """Make these the clients' newest states, and drop versions that none of the `checkpoints` needs."""
        with self._lock, writing(self._folder):
            self._checkpoints = checkpoints
            self._received_bytes = 0
            for client, state in received.items():
                self._commit(round, client, state)
            if self._held_bytes > _HELD_BYTES:
                self._make_room()

    def _make_room(self) -> None:
        for client in list(self._held):
            self._write(client)
            if self._held_bytes <= _HELD_BYTES:
                return

    def _commit(self, round: int, client: str, state: NewState) -> None:
        home = home_of(self._folder, client)
        name = f"{round}-{state.name[-8:]}.safetensors"
        self.digest ^= _crc_of_name(home, name)
        replaced = self._held.get(client)  # no checkpoint needs it, or it would have been written
        if replaced:
            self._held_bytes -= replaced.size
            self.digest ^= _crc_of_name(home, replaced.name)
        elif older := version_names(home):
            self.digest ^= _crc_of_name(home, older[-1][1])
        if isinstance(state, FileInMemory):
            held = _Held(round, name, state.content, replaced.older_receipts if replaced else None)
            self._held[client] = held
            self._held_bytes += held.size
        else:
            self._add_file(home, round, name, partial(os.rename, state))
            self._held.pop(client, None)

    def _add_file(self, home: Path, round: int, name: str, make: Callable[[str], None]) -> None:
        older = version_names(home)
        if not older:
            home.mkdir(parents=True, exist_ok=True)
        make(f"{home}/{name}")
        self._unsynced[home] = name
        for (since, old), (until, _) in pairwise([*older, (round, name)]):
            if not any(since <= checkpoint < until for checkpoint in self._checkpoints):
                os.unlink(f"{home}/{old}")

    def _write(self, client: str) -> None:
        held = self._held[client]
        write = partial(write_small, content=held.content, mode=0o600)
        with writing(self._folder):
            self._add_file(home_of(self._folder, client), held.round, held.name, write)
        del self._held[client]
        self._held_bytes -= held.size

    def write_held(self) -> None:
        with self._lock:
            for client in list(self._held):
                self._write(client)

    def take_unsynced(self) -> list[Path]:
        """The files and folders that a checkpoint taken now must flush to disk."""
        self.write_held()
        if not self._unsynced:
            return []
        files = [home / name for home, name in self._unsynced.items()]
        homes = list(self._unsynced)
        self._unsynced = {}
        return [*files, *homes, *{home.parent for home in homes}, self._folder]

    def verify(self, round: int, digest: int, checked_until: int) -> None:
        """Raise ValueError unless the states of `round` are all here.

        The files of the rounds up to `checked_until` are not read now, but checked when they are used.
        """
        found = 0
        for home in self._homes():
            until_round = [(since, path) for since, path in versions(home) if since <= round]
            if not until_round:
                continue
            since, path = until_round[-1]
            found ^= _crc_of_name(home, path.name)
            if since > checked_until and not is_whole(path):
                raise ValueError(f"the file {path} of a client is damaged")
        if found != digest:
            raise ValueError(f"a client's state is missing in {self._folder}")

    def roll_back(self, round: int, digest: int) -> None:
        self.digest = digest
        self._held.clear()
        self._held_bytes = 0
        for home in self._homes():
            for since, path in versions(home):
                if since > round:
                    path.unlink()
