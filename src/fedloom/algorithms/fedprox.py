"""FedProx (Li et al. 2020): each local step is pulled towards the global model."""

from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from fedloom.algorithm import Algorithm, Client
from fedloom.config.job import Job
from fedloom.errors import InputError


class FedProx(Algorithm):
    def __init__(self, mu: Annotated[float, Field(ge=0)] = 0.01) -> None:
        self.mu = mu

    def check(self, job: Job) -> None:
        for key, optimizer in job.client.optimizers().items():
            if optimizer.name == "sparseadam":
                raise InputError(f"{key}: fedprox's pull makes every gradient dense, which sparseadam refuses")

    def train(self, client: Client) -> None:
        views = self.layout.split(client.message["parameters"])
        client.scratch["global"] = [x.to(y.dtype) for x, y in zip(views, client.model.parameters, strict=True)]
        super().train(client)

    def gradient(self, client: Client, batch: Any) -> Tensor:
        loss = client.backward(batch)
        with torch.no_grad():
            for y, x in zip(client.model.parameters, client.scratch["global"], strict=True):
                pull = y - x
                if y.grad is not None:
                    y.grad = pull.mul_(self.mu).add_(y.grad)
                elif pull.any():  # unused in this step, but moved by an earlier one
                    y.grad = pull.mul_(self.mu)
        return loss
