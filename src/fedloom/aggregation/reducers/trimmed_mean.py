"""The coordinate-wise trimmed mean (Yin et al. 2018)."""

from typing import Annotated

from pydantic import Field
from torch import Tensor

from fedloom.aggregation.deltas import Deltas
from fedloom.aggregator import Aggregator
from fedloom.algorithm import Server


class TrimmedMean(Aggregator):
    def __init__(self, fraction: Annotated[float, Field(ge=0, lt=0.5)] = 0.1) -> None:
        self.fraction = fraction

    def combine(self, deltas: Deltas, server: Server) -> Tensor:
        return deltas.trimmed_mean(int(self.fraction * len(deltas)))

    def combine_buffers(self, buffers: Deltas) -> Tensor:
        return buffers.trimmed_mean(int(self.fraction * len(buffers)))


REDUCER = TrimmedMean
