"""One model's moves along the directions: the rebuild from K scalars, and the local step's parts."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from fedloom.algorithms.kseed.directions import Directions
from fedloom.algorithms.kseed.probe import perturbed
from fedloom.algorithms.kseed.snapshot import Snapshot
from fedloom.algorithms.kseed.weights import Weights


class Walk:
    """Takes the model's present weights as the start, x₀."""

    def __init__(self, model: nn.Module, directions: Directions) -> None:
        self.weights = Weights(model)
        self._directions = directions
        self._origin = Snapshot(self.weights)
        self._origin.save()
        self._scalars = np.zeros(0, np.float32)
        # The last rebuild. Kept only once a worker has had to go back to one, as between the clients of a round.
        self._rebuilt: Snapshot | None = None

    def rebuild(self, scalars: Tensor) -> None:
        """Make the weights x₀ − Σ aⱼzⱼ, rounded once. Even an evaluation may have written to them since."""
        values = np.trim_zeros(scalars.cpu().numpy().copy(), "b")
        again = np.array_equal(values, self._scalars)
        if not values.size:
            self._origin.restore()
        elif again and self._rebuilt:
            self._rebuilt.restore()
        else:
            self._scalars = values[:0]  # until the snapshot is whole
            self._origin.restore()
            self.weights.add(self._directions.combine(np.arange(values.size), -values))
            if again or self._rebuilt:
                self._rebuilt = self._rebuilt or Snapshot(self.weights)
                self._rebuilt.save()
            self._scalars = values

    def probe(self, seed: int, distance: float, loss: Callable[[], Tensor]) -> Tensor:
        """The loss at y + distance·zⱼ."""
        # Not inference mode: a tensor that the model made in it could not be updated afterwards.
        with perturbed(self.weights, self._directions.combine([seed], [distance])), torch.no_grad():
            return loss()

    def descend(self, seed: int, amount: float, dither: int) -> None:
        """y ← y − amount·zⱼ. 16-bit weights are rounded stochastically, with noise keyed by `dither`."""
        self.weights.add(self._directions.combine([seed], [-amount], dither))
