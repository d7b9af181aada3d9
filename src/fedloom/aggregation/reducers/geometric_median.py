"""The point with the least sum of distances to the deltas (Pillutla et al. 2022), by Weiszfeld's steps."""

import torch
from torch import Tensor

from fedloom.aggregation.deltas import Deltas
from fedloom.aggregator import Aggregator
from fedloom.algorithm import Server

_MAX_STEPS = 100
_TOLERANCE = 1e-5
#: A distance counts as at least this share of the median one, so that no step divides by zero.
_SMOOTHING = 1e-6


class GeometricMedian(Aggregator):
    def combine(self, deltas: Deltas, server: Server) -> Tensor:
        return deltas.weighted_sum(_shares(deltas))

    def combine_buffers(self, buffers: Deltas) -> Tensor:
        return buffers.weighted_sum(_shares(buffers))


def _shares(deltas: Deltas) -> Tensor:
    """Each client's share in the result."""
    # It starts from the coordinate-wise median. From the mean, the steps would grow with a bad delta's size.
    point = deltas.median().double()
    distances, _ = _step(deltas, point, None)
    floor = _SMOOTHING * float(distances.median())
    if not floor:  # half of the deltas or more are this very point
        return (distances == 0).double() / (distances == 0).sum()
    for _ in range(_MAX_STEPS):
        pulls = 1 / distances.clamp(min=floor)
        shares = pulls / pulls.sum()
        distances, moved = _step(deltas, point, shares)
        # This tests the gradient's norm. The step's alone is also small beside a delta that is not the median.
        if moved * pulls.sum() <= _TOLERANCE * len(deltas):
            break
    return shares


def _step(deltas: Deltas, point: Tensor, shares: Tensor | None) -> tuple[Tensor, float]:
    """Move the point to the weighted mean, in one reading. Gives the deltas' distances from it, and the move's."""
    squares = torch.zeros(len(deltas), dtype=torch.float64)
    moved = 0.0
    for columns, block in deltas.blocks():
        if shares is not None:
            mean = (shares[:, None] * block).sum(0)
            moved += float((mean - point[columns]).square().sum())
            point[columns] = mean
        squares += (block - point[columns]).square_().sum(1)
    return squares.sqrt(), moved**0.5


REDUCER = GeometricMedian
