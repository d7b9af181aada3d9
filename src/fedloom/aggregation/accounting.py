"""How much privacy a run has spent: a ledger that outlives checkpoints, read by Google's RDP accountant."""

import os
from collections import Counter
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from fedloom.errors import InputError, require
from fedloom.system.files import sync, writing

# The library's defaults, less those so near 1 that its series does not converge.
_ORDERS = (*(1 + tenths / 10 for tenths in range(4, 100)), *range(11, 64), 128, 256, 512, 1024)


class Terms(NamedTuple):
    """One look at a Poisson sample, through Gaussian noise."""

    rate: float
    noise: float

    def together_with(self, other: "Terms | None") -> "Terms":
        """A round's releases share one sample, so they are a single look with less noise."""
        if other is None:
            return self
        return Terms(max(self.rate, other.rate), (self.noise**-2 + other.noise**-2) ** -0.5)


@cache
def _rdp(terms: Terms) -> Any:
    library = require("dp_accounting", "dp")
    accountant = library.rdp.RdpAccountant(_ORDERS)
    accountant.compose(library.PoissonSampledDpEvent(terms.rate, library.GaussianDpEvent(terms.noise)))
    return accountant.rdp


def epsilon(rounds: Mapping[Terms, int], delta: float) -> float:
    """What so many rounds on each of these terms spend."""
    rdp = sum(count * _rdp(terms) for terms, count in sorted(rounds.items()))
    accountant = require("dp_accounting.rdp.rdp_privacy_accountant", "dp")
    return float(accountant.compute_epsilon(_ORDERS, rdp, delta)[0])


def noise_for(budget: float, rate: float, delta: float, rounds: int) -> float:
    """Within a thousandth, the least noise at which `rounds` rounds stay inside the budget."""

    def suffices(noise: float) -> bool:
        return epsilon({Terms(rate, noise): rounds}, delta) <= budget

    low, high = 0.01, 10_000.0
    if not suffices(high):
        raise InputError(f"privacy.epsilon: no noise keeps {rounds} rounds within {budget}. Raise it, or delta.")
    while high / low > 1.001:
        middle = (low * high) ** 0.5
        low, high = (low, middle) if suffices(middle) else (middle, high)
    return high


class Ledger:
    """A line for each distinct release, on disk before the release is made: round, rate, noise and digest."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._rounds: dict[int, Terms] = {}
        self._digests: set[str] = set()
        for line in path.read_text(errors="replace").splitlines() if path.exists() else ():
            try:
                round, rate, noise, digest = line.split()
                if len(digest) == 64:
                    self._add(int(round), Terms(float(rate), float(noise)), digest)
            except ValueError:
                continue  # a line that a crash cut short was never released

    def _add(self, round: int, terms: Terms, digest: str) -> None:
        self._rounds[round] = terms.together_with(self._rounds.get(round))
        self._digests.add(digest)

    def covers(self, round: int, digest: str | None = None) -> bool:
        return round in self._rounds and (digest is None or digest in self._digests)

    def until(self, last: int) -> str:
        """The lines of the rounds up to this one."""
        rounds = {str(round) for round in self._rounds if round <= last}
        lines = self._path.read_text(errors="replace").splitlines()
        return "\n".join(line for line in lines if line.partition(" ")[0] in rounds)

    def spent(self, delta: float) -> float:
        return epsilon(Counter(self._rounds.values()), delta)

    def spent_after(self, round: int, terms: Terms, delta: float) -> float:
        """What would have been spent after one more release."""
        return epsilon(Counter((self._rounds | {round: terms.together_with(self._rounds.get(round))}).values()), delta)

    def record(self, round: int, terms: Terms, digest: str) -> None:
        with writing(self._path), self._path.open("a") as file:
            file.write(f"\n{round} {terms.rate!r} {terms.noise!r} {digest}")
            file.flush()
            os.fsync(file.fileno())
            sync(self._path.parent)
        self._add(round, terms, digest)
