"""What a forked child shares with its parent: each open file's position, and each connection. It has no threads."""

import contextlib
import fcntl
import multiprocessing
import os
import signal
import stat
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from fedloom.system.processes import STOP_SIGNALS, die_with_parent

T = TypeVar("T")
_DESCRIPTORS = "/proc/self/fd"
_imports_left_something_open = False


def _open_files() -> dict[int, os.stat_result]:
    """By descriptor, without the standard streams. Only Linux forks."""
    found = {}
    for descriptor in map(int, os.listdir(_DESCRIPTORS)) if sys.platform == "linux" else ():
        with contextlib.suppress(OSError):  # the listing's own is closed by now
            if descriptor > 2:
                found[descriptor] = os.fstat(descriptor)
    return found


def _holdings() -> set[object]:
    return {*threading.enumerate(), *((descriptor, file.st_ino) for descriptor, file in _open_files().items())}


@contextlib.contextmanager
def watching_imports() -> Iterator[None]:
    """Notes whether the user's code in the block leaves a file or a connection open, or a thread running."""
    global _imports_left_something_open
    before = _holdings()
    yield
    if not _holdings() <= before:
        _imports_left_something_open = True


def may_fork() -> bool:
    """Whether a forked child would run the code that has been imported as a new process would."""
    return sys.platform == "linux" and not _imports_left_something_open


def file_positions() -> dict[int, int]:
    """By descriptor, of the files that are open for reading. Take them just before a fork, for `reopen_files`."""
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
            # Another user's process may have opened it for us, and it is then none of the task's.
            with contextlib.suppress(PermissionError):
                flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND | os.O_DIRECT)
                own = os.open(f"{_DESCRIPTORS}/{descriptor}", flags)
                os.lseek(own, positions[descriptor], os.SEEK_SET)
                os.dup2(own, descriptor, os.get_inheritable(descriptor))
                os.close(own)


def call_in_child(function: Callable[[], T], seconds: float) -> T | None:
    """Call it in a forked child, where it may hang or crash. None if it did. Linux only."""
    context = multiprocessing.get_context("fork")
    answers, answer = context.Pipe(duplex=False)
    parent, positions = os.getpid(), file_positions()

    def work() -> None:
        die_with_parent(parent)
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        reopen_files(positions)
        answer.send(function())

    child = context.Process(target=work)
    with answers:
        with answer:
            child.start()
        try:
            return answers.recv() if answers.poll(seconds) else None
        except EOFError:
            return None
        finally:
            child.kill()
            child.join()
