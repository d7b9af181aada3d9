"""FedEx-LoRA (Singhal et al. 2025): the mean of the clients' B·A is not the product of their means. The master adds
the difference to the frozen weights, which makes the average exact.

fedloom run examples/digits.yaml algorithm=examples/fedex_lora.py:FedExLora out=runs/fedex-lora
"""

import copy
from typing import Any

import torch
from torch import nn

import fedloom


class Lora(nn.Module):
    """A frozen linear layer with an adapter. What the master adds to it is a buffer, so that it is sent and saved."""

    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        self.base = base
        self.a = nn.Parameter(torch.randn(rank, base.in_features) / base.in_features**0.5)
        self.b = nn.Parameter(torch.zeros(base.out_features, rank))
        self.register_buffer("residual", torch.zeros_like(base.weight))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.base(inputs) + inputs @ self.residual.T + inputs @ self.a.T @ self.b.T


class FedExLora(fedloom.Algorithm):
    """For an `nn.Sequential` without buffers. It is frozen, and each of its linear layers gets an adapter."""

    @classmethod
    def adapt_task(cls, task: Any, job: Any) -> Any:
        def model() -> nn.Module:
            layers = task.model().requires_grad_(False)
            rank = job.algorithm.options["rank"]
            return nn.Sequential(*(Lora(one, rank) if isinstance(one, nn.Linear) else one for one in layers))

        adapted = copy.copy(task)
        adapted.model = model
        return adapted

    def __init__(self, rank: int = 4) -> None:
        self.rank = rank

    def uploads(self) -> dict[str, fedloom.Upload]:
        return {"adapters": fedloom.Upload(len(self.layout.zeros()), "each")}

    def upload(self, client: Any) -> dict[str, torch.Tensor]:
        return {"adapters": client.model.weights()["parameters"]}

    def products(self, adapters: torch.Tensor) -> torch.Tensor:
        """Each layer's B·A, laid out like the buffers."""
        tensors = self.layout.split(adapters)
        return torch.cat([(b @ a).flatten() for a, b in zip(tensors[::2], tensors[1::2], strict=True)])

    def update(self, server: Any, updates: Any) -> None:
        mean = sum(client.weight * client.tensors["adapters"] for client in updates.clients)
        exact = sum(client.weight * self.products(client.tensors["adapters"]) for client in updates.clients)
        server.state["buffers"] += exact - self.products(mean)
        server.state["parameters"] = mean
