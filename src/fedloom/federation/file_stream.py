"""Files as a stream of messages: each file's name, and then its content in pieces."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

from fedloom.errors import InputError
from fedloom.system.files import writing

_NAME, _CONTENT = b"n", b"c"
#: Small pieces let gRPC's pings through on a slow link.
_PIECE_BYTES = 64 << 10
_MAX_DEPTH = 16
_MAX_PART_BYTES = 255


def pieces_of(file: BinaryIO) -> Iterator[bytes]:
    while piece := file.read(_PIECE_BYTES):
        yield piece


def messages_of(name: str, file: BinaryIO) -> Iterator[bytes]:
    yield _NAME + os.fsencode(name)
    for piece in pieces_of(file):
        yield _CONTENT + piece


def _place(name: bytes, folder: Path) -> Path:
    parts = name.split(b"/")
    is_plain = all(part not in (b"", b".", b"..") and len(part) <= _MAX_PART_BYTES for part in parts)
    if not is_plain or b"\0" in name or len(parts) > _MAX_DEPTH:
        raise InputError(f"{os.fsdecode(name)!r:.80} cannot name a file. Use a relative path that stays in its folder.")
    return folder / os.fsdecode(name)


def _create(path: Path) -> BinaryIO:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open("xb")
    except (FileExistsError, NotADirectoryError):
        raise InputError(f"two files have the name {path.name!r:.80}. Rename one.") from None


def receive_files(
    messages: Iterable[bytes], folder: Path, check: Callable[[int, int], None] = lambda files, size: None
) -> None:
    """Write them durably below `folder`, which holds no link. `check` gets the totals before each write."""
    files = size = 0
    file: BinaryIO | None = None
    with writing(folder), ExitStack() as last_file:
        for message in messages:
            if message.startswith(_NAME):
                files += 1
                check(files, size)
                last_file.close()
                file = last_file.enter_context(_create(_place(message[1:], folder)))
                last_file.callback(_flush, file)
            elif file and message.startswith(_CONTENT):
                size += len(message) - 1
                check(files, size)
                file.write(message[1:])
            else:
                raise InputError("the stream of files makes no sense. Use the same release of fedloom at both ends.")


def _flush(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
