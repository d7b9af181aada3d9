"""Bins for numbers of any size, two for each doubling. Noisy counts in them show roughly where a column lies."""

import torch
from torch import Tensor, nn

#: The bins of each sign begin above 2 to this power. They are in the order of their values, with zero in the middle.
_LEAST_POWER = -20
_OF_ONE_SIGN = 128
#: A bin reaches from its middle divided by this, to its middle times this.
REACH = 2**0.25
#: In deviations of the noise: a bin above the first is no accident, and one above the second counts if it is near.
_SURE = 5.0
_LIKELY = 2.0
_NEAR = 3


def count(columns: Tensor, weights: Tensor) -> Tensor:
    """For each of the `columns`, the sum of its values' weights in each bin. A gap is in no bin."""
    columns = columns.double()
    counts = torch.zeros(len(columns), 2 * _OF_ONE_SIGN + 1, dtype=torch.float64)
    return counts.scatter_add_(1, _bins_of(columns), weights * columns.isfinite())


def _bins_of(cells: Tensor) -> Tensor:
    cells = cells.nan_to_num(0)
    place = ((cells.abs().log2() - _LEAST_POWER) * 2 + 0.5).floor().clamp(0, _OF_ONE_SIGN)
    return (place * cells.sign()).long() + _OF_ONE_SIGN


def middles() -> Tensor:
    """Powers of two lie in the middle of a bin, so that a column of 0s and 1s keeps its values."""
    positive = 2 ** (torch.arange(1, _OF_ONE_SIGN + 1, dtype=torch.float64) / 2 + _LEAST_POWER)
    return torch.cat([-positive.flip(0), torch.zeros(1), positive])


def standing_out(heights: Tensor) -> Tensor:
    """Which bins are taken to hold values, by their heights in deviations of the noise."""
    zero = _OF_ONE_SIGN
    sure = heights > _SURE
    near = nn.functional.max_pool1d(sure.double(), 2 * _NEAR + 1, stride=1, padding=_NEAR).bool()
    one = int(_bins_of(torch.ones(())))
    # A column that is mostly 0 or mostly 1 is often a flag or a small count.
    near[:, zero] |= sure[:, one : one + _NEAR + 1].any(1)
    near[:, one : one + _NEAR + 1] |= sure[:, zero, None]
    return near & (heights > _LIKELY)
