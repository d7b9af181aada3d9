"""FedDyn (Acar et al. 2021): a regulariser that changes until each client's optimum is the global one.

A client adds α(y − x) − hᵢ to each gradient, where y is its model and x the global one. Its variate hᵢ is α times the
sum of its past deltas. The master adds the variates' mean, divided by α, to its step.
"""

from typing import Annotated

from pydantic import Field

from fedloom.algorithm import Client, Server, Updates, sliceable
from fedloom.algorithms.corrected import Corrected
from fedloom.correction import Correction
from fedloom.errors import InputError
from fedloom.model.tensors import Tensors


class FedDyn(Corrected):
    needs_plain_mean = "feddyn's corrections reach the model past any bound or median"
    parameter_shaped = ("parameters", "variate")

    def __init__(self, alpha: Annotated[float, Field(gt=0)] = 0.01) -> None:
        self.alpha = alpha

    @sliceable
    def gradient_correction(self, client: Client) -> Correction:
        other = super().gradient_correction(client)
        return other._replace(pull=self.alpha + (other.pull or 0), shift=-self._own_variate(client))

    @sliceable
    def upload(self, client: Client) -> Tensors:
        changes = super().upload(client)
        self._own_variate(client).add_(changes["parameters"], alpha=self.alpha)
        return changes

    def update(self, server: Server, updates: Updates) -> None:
        if any(client.repeats > 1 for client in updates.clients):
            raise InputError("feddyn cannot count a client twice in a round. Have select() name each one once.")
        if self._weighs_by_examples:
            cohort_weight = sum(client.examples for client in updates.clients)
        else:
            cohort_weight = len(updates.clients)
        # Each variate has grown by α times its client's delta, so their sum follows from the mean delta.
        server.state[self._sum_name].add_(updates["parameters"], alpha=self.alpha * cohort_weight)
        updates["parameters"].add_(self._mean_variate(server), alpha=1 / self.alpha)
        super().update(server, updates)
