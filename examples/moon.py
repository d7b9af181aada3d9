"""MOON (Li et al. 2021): a client's features should be like the global model's, and unlike those of its last round.

fedloom run examples/digits.yaml algorithm=examples/moon.py:Moon algorithm.mu=1 out=runs/moon
"""

import copy
from typing import Any

import torch
from torch import nn

import fedloom


class Moon(fedloom.Algorithm):
    """The features are what the last layer of an `nn.Sequential` receives."""

    keeps_client_state = True

    def __init__(self, mu: float = 1.0, temperature: float = 0.5) -> None:
        self.mu = mu
        self.temperature = temperature

    def train(self, client: Any) -> None:
        model = client.model.module
        if not isinstance(model, nn.Sequential):
            raise fedloom.InputError("Moon needs an nn.Sequential, to tell the model's body from its last layer.")
        body = model[:-1]
        shared = copy.deepcopy(body).eval()
        previous = copy.deepcopy(body).eval()
        if client.state:  # in a client's first round the two are equal, so the term has no gradient
            previous.load_state_dict(client.state)
        client.scratch["bodies"] = shared, previous
        with model[-1].register_forward_pre_hook(lambda _, inputs: client.scratch.update(features=inputs[0])):
            super().train(client)
        client.state.update({name: tensor.clone() for name, tensor in body.state_dict().items()})

    def extra_loss(self, client: Any, batch: Any, output: Any) -> torch.Tensor:
        with torch.no_grad():
            others = torch.stack([body(batch[0]) for body in client.scratch["bodies"]])
        likeness = nn.functional.cosine_similarity(client.scratch["features"], others, dim=-1) / self.temperature
        return -self.mu * likeness.log_softmax(0)[0].mean()
