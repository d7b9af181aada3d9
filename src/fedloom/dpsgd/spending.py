"""What a round costs a client, and what the master keeps of the clients' accounts."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

from fedloom.config.job import Job
from fedloom.config.training import Privacy
from fedloom.dpsgd import accountant, scaling
from fedloom.dpsgd.accountant import Steps
from fedloom.dpsgd.filter import ALIKE_SHARE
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
        #: How many columns the model standardizes. The trainer sets it.
        self.scaled_columns = 0
        #: Given a client's planned steps with derived noise, the noise to take. A site may need a little more.
        self.lasting_noise: Callable[[Steps], float] = lambda planned: planned.noise

    def expected_batch(self, examples: int) -> int:
        client = self._job.client
        return min(client.batch_size * client.accumulate, examples)

    @property
    def _planned_rounds(self) -> int:
        return self.settings.rounds or self._job.rounds or 1

    def round_cost(self, examples: int) -> Steps:
        """What a round's training costs the client. Derived noise lasts even if it takes part in every round."""
        return self._costs(examples)[0]

    def scaling_cost(self, examples: int) -> Steps:
        """What the client pays once more in round 1, to scale a table's columns. It may be no step."""
        return self._costs(examples)[1]

    def cost_in(self, round: int, examples: int) -> Steps:
        training, once = self._costs(examples)
        return training._replace(count=training.count + once.count) if round == 1 else training

    def _costs(self, examples: int) -> tuple[Steps, Steps]:
        client = self._job.client
        batch = self.expected_batch(examples)
        rate = batch / examples
        steps_in_an_epoch = math.ceil(examples / batch)
        count = client.steps or (client.epochs or 1) * steps_in_an_epoch
        planned = count * self._planned_rounds
        once = self._scaling_steps(rate, batch, planned) if self.scaled_columns else 0
        noise = self.settings.noise or self._derived_noise(rate, planned + once)
        return Steps(rate, noise, count), Steps(rate, noise, once)

    def _derived_noise(self, rate: float, steps: int) -> float:
        noise = accountant.noise_for(self.settings.epsilon or 0, rate, steps, self.settings.delta)
        return self.lasting_noise(Steps(rate, noise, steps))

    def _scaling_steps(self, rate: float, batch: int, planned: int) -> int:
        settings = self.settings
        noise = settings.noise
        if noise is None:
            most = planned + math.ceil(planned / scaling.TRAINING_STEPS_FOR_ONE)
            noise = accountant.noise_for(settings.epsilon or 0, rate, most, settings.delta)
        elif settings.epsilon:  # the budget may end the run long before its last round
            while planned > 1 and accountant.epsilon([Steps(rate, noise, planned)], settings.delta) > settings.epsilon:
                planned //= 2
        return scaling.steps_for(self.scaled_columns, planned, batch, noise)

    def evaluation_cost(self, round: int, examples: int, kinds: int) -> Steps:
        """What figures cost the held-out data of a client that trains on so many examples, and has `kinds` of them.

        All evaluations together spend about what the training does, and the last one gets half of that.
        """
        settings = self.settings
        earlier = math.ceil(self._planned_rounds / (self._job.eval.every or self._planned_rounds))
        steps = 2 * earlier * kinds
        noise = 0.0
        if settings.epsilon:
            noise = accountant.noise_for(settings.epsilon, 1.0, steps, ALIKE_SHARE * settings.delta)
        if settings.noise:
            # Many sampled steps tell about as much as `rate² × count` steps without sampling.
            rate, _, count = self.round_cost(max(examples, 1))
            noise = max(noise, settings.noise / rate * math.sqrt(steps / (count * self._planned_rounds)))
        return Steps(1.0, noise, earlier if round >= self._planned_rounds else 1)

    def epsilon_of_run(self, examples: int) -> float:
        """What the client spends if it takes part in every round."""
        rounds = range(1, self._job.rounds + 1)
        return accountant.epsilon((self.cost_in(round, examples) for round in rounds), self.settings.delta)

    def epsilon_of_training(self, examples: int, rounds: int) -> float:
        """What the steps of so many rounds cost the client."""
        cost = self.round_cost(examples)
        return accountant.epsilon([cost._replace(count=cost.count * rounds)], self.settings.delta)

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


def note_evaluation(state: Tensors, line: dict[str, Any], epsilon: float) -> None:
    """Raise the line's ε to that of the held-out data, if that is the larger."""
    line["epsilon"] = max(line["epsilon"], epsilon)
    state[_EPSILON] = torch.tensor(line["epsilon"], dtype=torch.float64)


def exhausted(state: Tensors) -> bool:
    """Whether some client could not pay for another round. `state` is the server's."""
    return bool(state.get(EXHAUSTED, False))
