"""Sites for secure aggregation: each worker holds clients of its own."""

from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedloom
from support.jobs import FRAGILE, merged
from support.tasks import Plain

#: Three sites of three clients, with dropout, BatchNorm and validation data.
SILOS = merged(FRAGILE, {"task": {"clients": 3, "first": "{worker}"}, "clients_per_round": 1.0, "rounds": 2})
SILOS = merged(SILOS, {"cluster": {"workers": 3, "group_size": 2}, "eval": {"every": 1}})
SECURE = merged(SILOS, {"server": {"aggregate": "secure"}})
HERE = Path(__file__)


class Moves(nn.Module):
    """One step at rate 1 moves each tensor by its own size, from 1e-8 to 1e4."""

    def __init__(self):
        super().__init__()
        self.sizes = [10.0**power for power in range(-8, 5, 2)]
        self.parts = nn.ParameterList(torch.zeros(50) for _ in self.sizes)
        self.register_buffer("constant", torch.randn(20_000).masked_fill(torch.arange(20_000) == 3, -torch.inf))
        self.register_buffer("mask", torch.arange(20_000) % 3 == 0)
        self.register_buffer("large", torch.ones(20_000))
        self.register_buffer("mixed", torch.tensor([1e-20, 1e20, torch.inf]))
        self.register_buffer("seen", torch.tensor(0))

    def forward(self, x):
        self.large += x.mean()
        self.mixed *= 1 + x.mean().abs()
        self.seen += len(x)
        return sum(size * x @ part for size, part in zip(self.sizes, self.parts, strict=True))


class Unequal(fedloom.Task):
    def __init__(self, site: int = 0):
        self.site = site

    def model(self):
        return Moves()

    def clients(self):
        inputs = torch.randn((3, 100, 3000)[self.site], 50, generator=torch.Generator().manual_seed(self.site))
        return {f"c{self.site}": TensorDataset(inputs + self.site, inputs[:, 0])}

    def loss(self, output, target):
        return output.mean()


class Curious(fedloom.Algorithm):
    def __init__(self, wants: str):
        self.wants = wants

    def select(self, server, count):
        if self.wants == "sizes":
            dict(server.sizes)
        return {"one site": server.clients[:3], "repeats": [*server.clients, "c00"]}.get(self.wants, server.clients)

    def uploads(self):
        return super().uploads() | ({"own": fedloom.Upload(1, "each")} if self.wants == "each" else {})

    def update(self, server, updates):
        server.log["most"] = max(client.examples for client in updates.clients)


class Spoilt(Plain):
    """The second site's data is not finite."""

    def __init__(self, site: int = 0):
        super().__init__((5,), site)

    def clients(self):
        clients = super().clients()
        if "c01" in clients:
            clients["c01"].tensors[0][0] = torch.nan
        return clients
