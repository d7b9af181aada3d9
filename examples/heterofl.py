"""HeteroFL (Diao et al. 2021): a weak client gets, trains and sends only the first units of each hidden layer.

fedloom run examples/digits.yaml algorithm=examples/heterofl.py:HeteroFL task.validation=0.25 out=runs/heterofl

A small model runs as the whole one with zeros in the other units, which ReLU and tanh keep at zero. The paper's scaler
and its static BatchNorm are left out.
"""

import math
from functools import cached_property
from typing import Any

import torch

import fedloom


class HeteroFL(fedloom.Algorithm):
    """For a stack of linear layers with biases. The clients take the `widths` in turn."""

    def __init__(self, widths: tuple[float, ...] = (1.0, 0.5, 0.25)) -> None:
        self.widths = widths

    @cached_property
    def masks(self) -> list[torch.Tensor]:
        """For each width, which of the flat parameters it has."""
        masks = [self.layout.zeros() for _ in self.widths]
        for mask, width in zip(masks, self.widths, strict=True):
            tensors = self.layout.split(mask)
            if [tensor.ndim for tensor in tensors] != [2, 1] * (len(tensors) // 2):
                raise fedloom.InputError("HeteroFL needs a model of linear layers with biases.")
            inputs = tensors[0].shape[1]
            for weight, bias in zip(tensors[::2], tensors[1::2], strict=True):
                outputs = len(bias) if bias is tensors[-1] else math.ceil(width * len(bias))
                weight[:outputs, :inputs] = bias[:outputs] = 1
                inputs = outputs
        return [mask.bool() for mask in masks]

    def models(self) -> list[int]:
        return [int(mask.sum()) for mask in self.masks]

    def message(self, server: Any, client: str) -> dict[str, torch.Tensor]:
        model = server.clients.index(client) % len(self.widths)
        return {"parameters": server.state["parameters"][self.masks[model]], "model": torch.tensor(model)}

    def choose(self, client: Any) -> fedloom.Choice:
        model = int(client.message["model"])
        whole = self.layout.zeros(device=client.model.device)
        whole[self.masks[model]] = client.message["parameters"]
        return fedloom.Choice({"parameters": whole}, model)

    def upload(self, client: Any) -> dict[str, torch.Tensor]:
        delta = super().upload(client)["parameters"]
        return {"parameters": delta[self.masks[int(client.message["model"])]]}

    def update(self, server: Any, updates: Any) -> None:
        """Each parameter steps on the mean of the clients that have it."""
        total, shares = self.layout.zeros(), self.layout.zeros()
        for model, own in updates.by_model.items():
            share = sum(client.weight for client in updates.clients if client.model == model)
            total[self.masks[model]] += share * own["parameters"]
            shares[self.masks[model]] += share
        server.step(torch.where(shares > 0, total / shares, 0))
