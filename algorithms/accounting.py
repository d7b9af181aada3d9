"""How much privacy a run has spent: a ledger that outlives checkpoints, read by Google's RDP accountant."""

import os
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any

from fedloom.durable import sync, writing
from fedloom.errors import InputError, require

# The library's defaults, less those so near 1 that its series does not converge.
_ORDERS = (*(1 + tenths / 10 for tenths in range(4, 100)), *range(11, 64), 128, 256, 512, 1024)


@cache
def _rdp(rate: float, noise: float) -> Any:
    library = require("dp_accounting", "dp")
    accountant = library.rdp.RdpAccountant(_ORDERS)
    accountant.compose(library.PoissonSampledDpEvent(rate, library.GaussianDpEvent(noise)))
    return accountant.rdp


def epsilon(rate: float, noise: float, delta: float, rounds_by_releases: Counter[int]) -> float:
    """A round that was released k times used one sample each time: one release with 1/√k of the noise."""
    if not rounds_by_releases.total():
        return 0.0
    rdp = sum(rounds * _rdp(rate, noise / k**0.5) for k, rounds in sorted(rounds_by_releases.items()) if rounds)
    accountant = require("dp_accounting.rdp.rdp_privacy_accountant", "dp")
    return float(accountant.compute_epsilon(_ORDERS, rdp, delta)[0])


def noise_for(budget: float, rate: float, delta: float, rounds: int) -> float:
    """Within a thousandth, the least noise at which `rounds` rounds stay inside the budget."""
    low, high = 0.01, 10_000.0
    if epsilon(rate, high, delta, Counter({1: rounds})) > budget:
        raise InputError(f"privacy.epsilon: no noise keeps {rounds} rounds within {budget}. Raise it, or delta.")
    while high / low > 1.001:
        middle = (low * high) ** 0.5
        low, high = (middle, high) if epsilon(rate, middle, delta, Counter({1: rounds})) > budget else (low, middle)
    return high


class Ledger:
    """A line for each distinct release, on disk before the release is made."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._releases: dict[int, set[str]] = {}
        for line in path.read_text().splitlines() if path.exists() else ():
            round, _, digest = line.partition(" ")
            if round.isdigit() and len(digest) == 64:  # a line cut short was never released
                self._releases.setdefault(int(round), set()).add(digest)

    def covers(self, round: int, digest: str | None = None) -> bool:
        return round in self._releases and (digest is None or digest in self._releases[round])

    def tally(self, one_more_in: int | None = None) -> Counter[int]:
        """How many rounds were released once, twice and so on."""
        counts = {round: len(digests) for round, digests in self._releases.items()}
        if one_more_in is not None:
            counts[one_more_in] = counts.get(one_more_in, 0) + 1
        return Counter(counts.values())

    def record(self, round: int, digest: str) -> None:
        with writing(self._path), self._path.open("a") as file:
            file.write(f"\n{round} {digest}")
            file.flush()
            os.fsync(file.fileno())
            sync(self._path.parent)
        self._releases.setdefault(round, set()).add(digest)
