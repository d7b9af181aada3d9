"""The coordinate-wise trimmed mean (Yin et al. 2018)."""

from fedloom.aggregation.robust import Deltas, RobustRule
from fedloom.model.tensors import Tensors


class TrimmedMean(RobustRule):
    def combine(self, deltas: dict[str, Deltas]) -> Tensors:
        cut = int((self.rule.fraction or 0) * self.votes)
        return {name: matrix.trimmed_mean(cut) for name, matrix in deltas.items()}


REDUCER = TrimmedMean
