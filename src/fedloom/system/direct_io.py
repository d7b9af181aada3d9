"""Writing a large file past the page cache.

That saves a copy of it. And since it reaches the disk block by block, no other file's fsync waits for all of it.
"""

import errno
import fcntl
import mmap
import os
from collections.abc import Iterable, Iterator
from typing import BinaryIO

_BLOCK = 1 << 20
_DIRECT = getattr(os, "O_DIRECT", 0)


def write_direct(file: BinaryIO, pieces: Iterable[bytes | memoryview]) -> Iterator[memoryview]:
    """Fill a new file, and give each stretch once it is written. Without direct writes, the system gets plain ones."""
    block = memoryview(mmap.mmap(-1, _BLOCK))  # a direct write needs whole pages
    filled = 0
    for piece in pieces:
        rest = memoryview(piece)
        while rest:
            size = min(len(rest), _BLOCK - filled)
            block[filled : filled + size] = rest[:size]
            rest = rest[size:]
            filled += size
            if filled == _BLOCK:
                written = _try_direct(file.fileno(), block)
                file.write(block[written:])
                file.flush()
                yield block
                filled = 0
    file.write(block[:filled])
    yield block[:filled]


def _try_direct(descriptor: int, block: memoryview) -> int:
    """Gives how many bytes that has written."""
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | _DIRECT)
        return os.write(descriptor, block)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return 0
    finally:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
