"""Sharpness-aware local steps (FedSAM; Qu et al. 2022): each step uses the gradient a little way uphill.

fedloom run examples/digits.yaml algorithm=examples/sam.py:Sam algorithm.rho=0.05 out=runs/sam
"""

from typing import Any

import torch

import fedloom


class Sam(fedloom.Algorithm):
    def __init__(self, rho: float = 0.05) -> None:
        self.rho = rho

    def gradient(self, client: Any, batch: Any) -> torch.Tensor:
        loss = client.backward(batch)
        parameters = [p for p in client.model.parameters if p.grad is not None]
        weights = [p.detach().clone() for p in parameters]
        norm = torch.nn.utils.get_total_norm([p.grad for p in parameters])
        for p in parameters:
            p.detach().add_(p.grad * (self.rho / (norm + 1e-12)))
        client.backward(batch)
        for p, before in zip(parameters, weights, strict=True):
            p.detach().copy_(before)
        return loss
