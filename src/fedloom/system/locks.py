"""Every lock on a file, by which processes take turns. A lock ends with the process that holds it.

Some cluster file systems have no locks. `exclusive_lock` and `lock_open_file` then raise OSError, since they guard
what two processes could damage. `locked` and `lock_if_possible` go on without one.
"""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from filelock import BaseFileLock, FileLock


def exclusive_lock(path: Path, wait: bool = True) -> BaseFileLock:
    """A lock to hold in a `with` block. Without `wait`, taking it raises TimeoutError if another process has it."""
    return FileLock(path, timeout=-1 if wait else 0)


def lock_open_file(file: IO[Any] | int, shared: bool = False, wait: bool = True) -> None:
    """Lock a file until it is closed. Without `wait`, raises BlockingIOError if another process holds the lock."""
    operation = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    if not wait:
        operation |= fcntl.LOCK_NB
    fcntl.flock(file, operation)


def lock_if_possible(file: IO[Any] | int, shared: bool = False, wait: bool = True) -> None:
    """`lock_open_file`, except on a file system that has no locks."""
    try:
        lock_open_file(file, shared, wait)
    except BlockingIOError:
        raise
    except OSError:
        pass


@contextmanager
def locked(path: Path, shared: bool = False, wait: bool = True) -> Iterator[None]:
    """Hold `lock_if_possible` on a file for one block."""
    with path.open("a+") as file:
        lock_if_possible(file, shared, wait)
        try:
            yield
        finally:
            with suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_UN)  # closing would leave it to a child that was forked meanwhile
