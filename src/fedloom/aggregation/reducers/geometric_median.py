"""The point with the least sum of distances to the deltas (Pillutla et al. 2022), by Weiszfeld's steps."""

import torch
from torch import Tensor

from fedloom.aggregation.robust import ByDistance, Deltas

_MAX_STEPS = 100
_TOLERANCE = 1e-5
#: A distance counts as at least this share of the median one, so that no step divides by zero.
_SMOOTHING = 1e-6


class GeometricMedian(ByDistance):
    def shares(self, parts: list[Deltas]) -> Tensor:
        # It starts from the coordinate-wise median. From the mean, the steps would grow with a bad delta's size.
        points = [part.trimmed_mean((self.votes - 1) // 2).double() for part in parts]
        distances, _ = self._step(parts, points, None)
        floor = _SMOOTHING * float(distances.median())
        if not floor:  # half of the deltas or more are this very point
            return (distances == 0).double() / (distances == 0).sum()
        for _ in range(_MAX_STEPS):
            pulls = 1 / distances.clamp(min=floor)
            shares = pulls / pulls.sum()
            distances, moved = self._step(parts, points, shares)
            # This tests the gradient's norm. The step's alone is also small beside a delta that is not the median.
            if moved * pulls.sum() <= _TOLERANCE * self.votes:
                break
        return shares

    def _step(self, parts: list[Deltas], points: list[Tensor], shares: Tensor | None) -> tuple[Tensor, float]:
        """Move the point to the weighted mean, in one reading. Gives the deltas' distances from it, and the move's."""
        squares = torch.zeros(self.votes, dtype=torch.float64)
        moved = 0.0
        for part, point in zip(parts, points, strict=True):
            for columns, block in part.blocks():
                if shares is not None:
                    mean = (shares[:, None] * block).sum(0)
                    moved += float((mean - point[columns]).square().sum())
                    point[columns] = mean
                squares += (block - point[columns]).square_().sum(1)
        return squares.sqrt(), moved**0.5


REDUCER = GeometricMedian
