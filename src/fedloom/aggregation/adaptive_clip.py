"""A clipping bound that follows a quantile of the deltas' norms (Andrew et al. 2021).

Each client gives a vote beside its delta: +½ if the delta's norm is within the bound, and else -½. The votes' sum gets
noise too, and the deltas' sum a little more than the job names, so that both together cost what the job's noise does.
"""

import math
from typing import NamedTuple

import torch

from fedloom.config.training import AdaptiveClip
from fedloom.model.noise import add_noise, key_for

#: In the server's state: the next round's bound.
BOUND = "privacy-bound"
_LEARNING_RATE = 0.2
#: The deviation of the votes' noise, as a share of the cohort.
_VOTE_NOISE = 1 / 20
#: A tiny cohort's noise, or deltas that are all zero, must not take the bound or its inverse past this.
_LARGEST_BOUND = 1e12


class Deviations(NamedTuple):
    #: Of the noise on the deltas' sum, in units of the bound.
    deltas: float
    #: Of the noise on the votes' sum.
    votes: float


def split_noise(noise: float, cohort: float) -> Deviations:
    votes = max(cohort * _VOTE_NOISE, noise)
    return Deviations((noise**-2 - (2 * votes) ** -2) ** -0.5, votes)


def noisy_share(votes: float, deviation: float, cohort: float, key: bytes) -> float:
    """The share of the cohort that is within the bound. `key` is that of the deltas' noise."""
    total = torch.tensor([votes], dtype=torch.float64)
    add_noise(total, deviation, key_for(key, "votes"))
    return 0.5 + float(total) / cohort


def next_bound(settings: AdaptiveClip, bound: float, share: float) -> float:
    logarithm = math.log(bound) - _LEARNING_RATE * (share - settings.quantile)
    limit = math.log(_LARGEST_BOUND)
    return math.exp(max(-limit, min(logarithm, limit)))
