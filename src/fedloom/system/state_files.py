"""How the files of clients' state are named, at the master and at a site alike."""

import hashlib
import os
import zlib
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from fedloom.system.files import crc_of

#: What the master keeps for a state that stays at the site: a tensor of its round and its file's number.
RECEIPT = "receipt"


class FileInMemory(NamedTuple):
    """It has those methods of a `Path` that a new state needs."""

    content: bytes

    @property
    def name(self) -> str:
        return f"{zlib.crc32(self.content):08x}"

    def read_bytes(self) -> bytes:
        return self.content

    def unlink(self, missing_ok: bool = False) -> None:
        pass


#: A client's state that the master has received, and has yet to commit. Its name ends in its checksum.
NewState = Path | FileInMemory


@lru_cache(4096)  # it is needed several times in each of a client's rounds, and a new path is slow to make
def home_of(folder: Path, client: str) -> Path:
    name = hashlib.sha256(client.encode()).hexdigest()[:32]  # an id need not be a safe file name
    return folder.joinpath(name[:2], name)


def file_name(round: int, crc: int) -> str:
    return f"{round}-{crc:08x}.safetensors"


def receipt_name(name: str) -> str:
    """The `file_name` of the receipt for a site's file, whose own name may go on with a checksum."""
    stem, dot, suffix = name.rpartition(".")
    return "-".join(stem.split("-")[:2]) + dot + suffix


def site_file_name(home: Path, round: int, number: int) -> str | None:
    """The file in a site's folder that a receipt names, whole or not."""
    wanted = file_name(round, number)
    stem = wanted.partition(".")[0]
    return next((name for name in names_in(home) if name.startswith(stem) and receipt_name(name) == wanted), None)


def site_file(home: Path, round: int, number: int) -> Path | None:
    name = site_file_name(home, round, number)
    return home / name if name else None


def names_in(home: Path) -> list[str]:
    try:
        return os.listdir(home)
    except (FileNotFoundError, NotADirectoryError):
        return []


def version_names(home: Path) -> list[tuple[int, str]]:
    """The names of a folder's files with their rounds, oldest first. Paths would cost more than listing them."""
    rounds = {name: name.partition("-")[0] for name in names_in(home)}
    return sorted((int(round), name) for name, round in rounds.items() if round.isdigit())


def versions(home: Path) -> list[tuple[int, Path]]:
    return [(round, home / name) for round, name in version_names(home)]


def read_small(home: Path, name: str, limit: int) -> bytes | None:
    """The file's content. None unless it is whole, and has at most `limit` bytes."""
    try:
        descriptor = os.open(f"{home}/{name}", os.O_RDONLY)
    except (FileNotFoundError, NotADirectoryError):
        return None
    try:
        size = os.fstat(descriptor).st_size
        content = os.read(descriptor, size) if size <= limit else None
    finally:
        os.close(descriptor)
    is_sound = content is not None and name.endswith(f"-{zlib.crc32(content):08x}.safetensors")
    return content if is_sound else None


def write_small(path: str, content: bytes, mode: int = 0o666) -> None:
    """Make a new file, which is not yet flushed to disk."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        rest = memoryview(content)
        while rest:
            rest = rest[os.write(descriptor, rest) :]
    except OSError:
        os.unlink(path)
        raise
    finally:
        os.close(descriptor)


def is_whole(path: Path) -> bool:
    try:
        return path.stem.endswith(f"-{crc_of(path):08x}")
    except (FileNotFoundError, NotADirectoryError):
        return False
