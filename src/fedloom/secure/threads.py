"""The master's last passes over a large sum, on several cores. All sites wait for them, and they change no bit."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fedloom.system.limits import usable_cores

#: More threads would only wait for the memory, or for Python's lock.
_MAX_THREADS = 4
#: A thread is worth starting for so many values.
_LEAST_VALUES = 1 << 21

Part = TypeVar("Part")


def threads_for(values: int) -> int:
    worth = values // _LEAST_VALUES
    return min(worth, usable_cores(), _MAX_THREADS) if worth > 1 else 1


def stretches(values: int, threads: int) -> list[slice]:
    """One for each thread. Each begins at a multiple of 16, and so at a block of the cipher."""
    length = (values // threads // 16 + 1) * 16
    return [slice(start, start + length) for start in range(0, values, length)]


def in_parallel(action: Callable[[Part], object], parts: Sequence[Part], threads: int) -> None:
    if min(threads, len(parts)) <= 1:
        for part in parts:
            action(part)
        return
    with ThreadPoolExecutor(threads, "fedloom-sum") as pool:
        list(pool.map(action, parts))
