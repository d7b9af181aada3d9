"""FedProto (Tan et al. 2022): no weights travel. Clients share each class's mean features, and stay near the mean.

fedloom run examples/digits.yaml algorithm=examples/fedproto.py:FedProto "client.local=['*']" task.validation=0.25 \
    out=runs/fedproto
"""

from typing import Any

import torch
from torch import nn

import fedloom


class FedProto(fedloom.Algorithm):
    """The features are what the last layer of an `nn.Sequential` receives. That layer also makes the predictions."""

    def __init__(self, mu: float = 1.0, classes: int = 10, features: int = 200) -> None:
        self.mu = mu
        self.shape = classes, features

    def check(self, job: Any) -> None:
        if list(job.client.local) != ["*"]:
            raise fedloom.InputError("under FedProto, each client keeps its whole model. Set client.local: ['*'].")

    def start(self, server: Any) -> None:
        server.state["prototypes"] = torch.zeros(self.shape)
        server.state["known"] = torch.zeros(self.shape[0], dtype=torch.bool)

    def broadcast(self, server: Any) -> dict[str, torch.Tensor]:
        return {name: server.state[name] for name in ("prototypes", "known")}

    def train(self, client: Any) -> None:
        head = client.model.module[-1]
        with head.register_forward_pre_hook(lambda _, inputs: client.scratch.update(features=inputs[0])):
            super().train(client)

    def extra_loss(self, client: Any, batch: Any, output: Any) -> torch.Tensor:
        labels = batch[1]
        distances = (client.scratch["features"] - client.message["prototypes"][labels]).square().mean(1)
        return self.mu * (distances * client.message["known"][labels]).mean()

    def uploads(self) -> dict[str, fedloom.Upload]:
        classes, features = self.shape
        return {"sums": fedloom.Upload(classes * features, "sum"), "counts": fedloom.Upload(classes, "sum")}

    @torch.no_grad()
    def upload(self, client: Any) -> dict[str, torch.Tensor]:
        body = client.model.module.eval()[:-1]
        sums = torch.zeros_like(client.message["prototypes"])
        counts = sums.new_zeros(len(sums))
        for inputs, labels in client.fresh_copy().batches():
            members = nn.functional.one_hot(labels, len(sums)).float()
            sums += members.T @ body(inputs)
            counts += members.sum(0)
        return {"sums": sums.flatten(), "counts": counts}

    def update(self, server: Any, updates: Any) -> None:
        seen = updates["counts"] > 0
        server.state["prototypes"][seen] = updates["sums"].view(self.shape)[seen] / updates["counts"][seen, None]
        server.state["known"] |= seen
