"""Noisy centres and spreads for a table's columns, with no public range to start from.

In round 1 each client counts its values in the bins of `log_bins`, and adds noise. It keeps the bins that stand out
from the noise, and puts their moments into the model. The server pools those, as it does exact sums.

The counting takes steps with the sampling rate and the noise of the client's training. So a job's whole cost stays a
number of equal steps, for which the accountant is tight.
"""

import math

import torch
from torch import Tensor

from fedloom.dpsgd import log_bins
from fedloom.dpsgd.accountant import Steps
from fedloom.model.noise import add_noise, key_for, uniform

#: The counting takes at most one step for so many steps of training, and so a fifth of all steps.
TRAINING_STEPS_FOR_ONE = 4
#: It needs no more steps once the noise on a count is this share of the client's examples.
_FINE_ENOUGH = 0.01
#: A bin's own values count as spread by this share of their size. That keeps a spread from being far too small.
_SPREAD_IN_A_BIN = 1 / 8


def steps_for(columns: int, training_steps: int, batch: int, noise: float) -> int:
    """How many steps the counting takes, for a client that plans so many steps of training."""
    enough = columns * (noise / batch / _FINE_ENOUGH) ** 2
    return math.ceil(min(enough, training_steps / TRAINING_STEPS_FOR_ONE))


def noisy_sums(cells: Tensor, cost: Steps, key: bytes) -> Tensor:
    """For each column of `cells`, in three rows: about how many values it has, their sum, and that of their squares.

    All three are 0 for a column in which no bin stands out.
    """
    examples, columns = cells.shape
    draws = torch.zeros(examples, dtype=torch.float64)
    for step in range(cost.count):
        draws += uniform(key_for(key, "batch", step), examples) < cost.rate
    counts = log_bins.count(cells.T, draws)
    # An example adds at most 1 to each column in a step, and the steps' noises add up.
    deviation = cost.noise * math.sqrt(columns * cost.count)
    add_noise(counts.view(-1), deviation, key_for(key, "noise"))

    kept = counts * log_bins.standing_out(counts / deviation) / (cost.count * cost.rate)
    values = log_bins.middles()
    squares = values.square() * (1 + _SPREAD_IN_A_BIN**2)
    return torch.stack([kept.sum(1), (kept * values).sum(1), (kept * squares).sum(1)])
