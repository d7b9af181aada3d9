"""FedProx (Li et al. 2020): each local step is pulled towards the global model."""

from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from fedloom.algorithm import Algorithm, Client, Correction
from fedloom.config.job import Job
from fedloom.errors import InputError


class FedProx(Algorithm):
    def __init__(self, mu: Annotated[float, Field(ge=0)] = 0.01) -> None:
        self.mu = mu

    def check(self, job: Job) -> None:
        for key, optimizer in job.client.optimizers().items():
            if optimizer.name == "sparseadam":
                raise InputError(
                    f"{key}: the pull towards the global model makes every gradient dense, which sparseadam refuses"
                )

    def gradient(self, client: Client, batch: Any) -> Tensor:
        loss = super().gradient(client, batch)
        pull(client, self.mu)
        return loss

    def _correction(self, client: Client) -> Correction:
        return Correction(self.mu)


@torch.no_grad()
def pull(client: Client, strength: float) -> None:
    """Add strength·(y − x) to each gradient, where y is the client's model and x the global one."""
    parameters = client.model.parameters
    if "global" not in client.scratch:
        views = client.model.layout.split(client.message["parameters"])
        client.scratch["global"] = [x.to(y.dtype) for x, y in zip(views, parameters, strict=True)]
    for y, x in zip(parameters, client.scratch["global"], strict=True):
        distance = y - x
        if y.grad is not None:
            y.grad = distance.mul_(strength).add_(y.grad)
        elif distance.any():  # unused in this step, but moved by an earlier one
            y.grad = distance.mul_(strength)
