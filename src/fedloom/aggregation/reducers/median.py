"""The coordinate-wise median (Yin et al. 2018)."""

from torch import Tensor

from fedloom.aggregation.deltas import Deltas
from fedloom.aggregator import Aggregator
from fedloom.algorithm import Server


class Median(Aggregator):
    def combine(self, deltas: Deltas, server: Server) -> Tensor:
        return deltas.median()


REDUCER = Median
