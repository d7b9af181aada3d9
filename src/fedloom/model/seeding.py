"""Random streams named by what they are for, so that none depends on what ran before it."""

import hashlib
import itertools
import random
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import torch

T = TypeVar("T")

# Like the generators themselves, these belong to the process: a task's methods run on several threads.
_job_seed: int | None = None
_latest_seed: int | None = None


def _hashed(identity: Sequence[int | str]) -> hashlib.blake2b:
    text = "".join([f"{len(part)}:{part}" if isinstance(part, str) else f"i{part}e" for part in identity])
    return hashlib.blake2b(text.encode(), digest_size=8)


def derive(*identity: int | str) -> int:
    """A 63-bit seed. Stored runs depend on these values, so they never change."""
    return int.from_bytes(_hashed(identity).digest(), "little") >> 1


def series(*identity: int | str) -> Iterator[int]:
    """`derive(*identity, n)` for each n from 0, in a third of the time."""
    common = _hashed(identity)
    for number in itertools.count():
        own = common.copy()
        own.update(b"i%de" % number)
        yield int.from_bytes(own.digest(), "little") >> 1


def seed_all(seed: int, device: torch.device | None = None) -> None:
    """Seed torch, numpy and `random`. Runs at every step, where `torch.manual_seed` is too slow."""
    global _latest_seed
    seed %= 1 << 64
    _latest_seed = seed
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed & 0xFFFFFFFF)
    random.seed(seed)
    if device is None or device.type == "cpu":
        return
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    else:
        torch.get_device_module(device).manual_seed(seed)


def seed_job(seed: int) -> None:
    """Seed everything for a job's task, and keep the seed for `split_seed`."""
    global _job_seed
    seed_all(seed)
    _job_seed = _latest_seed


def split_seed() -> int:
    """The job's seed, whichever stream is in use, so that a data set is cut alike in all of a task's methods.

    A program that has called `torch.manual_seed` itself gets that seed instead, in a job or outside one. Its stored
    runs were split by that seed.
    """
    torch_seed = torch.initial_seed()
    seeded_by_fedloom = torch_seed == _latest_seed
    if _job_seed is not None and seeded_by_fedloom:
        return _job_seed
    return torch_seed


@contextmanager
def draws_kept() -> Iterator[None]:
    """Restore the host's global generators after the block, so that the code around it draws the same numbers."""
    global _latest_seed
    torch_state = torch.get_rng_state()
    numpy_state = np.random.get_state()
    python_state = random.getstate()
    latest_seed = _latest_seed
    try:
        yield
    finally:
        torch.set_rng_state(torch_state)
        np.random.set_state(numpy_state)
        random.setstate(python_state)
        _latest_seed = latest_seed


def sample(population: Sequence[T], count: int, seed: int) -> list[T]:
    """`count` items in the population's order, in time that does not grow with the population."""
    size = len(population)
    if count >= size:
        return list(population)
    # Floyd's algorithm on random(), the one method whose stream Python promises to keep.
    draw = random.Random(seed).random
    chosen: set[int] = set()
    for top in range(size - count, size):
        index = int(draw() * (top + 1))
        chosen.add(top if index in chosen else index)
    return [population[index] for index in sorted(chosen)]


class _Shuffler(threading.local):
    """A generator for each thread, since making one takes longer than a small client's shuffle."""

    def __init__(self) -> None:
        self.generator = torch.Generator()


_shuffler = _Shuffler()


def permutation(size: int, seed: int) -> torch.Tensor:
    return torch.randperm(size, generator=_shuffler.generator.manual_seed(seed))
