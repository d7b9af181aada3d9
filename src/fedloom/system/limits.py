"""What a container, a Slurm job or a systemd unit allows this process: cores, memory and shared memory.

Linux keeps such limits in control groups, of version 1 or 2. Without them, the answers are the host's.
"""

import math
import os
import shutil
import signal
import sys
from pathlib import Path

_MEMBERSHIPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")
#: Version 1 writes "no limit" as a number near 2**63.
_NO_LIMIT = 1 << 60


def _words(path: Path) -> list[str]:
    """Empty if there is no such file, which is how a group says that it has no such limit."""
    try:
        return path.read_text().split()
    except OSError:
        return []


def _groups(controller: str) -> list[Path]:
    """The folders of this process's group and of those above it, the nearest first. Each one's limit holds.

    A container may be told the group's path on the host, and see that group as the root. So some may not exist.
    """
    try:
        memberships = _MEMBERSHIPS.read_text().splitlines()
    except OSError:
        return []
    folders = []
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if not controllers:
            root = _GROUPS
        elif controller in controllers.split(","):
            root = _GROUPS / controller
        else:
            continue
        own = Path(path.lstrip("/"))
        folders += [root / group for group in (own, *own.parents)]
    return folders


def usable_cores() -> int:
    """How many cores this process and its children can keep busy. A part of a core counts only if there is no more."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    for group in _groups("cpu"):
        quota = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if quota and quota[0] not in ("max", "-1"):
            cores = min(cores, int(quota[0]) // int(quota[1]))
    return max(1, cores)


def memory_limit() -> int | None:
    """The bytes that this process shares with the others of its group. None if only the host limits them."""
    limits = []
    for group in _groups("memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        if limit and limit[0] != "max" and int(limit[0]) < _NO_LIMIT:
            limits.append(int(limit[0]))
    return min(limits, default=None)


def free_shared_memory() -> float:
    """The bytes that /dev/shm can still take. A container's has 64 MiB by default. Other systems set no such limit."""
    if sys.platform != "linux":
        return math.inf
    return shutil.disk_usage("/dev/shm").free if os.access("/dev/shm", os.W_OK) else 0


def _kills_for_memory() -> int:
    for group in _groups("memory"):
        events = _words(group / "memory.events") or _words(group / "memory.oom_control")
        if "oom_kill" in events:
            return int(events[events.index("oom_kill") + 1])
    return 0


class ExitWatch:
    """Says how this process's children have ended. Make it before they start.

    The kernel counts its kills for a whole group, so each is put down to the next child that has died of SIGKILL.
    """

    def __init__(self) -> None:
        self._explained = _kills_for_memory()

    def killed_for_memory(self, code: int) -> bool:
        """Ask once for each child. `code` is its exit code, which is minus the signal that killed it."""
        if code != -signal.SIGKILL or _kills_for_memory() <= self._explained:
            return False
        self._explained += 1
        return True

    def describe(self, code: int) -> str:
        """Words that follow the child's name, such as "exited with code 3". Ask once for each child."""
        if self.killed_for_memory(code):
            limit = memory_limit()
            return "was killed for lack of memory" + (f" (the limit is {limit / 2**20:,.0f} MiB)" if limit else "")
        return f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
