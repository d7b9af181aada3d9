"""SCAFFOLD (Karimireddy et al. 2020): control variates cancel each client's drift.

A client steps on g − cᵢ + c in place of the gradient g. Its variate cᵢ is the mean of its uncorrected gradients in its
last round, and c is the mean of all clients' variates. The paper's shortcut derives cᵢ from the delta, which is right
for plain SGD alone. The mean gradient is right for any optimizer.
"""

import torch

from fedloom.algorithm import Client, Server, Updates, Upload, sliceable
from fedloom.algorithms.corrected import Corrected
from fedloom.correction import Correction
from fedloom.model.tensors import Tensors


class Scaffold(Corrected):
    needs_plain_mean = "scaffold's variates reach the model past any bound or median"
    parameter_shaped = ("parameters", "variate", "variates")

    @sliceable
    def uploads(self) -> dict[str, Upload]:
        return super().uploads() | {"variates": Upload(self.layout.sizes["parameters"], "sum", self.layout.dtype())}

    def broadcast(self, server: Server) -> Tensors:
        return super().broadcast(server) | {"variate": self._mean_variate(server)}

    def update(self, server: Server, updates: Updates) -> None:
        super().update(server, updates)
        server.state[self._sum_name] += updates["variates"]

    @sliceable
    def gradient_correction(self, client: Client) -> Correction:
        own = self._own_variate(client)
        other = super().gradient_correction(client)
        return other._replace(shift=client.message["variate"] - own, sums=torch.zeros_like(own))

    @sliceable
    def after_corrected_steps(self, client: Client, correction: Correction) -> None:
        assert correction.sums is not None
        mean_gradient = correction.sums.div_(client.steps)
        client.scratch["change"] = mean_gradient - client.state["variate"]
        client.state["variate"] = mean_gradient

    @sliceable
    def upload(self, client: Client) -> Tensors:
        weighted_change = client.scratch["change"].mul_(self._weight(client.examples))
        return super().upload(client) | {"variates": weighted_change}
