"""How many pieces of work a worker gets at once. It depends on timing, so it must never change a bit of any sum."""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

from fedloom.aggregation.work import Work

#: The limits of a batch whose uploads travel singly: what a lost worker costs, and what it holds until it uploads.
_BATCH_SECONDS = 0.5
_BATCH_BYTES = 4 << 20
#: A subtree that a worker adds up needs no such memory and saves whole uploads, so a lost worker may cost more.
_SUBTREE_SECONDS = 60.0
#: Over a shorter time, a worker may seem slow by chance.
_NOISE_SECONDS = 2.0


class Load(NamedTuple):
    """What a site has left to do, as one of its free workers sees it."""

    waiting: int
    #: The seconds that this worker took for one such piece the last time, and the same for each of the site's workers.
    pace: float | None
    paces: Sequence[float | None]


def subtree_size(first: Work, load: Load) -> int:
    """The largest subtree that is within the worker's share of what is left, or else 1. A slower worker gets less."""
    limit: float = ceil(load.waiting / len(load.paces))
    if load.pace:
        speed = sum(1 / (pace or load.pace) for pace in load.paces)
        seconds = min(max(load.waiting / speed, _NOISE_SECONDS), _SUBTREE_SECONDS)
        limit = min(limit, seconds / load.pace)
    return next((size for size in first.subtrees if size <= limit), 1)


def batch_size(first: Work, load: Load) -> int:
    """How many short pieces share a message. Batches shrink as the work runs out, so that replicas end together."""
    if load.pace is None or first.stateful:
        return 1
    by_time = int(_BATCH_SECONDS / max(load.pace, 1e-6))
    by_memory = _BATCH_BYTES // max(first.upload_bytes, 1)
    by_balance = ceil(load.waiting / (2 * len(load.paces)))
    return max(1, min(by_time, by_memory, by_balance))
