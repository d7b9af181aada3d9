"""Gossip on a ring (D-PSGD; Lian et al. 2017): a client averages its model with its two neighbours', and trains that.

fedloom run examples/digits.yaml algorithm=examples/gossip.py:Gossip task.validation=0.25 out=runs/gossip

The master only passes the models on. `test` scores their mean, which no client ever gets.
"""

from typing import Any

import torch

import fedloom


class Gossip(fedloom.Algorithm):
    """For a model without buffers."""

    keeps_client_state = True

    def start(self, server: Any) -> None:
        server.state["first"] = server.model().weights()["parameters"].cpu()

    def newest(self, server: Any, client: str) -> torch.Tensor:
        return server.state.get(f"of {client}", server.state["first"])

    def broadcast(self, server: Any) -> dict[str, torch.Tensor]:
        return {"parameters": sum(self.newest(server, client) for client in server.clients) / len(server.clients)}

    def message(self, server: Any, client: str) -> dict[str, torch.Tensor]:
        """It takes the place of the broadcast's parameters, so a client downloads two models and no more."""
        ring = server.clients
        place = ring.index(client)
        neighbours = ring[place - 1], ring[(place + 1) % len(ring)]
        message = {"parameters": torch.stack([self.newest(server, other) for other in neighbours])}
        return message if f"of {client}" in server.state else message | {"first": server.state["first"]}

    def choose(self, client: Any) -> fedloom.Choice:
        own = client.state["own"] if client.state else client.message["first"]
        return fedloom.Choice({"parameters": (own + client.message["parameters"].sum(0)) / 3})

    def uploads(self) -> dict[str, fedloom.Upload]:
        return {"own": fedloom.Upload(len(self.layout.zeros()), "each")}

    def upload(self, client: Any) -> dict[str, torch.Tensor]:
        client.state["own"] = client.model.weights()["parameters"]
        return {"own": client.state["own"]}

    def update(self, server: Any, updates: Any) -> None:
        for client in updates.clients:
            server.state[f"of {client.id}"] = client.tensors["own"]
