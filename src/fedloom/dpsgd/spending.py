"""What a round costs a client, and what the master keeps of the clients' accounts."""

import math
from typing import Any

import torch

from fedloom.config.job import Job
from fedloom.config.training import Privacy
from fedloom.dpsgd import accountant
from fedloom.model.tensors import Tensors

# Names in the server's state.
_EPSILON = "example-epsilon"
EXHAUSTED = "example-budget-spent"


class DpSgd:
    """A job's terms for `privacy.unit: example`, and what follows from them for a client of a given size."""

    def __init__(self, job: Job, settings: Privacy, hides_sizes: bool) -> None:
        self._job = job
        self.settings = settings
        #: Whether no message may give a client's size away.
        self.hides_sizes = hides_sizes

    def expected_batch(self, examples: int) -> int:
        client = self._job.client
        return min(client.batch_size * client.accumulate, examples)

    def round_cost(self, examples: int) -> accountant.Steps:
        """What a round costs the client. Derived noise lasts even if it takes part in every round."""
        client = self._job.client
        settings = self.settings
        batch = self.expected_batch(examples)
        rate = batch / examples
        steps_in_an_epoch = math.ceil(examples / batch)
        count = client.steps or (client.epochs or 1) * steps_in_an_epoch
        noise = settings.noise
        if noise is None:
            rounds = settings.rounds or self._job.rounds or 1
            noise = accountant.noise_for(settings.epsilon or 0, rate, count * rounds, settings.delta)
        return accountant.Steps(rate, noise, count)

    def epsilon_of_run(self, examples: int) -> float:
        """What the client spends if it takes part in every round."""
        return accountant.epsilon([self.round_cost(examples)] * self._job.rounds, self.settings.delta)


def note(state: Tensors, line: dict[str, Any]) -> None:
    """Replace the line's ε, which is that of its own cohort, by the largest so far. Keep that in the server's state."""
    line["epsilon"] = max(line["epsilon"], float(state.get(_EPSILON, 0)))
    state[_EPSILON] = torch.tensor(line["epsilon"], dtype=torch.float64)
    state[EXHAUSTED] = torch.tensor(line.pop("budget_spent"))


def exhausted(state: Tensors) -> bool:
    """Whether some client could not pay for another round. `state` is the server's."""
    return bool(state.get(EXHAUSTED, False))
