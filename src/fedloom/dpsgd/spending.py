"""What a round costs a client, and what the master keeps of the clients' accounts."""

from typing import Any

import torch

from fedloom.config.job import Job
from fedloom.dpsgd import accountant
from fedloom.model.tensors import Tensors

_EPSILON, EXHAUSTED = "example-epsilon", "example-budget-spent"


def expected_batch(job: Job, examples: int) -> int:
    return min(job.client.batch_size * job.client.accumulate, examples)


def round_cost(job: Job, examples: int) -> accountant.Steps:
    """Of a client with so many examples. Derived noise lasts even if it takes part in every round."""
    assert job.privacy is not None
    privacy, size = job.privacy, expected_batch(job, examples)
    rate, count = size / examples, job.client.steps or (job.client.epochs or 1) * -(-examples // size)
    noise = privacy.noise or accountant.noise_for(
        privacy.epsilon or 0, rate, count * (privacy.rounds or job.rounds or 1), privacy.delta
    )
    return accountant.Steps(rate, noise, count)


def note(state: Tensors, line: dict[str, Any]) -> None:
    """The line comes with what its own cohort has said, and leaves with the largest ε so far."""
    line["epsilon"] = max(line["epsilon"], float(state.get(_EPSILON, 0)))
    state[_EPSILON] = torch.tensor(line["epsilon"], dtype=torch.float64)
    state[EXHAUSTED] = torch.tensor(line.pop("budget_spent"))


def exhausted(state: Tensors) -> bool:
    """Whether some client could not pay for another round. `state` is the server's."""
    return bool(state.get(EXHAUSTED, False))
