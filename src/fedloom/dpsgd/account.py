"""What some releases have cost the examples in them, kept so that one more takes the same time for any site."""

from collections import defaultdict

from fedloom.dpsgd import accountant
from fedloom.dpsgd.accountant import History, Steps


class Account:
    """A split is the clients into which a job has cut the data. An example is in one client of each split."""

    def __init__(self) -> None:
        self._marks: set[str] = set()
        self._histories: dict[str, dict[str, History]] = defaultdict(dict)
        #: By split: the histories that can be its worst, until it is charged again.
        self._worst: dict[str, frozenset[History]] = {}
        self._latest = ""

    def charge(self, mark: str, split: str, client: str, steps: Steps) -> None:
        """Each mark counts once."""
        if mark not in self._marks:
            self._marks.add(mark)
            self._histories[split][client] = self._after(split, client, steps)
            self._worst.pop(split, None)
            self._latest = split

    def spent_after(self, split: str, client: str, steps: Steps, delta: float) -> float:
        """The ε of this client's examples after these steps. No other example's would change."""
        return accountant.epsilon_of_data([*self._beside(split), [self._after(split, client, steps)]], delta)

    def spent(self, delta: float) -> float:
        """Of the worst example."""
        others = self._beside(self._latest)
        histories = self._worst_of(self._latest)
        return max((accountant.epsilon_of_data([*others, [one]], delta) for one in histories), default=0.0)

    def _after(self, split: str, client: str, steps: Steps) -> History:
        return accountant.history_of([*self._histories[split].get(client, ()), steps])

    def _beside(self, split: str) -> list[frozenset[History]]:
        return [self._worst_of(other) for other in sorted(self._histories) if other != split]

    def _worst_of(self, split: str) -> frozenset[History]:
        if split not in self._worst:
            self._worst[split] = accountant.uncovered(self._histories[split].values())
        return self._worst[split]
