"""How much a client counts in the mean."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from fedloom.config.job import Weighting


@dataclass(frozen=True)
class Weight:
    """`size · exp(exponent)`, kept apart since exp(metric / temperature) overflows."""

    size: float = 0.0
    exponent: float = -math.inf

    def __add__(self, other: "Weight") -> "Weight":
        if not (self.size and other.size):
            return self if self.size else other
        top = max(self.exponent, other.exponent)
        return Weight(self._at(top) + other._at(top), top)

    def __truediv__(self, whole: "Weight") -> float:
        return self._at(whole.exponent) / whole.size

    def _at(self, exponent: float) -> float:
        return self.size * math.exp(self.exponent - exponent)


def weight_of(weighting: Weighting, examples: int, score: float) -> Weight:
    if weighting.name == "softmax":
        return Weight(1.0, score / weighting.temperature)
    return Weight(float(examples) if weighting.name == "examples" else 1.0, 0.0)


def total(weights: Iterable[Weight]) -> Weight:
    return sum(weights, Weight())
