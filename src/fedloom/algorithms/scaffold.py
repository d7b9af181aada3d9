"""SCAFFOLD (Karimireddy et al. 2020): control variates cancel each client's drift."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fedloom.algorithm import Algorithm, Client, Server, Updates, Upload
from fedloom.config.job import Job
from fedloom.errors import InputError
from fedloom.model.tensors import Tensors


class Scaffold(Algorithm):
    weighting = "uniform"
    keeps_client_state = True
    _needs_plain_mean = "scaffold's variates reach the model past any bound or median"
    _like_parameters = ("parameters", "variate", "variates")

    def check(self, job: Job) -> None:
        for key, optimizer in job.client.optimizers().items():
            if optimizer.name in ("lbfgs", "sparseadam"):
                raise InputError(f"{key}: scaffold corrects one dense gradient a step, so not {optimizer.name}")
        if job.server.weighting and job.server.weighting.name == "softmax":
            raise InputError(
                "server.weighting: scaffold's correction cancels weights that change from round to round. "
                "Use examples or uniform, or use fedavg."
            )

    @property
    def _sum(self) -> str:
        """The name of Σ wᵢcᵢ in `server.state`. Format 1 has the sum without weights, whatever the weighting."""
        return "variates" if self._weight(2) == 1 else "weighted-variates"

    def uploads(self) -> dict[str, Upload]:
        return super().uploads() | {"variates": Upload(self.layout.sizes["parameters"], "sum", self.layout.dtype())}

    def start(self, server: Server) -> None:
        super().start(server)
        server.state[self._sum] = self.layout.zeros()  # a sum, so that the mean is right when N grows

    def _recount(self, server: Server, states: Iterable[tuple[str, Tensors]], clients_left: bool) -> None:
        if clients_left or self._sum not in server.state:
            total = self.layout.zeros()
            for client, state in states:
                total.add_(state["variate"], alpha=self._weight(server.sizes[client]))
            server.state.pop("variates", None)
            server.state[self._sum] = total

    def broadcast(self, server: Server) -> Tensors:
        # c is a mean under the deltas' own weights. Under any others, the correction would cancel the weighting.
        weight = sum(map(self._weight, server.sizes.values()))
        return super().broadcast(server) | {"variate": server.state[self._sum] / max(1, weight)}

    def update(self, server: Server, updates: Updates) -> None:
        super().update(server, updates)
        server.state[self._sum] += updates["variates"]

    def train(self, client: Client) -> None:
        own = client.state.get("variate", torch.zeros_like(client.message["variate"]))
        gradients = torch.zeros_like(own)
        client.scratch["sums"] = self.layout.split(gradients)
        client.scratch["corrections"] = self.layout.split(client.message["variate"] - own)
        super().train(client)
        # The mean raw gradient. The paper's formula from the delta equals it for plain SGD alone.
        client.state["variate"] = gradients.div_(client.steps)
        client.scratch["change"] = gradients - own

    def gradient(self, client: Client, batch: Any) -> Tensor:
        loss = client.backward(batch)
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
