"""Algorithms and tasks as a user might write them."""

import os
import signal
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedloom
from support.tasks import Fragile, Plain


class Chatty(fedloom.Algorithm):
    """Keeps state on both sides, and sends named tensors both ways."""

    keeps_client_state = True

    def uploads(self):
        own = {"visits": fedloom.Upload(1, "sum"), "best": fedloom.Upload(1, "max"), "echo": fedloom.Upload(9, "each")}
        return super().uploads() | own

    def start(self, server):
        super().start(server)
        server.state["total"] = torch.zeros(1)

    def broadcast(self, server):
        return super().broadcast(server) | {"total": server.state["total"]}

    def upload(self, client):
        visits = client.state["visits"] = client.state.get("visits", torch.zeros(1)) + 1
        client.counts["uploads"] += 1
        echo = client.message["total"].repeat(int(client.id[1:]))
        return super().upload(client) | {"visits": visits, "best": visits * client.examples, "echo": echo}

    def update(self, server, updates):
        super().update(server, updates)
        server.state["total"] = server.state["total"] + updates["visits"]
        server.log["best"] = updates["best"].item()
        server.log["echoes"] = {client.id: client.tensors["echo"].tolist() for client in updates.clients}


class Undeclared(fedloom.Algorithm):
    def upload(self, client):
        return super().upload(client) | {"extra": torch.zeros(1)}


class Stranger(fedloom.Algorithm):
    def select(self, server, count):
        return ["nobody"]


class Shouting(fedloom.Algorithm):
    """The client c01 sends a delta that is `factor` times too large."""

    def __init__(self, factor: float = 1e30):
        self.factor = factor

    def upload(self, client):
        changes = super().upload(client)
        changes["parameters"] *= self.factor if client.id == "c01" else 1
        return changes


class Crashing(Fragile):
    """Kills its worker once, at its seventh step, if `marker` exists."""

    def __init__(self, marker: Path):
        super().__init__()
        self.marker, self.steps = marker, 0

    def forward(self, model, batch):
        self.steps += model.training
        if self.steps == 7 and self.marker.exists():
            try:
                self.marker.unlink()
            except FileNotFoundError:  # the other worker took it
                return super().forward(model, batch)
            os.kill(os.getpid(), signal.SIGKILL)
        return super().forward(model, batch)


class Quadratics(fedloom.Task):
    """Least squares, with clients whose curvatures and optima differ."""

    def model(self):
        return nn.Linear(3, 1, bias=False).double()

    def clients(self):
        generator = torch.Generator().manual_seed(1)
        draw = lambda *shape: torch.randn(*shape, generator=generator, dtype=torch.float64)  # noqa: E731
        inputs = [draw(8, 3) * (0.5 + draw(3).abs()) for _ in range(4)]
        return {f"c{i}": TensorDataset(x, x @ (3 * draw(3, 1))) for i, x in enumerate(inputs)}

    def loss(self, output, target):
        return (output - target).square().mean()


class Wide(Plain):
    """Learns nothing: its gradient is zero."""

    def model(self):
        return nn.Linear(4, 20_000)

    def loss(self, output, target):
        return output.sum() * 0


class Repeated(Plain):
    """Each client holds its first example many times."""

    def clients(self):
        return {id: TensorDataset(*data[[0] * len(data)]) for id, data in super().clients().items()}
