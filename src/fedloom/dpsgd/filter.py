"""A limit over many jobs that holds when the master chooses each job after it has seen the results of the others.

While all of an example's steps are alike, the master can only choose when to stop, so the tight accountant holds. Once
they differ, a Rényi filter takes over (Feldman and Zrnic 2021): it adds up the steps' Rényi divergences, at one order
that follows from the limit alone. A master may choose between the two ways as it goes, so they share the δ.
"""

import math
from functools import lru_cache

from fedloom.dpsgd import accountant
from fedloom.dpsgd.account import Exposure
from fedloom.dpsgd.accountant import History
from fedloom.errors import require

#: The share of δ for steps that are all alike. The Rényi filter has the rest.
ALIKE_SHARE = 0.9
_ORDERS = (*range(2, 65), 96, 128, 192, 256, 512, 1024)


def allows(exposure: Exposure, limit: float, delta: float) -> bool:
    if _renyi_epsilon(exposure, limit, delta) <= limit:
        return True
    return exposure.is_alike and accountant.epsilon_of_data(exposure.splits, ALIKE_SHARE * delta) <= limit


def used(exposure: Exposure, limit: float, delta: float) -> float:
    """How much of the limit is gone."""
    if exposure.is_alike:
        return accountant.epsilon_of_data(exposure.splits, delta)
    return _renyi_epsilon(exposure, limit, delta)


def _renyi_epsilon(exposure: Exposure, limit: float, delta: float) -> float:
    delta *= 1 - ALIKE_SHARE
    # This order lets Gaussian noise spend the most within the limit.
    order = max(_ORDERS, key=lambda order: (limit - _conversion(order, delta)) / order)

    def divergence(history: History) -> float:
        return sum(count * _of_one_step(rate, noise, order) for rate, noise, count in history)

    total = sum(max(map(divergence, split), default=0.0) for split in exposure.splits)
    return total + _conversion(order, delta)


def _conversion(order: int, delta: float) -> float:
    """What an ε at this δ exceeds a Rényi divergence by, as `dp-accounting` converts it."""
    return math.log1p(-1 / order) - math.log(delta * order) / (order - 1)


@lru_cache(4096)
def _of_one_step(rate: float, noise: float, order: int) -> float:
    library = require("dp_accounting", "dp")
    renyi = library.rdp.RdpAccountant([order])
    renyi.compose(library.PoissonSampledDpEvent(rate, library.GaussianDpEvent(noise)))
    return float(renyi.rdp[0])
