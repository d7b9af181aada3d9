"""The checksums of a folder in the cache, which is not trusted without them."""

import json
from pathlib import Path

from fedloom.system.files import crc_of

CHECKSUMS = "checksums.json"


def write_checksums(folder: Path) -> None:
    files = sorted(filter(Path.is_file, folder.rglob("*")))
    (folder / CHECKSUMS).write_text(json.dumps({str(file.relative_to(folder)): crc_of(file) for file in files}))


def first_damaged(folder: Path) -> Path | None:
    """A file that is missing or has changed."""
    try:
        checksums = dict(json.loads((folder / CHECKSUMS).read_bytes()))
        for name, crc in checksums.items():
            if not (folder / name).is_file() or crc_of(folder / name) != crc:
                return folder / name
    except (FileNotFoundError, ValueError, TypeError):
        return folder / CHECKSUMS
    return None
