"""What a round costs a client, and what the master keeps of the clients' accounts."""

import math
from collections.abc import Iterable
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

    def coarse_epsilon(self, round: int, sizes: Iterable[int], spent: float) -> float:
        """A bound on what a site has `spent` by this round. The figure itself would give a client's size away.

        It is the budget, if the job has one. Else it tells the smallest of `sizes` to within a factor of two.
        """
        if self.settings.epsilon:
            return self.settings.epsilon
        smallest = min((size for size in sizes if size > 0), default=1)
        power_of_two = 1 << smallest.bit_length() - 1
        rate, noise, _ = self.round_cost(power_of_two)
        # One more example can add a step to each epoch.
        *_, steps = self.round_cost(power_of_two + self.expected_batch(power_of_two))
        bound = accountant.epsilon([accountant.Steps(rate, noise, steps)] * round, self.settings.delta)
        if 0 < bound < spent < math.inf:  # a client has paid twice for a round, or is smaller than these
            return bound * 2.0 ** math.ceil(math.log2(spent / bound))
        return max(bound, spent)


def note(state: Tensors, line: dict[str, Any]) -> None:
    """Replace the line's ε, which is that of its own cohort, by the largest so far. Keep that in the server's state."""
    line["epsilon"] = max(line["epsilon"], float(state.get(_EPSILON, 0)))
    state[_EPSILON] = torch.tensor(line["epsilon"], dtype=torch.float64)
    state[EXHAUSTED] = torch.tensor(line.pop("budget_spent"))


def exhausted(state: Tensors) -> bool:
    """Whether some client could not pay for another round. `state` is the server's."""
    return bool(state.get(EXHAUSTED, False))
