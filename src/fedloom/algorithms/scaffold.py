"""SCAFFOLD (Karimireddy et al. 2020): control variates cancel each client's drift."""

from typing import Any

import torch
from torch import Tensor

from fedloom.algorithm import Client, Server, Updates, Upload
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
        own = self._own(client)
        gradients = torch.zeros_like(own)
        client.scratch["sums"] = self.layout.split(gradients)
        client.scratch["corrections"] = self.layout.split(client.message["variate"] - own)
        super().train(client)
        # The mean raw gradient. The paper's formula from the delta equals it for plain SGD alone.
        client.state["variate"] = gradients.div_(client.steps)
        client.scratch["change"] = gradients - own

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
