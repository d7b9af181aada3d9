"""How the files of clients' state are named, at the master and at a site alike."""

import hashlib
import os
from pathlib import Path

from fedloom.system.files import crc_of

#: What the master keeps for a state that stays at the site: a tensor of its round and its file's number.
RECEIPT = "receipt"


def home_of(folder: Path, client: str) -> Path:
    name = hashlib.sha256(client.encode()).hexdigest()[:32]  # an id need not be a safe file name
    return folder / name[:2] / name


def file_name(round: int, crc: int) -> str:
    return f"{round}-{crc:08x}.safetensors"


def receipt_name(path: Path) -> str:
    """The `file_name` of the receipt for a site's file, whose own name may go on with a checksum."""
    return "-".join(path.stem.split("-")[:2]) + path.suffix


def site_file(home: Path, round: int, number: int) -> Path | None:
    """The file in a site's folder that a receipt names, whole or not."""
    wanted = file_name(round, number)
    return next((path for _, path in versions(home) if receipt_name(path) == wanted), None)


def versions(home: Path) -> list[tuple[int, Path]]:
    """A folder's files with their rounds, oldest first."""
    try:
        rounds = {name: name.partition("-")[0] for name in os.listdir(home)}
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted((int(round), home / name) for name, round in rounds.items() if round.isdigit())


def is_whole(path: Path) -> bool:
    try:
        return path.stem.endswith(f"-{crc_of(path):08x}")
    except (FileNotFoundError, NotADirectoryError):
        return False
