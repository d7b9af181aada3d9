"""SCAFFOLD (Karimireddy et al. 2020): control variates cancel each client's drift."""

from typing import Any

import torch
from torch import Tensor

from fedloom.algorithm import Client, Correction, Server, Updates, Upload
from fedloom.algorithms.corrected import Corrected
from fedloom.model.tensors import Tensors


class Scaffold(Corrected):
    _needs_plain_mean = "scaffold's variates reach the model past any bound or median"
    _like_parameters = ("parameters", "variate", "variates")

    def uploads(self) -> dict[str, Upload]:
        return super().uploads() | {"variates": Upload(self.layout.sizes["parameters"], "sum", self.layout.dtype())}

    def broadcast(self, server: Server) -> Tensors:
        return super().broadcast(server) | {"variate": self._mean(server)}

    def update(self, server: Server, updates: Updates) -> None:
        super().update(server, updates)
        server.state[self._sum] += updates["variates"]

    def train(self, client: Client) -> None:
        correction: Any = self._correction(client)
        client.scratch["sums"] = self.layout.split(correction.sums)
        client.scratch["corrections"] = self.layout.split(correction.shift)
        super().train(client)
        self._corrected(client, correction)

    def _correction(self, client: Client) -> Correction:
        own = self._own(client)
        return Correction(shift=client.message["variate"] - own, sums=torch.zeros_like(own))

    def _corrected(self, client: Client, correction: Correction) -> None:
        assert correction.sums is not None
        # The mean raw gradient. The paper's formula from the delta equals it for plain SGD alone.
        own, client.state["variate"] = client.state["variate"], correction.sums.div_(client.steps)
        client.scratch["change"] = correction.sums - own

    def gradient(self, client: Client, batch: Any) -> Tensor:
        loss = super().gradient(client, batch)
        parts = zip(client.model.parameters, client.scratch["sums"], client.scratch["corrections"], strict=True)
        for parameter, total, correction in parts:
            if parameter.grad is not None:
                total.add_(parameter.grad)
                parameter.grad = parameter.grad.to_dense().add_(correction)
            elif correction.any():  # unused here, but not by other clients
                parameter.grad = correction.to(parameter.dtype, copy=True)
        return loss

    def upload(self, client: Client) -> Tensors:
        return super().upload(client) | {"variates": client.scratch["change"].mul_(self._weight(client.examples))}
