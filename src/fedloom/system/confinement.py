"""Confining this process and all that it starts, for good, with Linux's Landlock. That needs no privilege.

The numbers are those of <linux/landlock.h>, and https://docs.kernel.org/userspace-api/landlock.html explains them.
"""

import ctypes
import os
import stat
import struct
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from fedloom.errors import FedloomError

#: This version of Landlock came with Linux 5.19. The first lets no file be moved or linked to another folder.
OLDEST_VERSION = 2
#: Before this one, which came with Linux 6.2, any file can still be truncated.
TRUNCATE_VERSION = 3
NEEDS = "Linux 5.19 or later with Landlock"

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_FOR_VERSION = 1
_PATH_RULE, _PORT_RULE = 1, 2
_PR_SET_NO_NEW_PRIVS = 38
_CAPABILITY_VERSION = 0x20080522

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1, 2, 4, 8
_MAKE_DEVICE = 1 << 6 | 1 << 11
_TRUNCATE = 1 << 14
_USE_DEVICE = 1 << 15
_OF_FILES = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _USE_DEVICE
_BIND_TCP, _CONNECT_TCP = 1, 2
_ABSTRACT_SOCKETS, _SIGNALS = 1, 2
#: By the version that brought them: how many rights on files there are. The last is to connect to a Unix socket.
_FILE_RIGHTS = {2: 14, 3: 15, 5: 16, 9: 17}
_TCP_VERSION = 4
_SCOPE_VERSION = 6


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _syscall(*arguments: int | bytes | None) -> int:
    words = [ctypes.c_long(argument) if isinstance(argument, int) else argument for argument in arguments]
    return _checked(ctypes.CDLL(None, use_errno=True).syscall(*words))


def landlock_version() -> int:
    """0 where there is none."""
    if sys.platform == "linux":
        with suppress(OSError):
            return _syscall(_CREATE_RULESET, None, 0, _ASK_FOR_VERSION)
    return 0


def without(paths: Iterable[Path], hidden: Path) -> Iterator[Path]:
    """What lies at `paths`, less the folder `hidden`. A rule can only allow, so a folder above it is split up."""
    hidden = hidden.resolve()
    for path in paths:
        real = Path(os.path.realpath(path))
        if real.is_relative_to(hidden):
            continue
        if not hidden.is_relative_to(real):
            yield real
            continue
        with suppress(OSError):
            yield from without([entry for entry in real.iterdir() if not entry.is_symlink()], hidden)


def _allow(ruleset: int, path: Path, rights: int) -> None:
    try:
        descriptor = os.open(path, os.O_PATH)
    except OSError:  # this host lacks it
        return
    try:
        if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
            rights &= _OF_FILES
        _syscall(_ADD_RULE, ruleset, _PATH_RULE, struct.pack("=Qi", rights, descriptor), 0)
    finally:
        os.close(descriptor)


def _drop_privileges() -> None:
    """A process of root could otherwise go round any rule on files, as by loading a kernel module."""
    libc = ctypes.CDLL(None, use_errno=True)
    _checked(libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))))
    _checked(libc.capset(ctypes.create_string_buffer(struct.pack("=Ii", _CAPABILITY_VERSION, 0)), bytes(24)))


def confine(readable: Iterable[Path], writable: Iterable[Path]) -> None:
    """From now on, only these paths can be opened, and no process outside can be traced or have its memory read.

    As far as the kernel can, it also forbids truncating other files, dialling over TCP, listening on a chosen port,
    and reaching another process by a signal or a Unix socket.
    """
    if len(os.listdir("/proc/self/task")) > 1:
        raise FedloomError("cannot confine a process that has threads, since those would stay free")
    version = landlock_version()
    if version < OLDEST_VERSION:
        raise FedloomError(f"cannot confine a process, since that needs {NEEDS}")
    on_files = (1 << max(count for since, count in _FILE_RIGHTS.items() if since <= version)) - 1
    on_ports = _BIND_TCP | _CONNECT_TCP if version >= _TCP_VERSION else 0
    scopes = _ABSTRACT_SOCKETS | _SIGNALS if version >= _SCOPE_VERSION else 0
    handled = struct.pack("=QQQ", on_files, on_ports, scopes)
    ruleset = _syscall(_CREATE_RULESET, handled, len(handled), 0)
    try:
        for path in readable:
            _allow(ruleset, path, _EXECUTE | _READ_FILE | _READ_DIR)
        for path in writable:
            _allow(ruleset, path, on_files & ~_MAKE_DEVICE)
        if on_ports:  # port 0 stands for one that the kernel chooses
            _syscall(_ADD_RULE, ruleset, _PORT_RULE, struct.pack("=QQ", _BIND_TCP, 0), 0)
        _drop_privileges()
        _syscall(_RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)
