"""Random streams named by what they are for, so that none depends on what ran before it."""

import hashlib
import random
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import torch

T = TypeVar("T")


def derive(*identity: int | str) -> int:
    """A 63-bit seed. Stored runs depend on these values, so they never change."""
    text = "".join(f"{len(part)}:{part}" if isinstance(part, str) else f"i{part}e" for part in identity)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") >> 1


def seed_all(seed: int, device: torch.device | None = None) -> None:
    """Seed torch, numpy and `random`. Runs at every step, where `torch.manual_seed` is too slow."""
    seed %= 1 << 64
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed & 0xFFFFFFFF)
    random.seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    elif device is not None and device.type == "mps":
        torch.mps.manual_seed(seed)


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


def permutation(size: int, seed: int) -> torch.Tensor:
    return torch.randperm(size, generator=torch.Generator().manual_seed(seed))
