"""The coordinate-wise median (Yin et al. 2018)."""

from fedloom.aggregation.robust import Deltas, RobustRule
from fedloom.model.tensors import Tensors


class Median(RobustRule):
    def combine(self, deltas: dict[str, Deltas]) -> Tensors:
        cut = (self.votes - 1) // 2  # which leaves the one or two values in the middle
        return {name: matrix.trimmed_mean(cut) for name, matrix in deltas.items()}


REDUCER = Median
