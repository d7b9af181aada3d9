"""The ε of DP-SGD's steps, from their privacy loss distributions (PLD) in Google's `dp-accounting`."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np

from fedloom.errors import InputError, require

#: Below this noise a loss is too wide for any grid, so a looser formula bounds ε.
_LEAST_NOISE = 0.1
_MOST_NOISE = 10_000.0
#: The accountant's own rounding errors are near 1e-15, and must not count beside δ.
LEAST_DELTA = 1e-12


class Steps(NamedTuple):
    """`count` looks at Poisson samples of one client's examples, each through Gaussian noise."""

    rate: float
    noise: float
    count: int  # type: ignore[assignment]


#: All that one client has released.
History = tuple[Steps, ...]


def history_of(releases: Iterable[Steps]) -> History:
    counts: Counter[tuple[float, float]] = Counter()
    for rate, noise, count in releases:
        counts[rate, noise] += count
    return tuple(Steps(*terms, count) for terms, count in sorted(counts.items()))


def _library() -> Any:
    return require("dp_accounting.pld", "dp")


def _grid(steps: Sequence[Steps]) -> float:
    """The spacing of losses: fine beside a step's own spread, but with a bounded number of points."""
    spread = min(min(rate * math.expm1(noise**-2) ** 0.5, 1 / noise) for rate, noise, _ in steps)
    width = max(10 / noise + noise**-2 for _, noise, _ in steps)
    return 2.0 ** math.floor(math.log2(max(spread / 16, width / 50_000, 1e-5)))


@lru_cache(256)  # one for each size of client at a site, and none has over a megabyte
def _one_step(rate: float, noise: float, grid: float) -> Any:
    make = _library().privacy_loss_distribution.from_gaussian_mechanism
    return make(noise, sampling_prob=rate, value_discretization_interval=grid)


def _together(losses: Iterable[Any]) -> Any:
    return reduce(lambda one, other: one.compose(other), losses)


def _loss(history: History, grid: float) -> Any:
    return _together(_one_step(rate, noise, grid).self_compose(count) for rate, noise, count in history)


def _plain_bound(splits: Iterable[Iterable[History]], delta: float) -> float:
    """An ε by zero-concentrated privacy (Bun and Steinke 2016), which gives no credit for the sampling."""

    def cost(history: History) -> float:
        return sum(count / noise / noise for _, noise, count in history)

    rho = sum(max(map(cost, split)) for split in splits) / 2
    return rho + 2 * math.sqrt(rho * -math.log(delta))


def _covers(one: History, other: History) -> bool:
    """Whether `one` costs at least as much as `other`, term by term."""
    return len(one) == len(other) and all(
        a.rate >= b.rate and a.noise <= b.noise and a.count >= b.count for a, b in zip(one, other, strict=True)
    )


def uncovered(histories: Iterable[History]) -> frozenset[History]:
    """The histories that no other covers. Only those can be the worst."""
    kept: list[History] = []
    for history in set(histories):
        if not any(_covers(other, history) for other in kept):
            kept = [other for other in kept if not _covers(history, other)]
            kept.append(history)
    return frozenset(kept)


@lru_cache(64)
def _worst(histories: frozenset[History], grid: float) -> Any:
    """A loss that bounds every history's at every ε. The worst client at one δ may not be the worst after more jobs."""
    losses = [_loss(history, grid) for history in uncovered(histories)]
    if len(losses) == 1:
        return losses[0]
    largest_epsilon = max(loss.get_epsilon_for_delta(LEAST_DELTA / 10) for loss in losses)
    top = math.ceil(min(largest_epsilon, 100) / grid) + 1
    epsilons = np.arange(-top, top + 1) * grid
    deltas = np.max([loss.get_delta_for_epsilon(epsilons) for loss in losses], axis=0).clip(0, 1)
    deltas = np.maximum.accumulate(deltas[::-1])[::-1]  # rounding must not make them rise
    library = _library()
    bound = library.pld_pmf.create_pmf_pessimistic_connect_dots_fixed_gap(grid, -top, top, deltas)
    return library.privacy_loss_distribution.PrivacyLossDistribution(bound)


@lru_cache(8)
def _all_of(splits: tuple[frozenset[History], ...], grid: float) -> Any:
    return _together(_worst(split, grid) for split in splits)


@lru_cache(4096)
def _epsilon(splits: tuple[frozenset[History], ...], delta: float) -> float:
    steps = [one for split in splits for history in split for one in history]
    bound = _plain_bound(splits, delta)
    if min(one.noise for one in steps) < _LEAST_NOISE or max(one.noise for one in steps) > _MOST_NOISE:
        return bound
    grid = _grid(steps)
    if len(splits) == 1:
        return min(bound, max(_of_one(history, delta) for history in splits[0]))
    # The clients of a job that is running differ in the last split alone, so the others are composed only once.
    loss = _all_of(splits[:-1], grid).compose(_worst(splits[-1], grid))
    return min(bound, float(loss.get_epsilon_for_delta(delta)))


@lru_cache(4096)
def _of_one(history: History, delta: float) -> float:
    return float(_loss(history, _grid(history)).get_epsilon_for_delta(delta))


def epsilon_of_data(splits: Iterable[Iterable[History]], delta: float) -> float:
    """The ε of the worst example. Each split has its clients' histories, and an example is in one client of each."""
    charged = [frozenset(history for history in split if history) for split in splits]
    known = tuple(split for split in charged if split)
    return _epsilon(known, delta) if known else 0.0


def epsilon(releases: Iterable[Steps], delta: float) -> float:
    """The ε of one client."""
    return epsilon_of_data([[history_of(releases)]], delta)


@lru_cache(4096)
def noise_for(budget: float, rate: float, steps: int, delta: float) -> float:
    """Within a thousandth, the least noise at which so many steps stay inside the budget."""

    def excess(power: float) -> float:
        return epsilon([Steps(rate, noise_at(power), steps)], delta) - budget

    def noise_at(power: float) -> float:
        return round(1.001 ** round(power), 6)  # only these values are tried, so every machine finds the same

    low = math.floor(math.log(_LEAST_NOISE / 100, 1.001))
    high = math.floor(math.log(_MOST_NOISE, 1.001))
    if excess(high) > 0:
        raise InputError(f"privacy.epsilon: no noise keeps {steps} steps within {budget}. Raise it, or delta.")
    while high - low > 1:
        middle = (low + high) // 2
        if excess(middle) <= 0:
            high = middle
        else:
            low = middle
    return noise_at(high)
