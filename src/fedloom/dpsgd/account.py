"""What some releases have cost the examples in them. Checking one more takes no longer at a site with many clients."""

import math
from collections import defaultdict
from typing import NamedTuple

from fedloom.dpsgd import accountant
from fedloom.dpsgd.accountant import History, Steps

#: Rates and noise are rounded to powers of this.
_COARSE_BASE = 1.25


def _rounded_up(history: History) -> History:
    """A history that costs at least as much: its rates are rounded up, and its noise down."""
    rougher = []
    for rate, noise, count in history:
        higher = min(1.0, _COARSE_BASE ** math.ceil(math.log(rate, _COARSE_BASE)))
        lower = _COARSE_BASE ** math.floor(math.log(noise, _COARSE_BASE))
        rougher.append(Steps(max(rate, higher), min(noise, lower), count))
    return accountant.history_of(rougher)


class Exposure(NamedTuple):
    """All that one client's examples may have been part of."""

    #: For each split, the histories of the clients that such an example may be in.
    splits: list[frozenset[History]]
    #: Whether all of those steps have one rate and one noise.
    is_alike: bool


class Account:
    """Keeps each client's history by *split*: one way in which a job has cut the data into clients.

    An example is in one client of each split, so it pays for at most the worst client of each.
    """

    def __init__(self) -> None:
        self._marks: set[str] = set()
        self._histories: dict[str, dict[str, History]] = defaultdict(dict)
        #: A cache, by split, of the histories that can be its worst.
        self._worst: dict[str, frozenset[History]] = {}
        self._latest = ""
        #: The units of its releases. Only those of one unit add up to a guarantee.
        self.units: set[str] = set()
        #: By split, the rates and noises of all its steps.
        self._kinds: dict[str, set[tuple[float, float]]] = defaultdict(set)

    def charge(self, mark: str, split: str, client: str, steps: Steps) -> None:
        """Each mark counts once."""
        if mark not in self._marks:
            self._marks.add(mark)
            self._histories[split][client] = self._after(split, client, steps)
            self._worst.pop(split, None)
            self._latest = split
            self._kinds[split].add((steps.rate, steps.noise))

    def affords(self, split: str, client: str, steps: Steps, limit: float, delta: float) -> bool:
        """Whether this client's examples stay within the limit after these steps. No other example's ε would change."""
        others = self._beside(split)
        history = self._after(split, client, steps)
        # Far from the limit a rougher history will do, whose ε is cached for many clients. With no other split that
        # saves nothing, since the metrics need the exact history's ε anyway.
        if others and accountant.epsilon_of_data([*others, [_rounded_up(history)]], delta) <= limit:
            return True
        return accountant.epsilon_of_data([*others, [history]], delta) <= limit

    def spent(self, delta: float) -> float:
        """The ε of the worst example."""
        others = self._beside(self._latest)
        histories = self._worst_of(self._latest)
        return max((accountant.epsilon_of_data([*others, [one]], delta) for one in histories), default=0.0)

    def exposure_after(self, split: str, client: str, steps: Steps) -> Exposure:
        return self._exposure(split, self._after(split, client, steps))

    def worst_exposures(self) -> list[Exposure]:
        return [self._exposure(self._latest, history) for history in self._worst_of(self._latest)]

    def _exposure(self, split: str, history: History) -> Exposure:
        kinds = {(steps.rate, steps.noise) for steps in history}
        kinds.update(*(theirs for other, theirs in self._kinds.items() if other != split))
        return Exposure([*self._beside(split), frozenset([history])], len(kinds) == 1)

    def _after(self, split: str, client: str, steps: Steps) -> History:
        return accountant.history_of([*self._histories[split].get(client, ()), steps])

    def _beside(self, split: str) -> list[frozenset[History]]:
        return [self._worst_of(other) for other in sorted(self._histories) if other != split]

    def _worst_of(self, split: str) -> frozenset[History]:
        if split not in self._worst:
            self._worst[split] = accountant.uncovered(self._histories[split].values())
        return self._worst[split]
