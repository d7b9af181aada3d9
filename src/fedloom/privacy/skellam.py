"""The Skellam mechanism (Agarwal, Kairouz and Liu 2021): noise in integers, which several sites can add in shares.

A Skellam draw is the difference of two Poisson draws, and a sum of such draws is Skellam again. Let a sum's noise have
the variance μ, and let one client move the sum by at most Δ₂ and Δ₁ in the two norms. At a whole order of a ≥ 2, its
Rényi divergence is then at most

    a Δ₂² / 2μ + ((2a - 1) Δ₂² + 6 Δ₁) / 4μ².

Integers have Δ₁ ≤ Δ₂², so that is at most (1 + 2.25 / μ) · a Δ₂² / 2μ. With μ = (noise · Δ₂)² + 3, it is at most
a / (2 noise²). So a sum's cost follows from the job's `noise` alone, whatever the model and the scale.
"""

import bisect
import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from fedloom.config.training import Privacy
from fedloom.dpsgd.accountant import Steps
from fedloom.errors import InputError, require
from fedloom.privacy.poisson import LARGEST_MEAN, LEAST_MEAN, Poisson

#: The bound holds for whole orders alone.
_ORDERS = [*range(2, 257), *(round(256 * 1.1**step) for step in range(1, 64))]
#: A site adds up its clients in steps of the clipping bound over 2 to this power.
_FINE_BITS = 32
#: In the sum over the sites, the bound has 2 to one of these powers of steps.
SCALES = range(25)
#: A sum has room for so many deviations of its noise.
_ROOM = 12
_AT_ONCE = 1 << 16


# What sums cost


def epsilon(sums: Iterable[Steps], delta: float) -> float:
    """Sampling gains nothing, since the master knows the cohort. A limit on this ε holds even if the master adapts."""
    slope = math.fsum(count / (2 * noise * noise) for _, noise, count in sums)
    if not slope:
        return 0.0
    library = require("dp_accounting.rdp", "dp")
    spent, _ = library.compute_epsilon(_ORDERS, [slope * order for order in _ORDERS], delta)
    return float(spent)


def noise_of(settings: Privacy) -> float:
    """The job's noise, or within a thousandth the least at which `privacy.rounds` sums stay inside the budget."""
    if settings.noise:
        return settings.noise
    budget = settings.epsilon or 0
    rounds = settings.rounds or 1

    def noise_at(power: int) -> float:
        return round(1.001**power, 6)  # only these values are tried, so every machine finds the same

    def is_enough(power: int) -> bool:
        return epsilon([Steps(1.0, noise_at(power), rounds)], settings.delta) <= budget

    powers = range(-7000, 9200)  # a noise from 0.001 to 10,000
    place = bisect.bisect_left(powers, True, key=is_enough)
    if place == len(powers):
        raise InputError(f"privacy.epsilon: no noise keeps {rounds} rounds within {budget}. Raise it, or delta.")
    return noise_at(powers[place])


# The sum in integers


def sensitivity(scale: int, size: int) -> float:
    """How far one client can move a sum of `size` values, in steps. Rounding adds less than a step to each value."""
    return 2.0**scale + math.sqrt(size)


def poisson_mean(noise: float, scale: int, size: int, shares: int) -> int:
    """The mean of a site's two draws for each value, if so many sites' shares must give the whole noise."""
    variance = (noise * sensitivity(scale, size)) ** 2 + 3
    return max(LEAST_MEAN, math.ceil(variance / (2 * shares)))


def finest_scale(noise: float, size: int, cohort: int, sites: int, shares: int) -> int:
    """The largest at which no sum of these clients and this noise leaves 32 bits. It follows from public numbers."""
    for scale in reversed(SCALES):
        mean = poisson_mean(noise, scale, size, shares)
        largest = cohort * 2**scale + sites + _ROOM * math.sqrt(2 * mean * sites)
        if largest < 2**31 and mean <= LARGEST_MEAN:
            return scale
    raise InputError(f"a noise of {noise:g} on {size:,} values does not fit a secure sum. Lower privacy.noise.")


class ClippedSum:
    """A site's sum of its clients' clipped deltas, and then their votes for an adaptive clip, in units of the bound.

    It is exact, so no client changes how another's is rounded. What one client adds has a norm of at most 1, of which
    its vote takes `vote`.
    """

    def __init__(self, size: int, bound: float, vote: float = 0.0) -> None:
        assert 0 <= vote < 1 and bound > 0
        self.total = torch.zeros(size + 1, dtype=torch.int64)
        self._bound = bound
        self._vote = vote

    def add(self, delta: Tensor) -> None:
        parts = delta.cpu().split(_AT_ONCE)
        norm = math.hypot(*(float(torch.linalg.vector_norm(part, dtype=torch.float64)) for part in parts))
        if not math.isfinite(norm):
            return
        # The margin covers the rounding of the norm and of the products, and `long` rounds towards zero.
        steps = 2**_FINE_BITS * (1 - 1e-9)
        divisor = max(norm, self._bound)
        for total, part in zip(self.total[:-1].split(_AT_ONCE), parts, strict=True):
            total += (part.double() / divisor * (steps * delta_part(self._vote))).long()
        self.total[-1] += int(steps * self._vote) * (1 if norm <= self._bound else -1)

    def write(self, words: np.ndarray, scale: int, mean: int, key: bytes) -> None:
        """Round the sum to the scale, and add a share of noise. `words` take it modulo 2³², as the masks do."""
        shift = _FINE_BITS - scale
        poisson = Poisson(mean, key)
        for at in range(0, len(words), _AT_ONCE):
            part = self.total[at : at + _AT_ONCE].numpy()
            rounded = (part + (1 << shift - 1)) >> shift
            noisy = rounded + poisson.distances(len(part)) - poisson.distances(len(part))
            words[at : at + _AT_ONCE] = noisy.astype(np.uint32)


def delta_part(vote: float) -> float:
    """What a vote of this size leaves to the delta, of a norm of 1."""
    return math.sqrt(1 - vote * vote)
