"""The directions zⱼ, and weighted sums of them as look-up tables.

This is part of the stored format: a checkpoint means nothing under other numbers.

Entry i of a direction comes from the 32-bit word `mix(low(i)·WEYL ^ key·(2·high(i) + 1))`, where
low and high are the halves of i, and the key depends on the job's seed and on j. A word serves
32 `sign` directions with a bit each, or two `gaussian` ones with four nibbles each. Either way,
a nibble's share of Σ cⱼzⱼ[i] is one of 16 numbers. Those are rounded to integers, so that their
sum is exact in any order and every kernel gives the same bits.
"""

import hashlib
import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fedloom.model.tensors import to_device

Kind = Literal["sign", "gaussian"]

WEYL = 0x9E3779B1
MULTIPLIERS = (0x7FEB352D, 0x846CA68B)  # those of Chris Wellons's lowbias32

_SIGNS = 2 * (np.arange(16) >> np.arange(4)[:, None] & 1) - 1
# Fitted so that the 65,536 sums of one level from each row follow the standard normal
# distribution: its distribution function to within 0.001, and its first four moments.
_POSITIVE_LEVELS = np.array(
    [
        [3178, 5814, 12835, 16854, 23715, 31156, 36472, 70831],
        [2385, 9387, 12780, 17781, 24132, 30512, 38686, 69035],
        [2531, 7351, 13818, 18160, 24986, 34907, 42522, 68450],
        [2250, 7849, 14455, 18006, 24057, 33496, 38966, 70009],
    ]
)
_LEVELS = np.concatenate([-_POSITIVE_LEVELS[:, ::-1], _POSITIVE_LEVELS], axis=1) / 65536


@dataclass(frozen=True)
class Combination:
    """Σ cⱼzⱼ. Entry i is `unit` times the sum of `tables[w, n, nibble n of word w]`."""

    keys: Tensor  # int32, one for each word
    tables: Tensor  # int32, words × 8 × 16
    unit: float  # a power of two, so multiplying by it is exact, fused or not
    dither: int | None = None  # keys the noise that rounds 16-bit weights stochastically
    bit: int | None = None  # of a single `sign` direction: its place in the word

    def to(self, device: torch.device) -> "Combination":
        if self.keys.device == device:
            return self
        # One transfer. The tables go first, so that both stay aligned.
        both = to_device(torch.cat([self.tables.view(-1), self.keys]), device)
        size = self.tables.numel()
        return replace(self, keys=both[size:], tables=both[:size].view(self.tables.shape))


class Directions:
    def __init__(self, seed: int, kind: Kind) -> None:
        self.kind = kind
        self._base = int.from_bytes(hashlib.sha256(f"fedkseed {seed}".encode()).digest()[:4], "little")

    def combine(self, indices: ArrayLike, coefficients: ArrayLike, dither: int | None = None) -> Combination:
        """The sum of these distinct directions times their coefficients. Zeros cost nothing."""
        scalars = np.asarray(coefficients, dtype=np.float64)
        nonzero = scalars != 0
        chosen = np.asarray(indices, dtype=np.int64)[nonzero]
        scalars = scalars[nonzero]
        per_word = 32 if self.kind == "sign" else 2
        largest = 1.0 if self.kind == "sign" else _LEVELS[:, -1].sum()
        words, places = np.unique(chosen // per_word, return_inverse=True)
        # No sum passes 2³⁰ units by more than its roundings, so none overflows.
        exponent = math.frexp(math.fsum(np.abs(scalars)) * largest)[1]
        unit = 2.0 ** max(exponent - 30, -126)
        units = np.zeros((len(words), per_word))
        units[places, chosen % per_word] = scalars / unit
        if self.kind == "sign":
            tables = np.rint(units).astype(np.int64).reshape(-1, 8, 4) @ _SIGNS
        else:
            tables = np.rint(units[:, :, None, None] * _LEVELS).reshape(-1, 8, 16)
        keys = _mix(words.astype(np.uint32) + np.uint32(self._base)).view(np.int32)
        bit = int(chosen[0] % per_word) if self.kind == "sign" and len(chosen) == 1 else None
        return Combination(torch.from_numpy(keys), torch.from_numpy(tables.astype(np.int32)), unit, dither, bit)


def _mix(x: np.ndarray) -> np.ndarray:
    x = (x ^ x >> 16) * np.uint32(MULTIPLIERS[0])
    x = (x ^ x >> 15) * np.uint32(MULTIPLIERS[1])
    return x ^ x >> 16


def signed(word: int) -> int:
    """The int32 with the low 32 bits of `word`."""
    return (word + 2**31) % 2**32 - 2**31


def dropped_bits(combination: Combination, dtype: torch.dtype) -> int:
    """A mask of the fp32 bits that stochastic rounding to `dtype` drops; 0 to round to nearest."""
    if combination.dither is None:
        return 0
    return {torch.bfloat16: 0xFFFF, torch.float16: 0x1FFF}.get(dtype, 0)
