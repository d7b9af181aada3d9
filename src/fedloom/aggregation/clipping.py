"""`server.clip`: a bound on the norm of each client's delta."""

import math

import torch
from torch import Tensor

from fedloom.aggregation.pipeline import Need, Stage
from fedloom.model.tensors import Tensors

_SLICE = 1 << 20


def clip_norm(delta: Tensor, bound: float) -> None:
    """Scale `delta` in place so that its norm is at most `bound`."""
    # In float64, where the square of a hostile value cannot overflow.
    norm = math.hypot(*(float(torch.linalg.vector_norm(part, dtype=torch.float64)) for part in delta.split(_SLICE)))
    if norm > bound:
        factor = bound / norm * (1 - 1e-6)  # so that rounding cannot carry it past the bound
        for part in delta.split(_SLICE):
            part.copy_(part.double() * factor)


class Clip(Stage):
    """It has no worker's half, since the master trusts no worker to keep to the bound."""

    key, needs = "server.clip", Need.DELTAS | Need.SINGLE_DELTAS

    def decode(self, tensors: Tensors) -> Tensors:
        clip_norm(tensors["parameters"], self.job.server.clip or math.inf)
        return tensors
