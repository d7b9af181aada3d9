"""What a round costs a client, and what the master keeps of the clients' accounts."""

import math
from typing import Any

import torch

from fedloom.config.job import Job
from fedloom.dpsgd import accountant
from fedloom.model.tensors import Tensors

# Names in the server's state.
_EPSILON = "example-epsilon"
EXHAUSTED = "example-budget-spent"


def expected_batch(job: Job, examples: int) -> int:
    return min(job.client.batch_size * job.client.accumulate, examples)


def round_cost(job: Job, examples: int) -> accountant.Steps:
    """What a round costs a client with so many examples. Derived noise lasts even if it takes part in every round."""
    privacy = job.privacy
    assert privacy is not None
    batch = expected_batch(job, examples)
    rate = batch / examples
    steps_in_an_epoch = math.ceil(examples / batch)
    count = job.client.steps or (job.client.epochs or 1) * steps_in_an_epoch
    noise = privacy.noise
    if noise is None:
        rounds = privacy.rounds or job.rounds or 1
        noise = accountant.noise_for(privacy.epsilon or 0, rate, count * rounds, privacy.delta)
    return accountant.Steps(rate, noise, count)


def note(state: Tensors, line: dict[str, Any]) -> None:
    """Replace the line's ε, which is that of its own cohort, by the largest so far. Keep that in the server's state."""
    line["epsilon"] = max(line["epsilon"], float(state.get(_EPSILON, 0)))
    state[_EPSILON] = torch.tensor(line["epsilon"], dtype=torch.float64)
    state[EXHAUSTED] = torch.tensor(line.pop("budget_spent"))


def exhausted(state: Tensors) -> bool:
    """Whether some client could not pay for another round. `state` is the server's."""
    return bool(state.get(EXHAUSTED, False))
