"""What a forked child shares with its parent: each open file's position, and each connection. It has no threads."""

import contextlib
import fcntl
import os
import stat
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from fedloom.system.child import ChildCall

T = TypeVar("T")
_DESCRIPTORS = "/proc/self/fd"
_imports_left_something_open = False


def _open_files() -> dict[int, os.stat_result]:
    """The open files by descriptor, without the standard streams. Empty outside Linux, where nothing is forked."""
    found: dict[int, os.stat_result] = {}
    if sys.platform != "linux":
        return found
    for descriptor in map(int, os.listdir(_DESCRIPTORS)):
        with contextlib.suppress(OSError):  # the descriptor that made the listing is closed by now
            if descriptor > 2:
                found[descriptor] = os.fstat(descriptor)
    return found


def _threads_and_files() -> set[object]:
    files = [(descriptor, file.st_ino) for descriptor, file in _open_files().items()]
    return {*threading.enumerate(), *files}


@contextlib.contextmanager
def watching_imports() -> Iterator[None]:
    """Notes whether the user's code in the block leaves a file or a connection open, or a thread running."""
    global _imports_left_something_open
    before = _threads_and_files()
    yield
    if _threads_and_files() - before:
        _imports_left_something_open = True


def may_fork() -> bool:
    """Whether a forked child would run the code that has been imported as a new process would."""
    return sys.platform == "linux" and not _imports_left_something_open


def file_positions() -> dict[int, int]:
    """The position of each file that is open for reading, by descriptor. `reopen_files` needs them after a fork."""
    positions = {}
    for descriptor, file in _open_files().items():
        with contextlib.suppress(OSError):  # another thread has closed it
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
            if stat.S_ISREG(file.st_mode) and flags & os.O_ACCMODE != os.O_WRONLY:
                positions[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
    return positions


def reopen_files(positions: Mapping[int, int]) -> None:
    """In a forked child, give each file a position of its own, so that no other process's seek moves it."""
    for descriptor, file in _open_files().items():
        if descriptor in positions and stat.S_ISREG(file.st_mode):
            # Another user's process may have opened it for us, and then the task does not use it.
            with contextlib.suppress(PermissionError):
                flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND | os.O_DIRECT)
                own = os.open(f"{_DESCRIPTORS}/{descriptor}", flags)
                os.lseek(own, positions[descriptor], os.SEEK_SET)
                os.dup2(own, descriptor, os.get_inheritable(descriptor))
                os.close(own)


def call_in_child(function: Callable[[], T], seconds: float) -> T | None:
    """Call a function in a forked child, where it may hang or crash. None if it did. Linux only."""
    positions = file_positions()

    def call() -> T:
        reopen_files(positions)
        return function()

    with ChildCall(call, fork=True) as child:
        return child.result(seconds)
