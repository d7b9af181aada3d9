"""Clients' state on disk: a file for each version, so a checkpoint copies nothing and memory holds nothing.

Where the state itself stays at the site, these files hold the receipts that name the site's files.
"""

import io
import json
import math
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from fedloom.errors import FedloomError
from fedloom.model.tensors import DTYPES, Tensors, is_finite, payload, safetensors_header
from fedloom.system.files import crc_of, writing
from fedloom.system.state_files import RECEIPT, file_name, home_of, is_whole, versions
from fedloom.transport.channel import Faulty
from fedloom.transport.link import Link
from fedloom.transport.wire import Spec


def _crc_of_name(path: Path) -> int:
    return zlib.crc32(f"{path.parent.name}/{path.name}".encode())


@contextmanager
def opened(path: Path | None) -> Iterator[tuple[dict[str, Spec], BinaryIO]]:
    """The tensors of a safetensors file in their order, and the file at the first one's bytes."""
    if path is None:
        yield {}, io.BytesIO()
        return
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        del header["__metadata__"]
        yield {name: Spec(DTYPES[entry["dtype"]], tuple(entry["shape"])) for name, entry in header.items()}, file


class ClientStates:
    def __init__(self, folder: Path, scratch: Path) -> None:
        self._folder = folder
        self._scratch = scratch
        #: The XOR of the checksums of the names of all clients' newest files. By it a resume notices a missing one.
        self.digest = 0
        #: By a client's folder, its newest file, if no checkpoint has flushed that to disk yet.
        self._unsynced: dict[Path, Path] = {}

    def _homes(self) -> Iterator[Path]:
        return self._folder.glob("*/*")

    def all_of(self, client: str) -> list[tuple[int, Path]]:
        return versions(home_of(self._folder, client))

    def newest(self, client: str, until: float = math.inf) -> Path | None:
        paths = [path for round, path in self.all_of(client) if round <= until]
        if not paths:
            return None
        path = paths[-1]
        if not is_whole(path):
            raise FedloomError(f"{path}, the state of the client {client!r}, is damaged. Restore it to go on.")
        return path

    def kept_at_site(self, client: str) -> list[str]:
        """The site's files for which the client has a receipt. A damaged one stands for every file of its round."""
        names = []
        for round, path in self.all_of(client):
            if is_whole(path):
                names.append(file_name(*load_file(path)[RECEIPT].tolist()))
            else:
                names.append(str(round))
        return names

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
                        raise Faulty("it sent a client's state that is not finite")
                return path.rename(f"{path}-{crc_of(path):08x}")
            except SafetensorError:
                raise Faulty("it sent a client's state that is no safetensors file") from None
            finally:
                path.unlink(missing_ok=True)

    def commit(self, round: int, received: Mapping[str, Path], checkpoints: Sequence[int]) -> None:
        """Make these the clients' newest states, and drop versions that none of the `checkpoints` needs."""
        with writing(self._folder):
            for client, source in received.items():
                home = home_of(self._folder, client)
                home.mkdir(parents=True, exist_ok=True)
                older = versions(home)
                crc = source.name[-8:]  # `receive` has put it at the end of the name
                path = source.rename(home / f"{round}-{crc}.safetensors")
                self._unsynced[home] = path
                self.digest ^= _crc_of_name(path)
                if older:
                    _, replaced = older[-1]
                    self.digest ^= _crc_of_name(replaced)
                for (since, old), (until, _) in pairwise([*older, (round, path)]):
                    if not any(since <= checkpoint < until for checkpoint in checkpoints):
                        old.unlink()

    def take_unsynced(self) -> list[Path]:
        """The files and folders that a checkpoint taken now must flush to disk."""
        if not self._unsynced:
            return []
        files = list(self._unsynced.values())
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
            found ^= _crc_of_name(path)
            if since > checked_until and not is_whole(path):
                raise ValueError(f"the file {path} of a client is damaged")
        if found != digest:
            raise ValueError(f"a client's state is missing in {self._folder}")

    def roll_back(self, round: int, digest: int) -> None:
        self.digest = digest
        for home in self._homes():
            for since, path in versions(home):
                if since > round:
                    path.unlink()
