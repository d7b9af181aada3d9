"""Tasks and an algorithm that the tests name in their jobs."""

import os
import signal
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import TensorDataset

import fedloom
from fedloom.algorithms.kseed.algorithm import FedKSeed


class Noisy(nn.Module):
    """Even in eval mode, it draws random numbers and changes a buffer."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros((), dtype=torch.long))

    def forward(self, x):
        self.calls = self.calls + 1
        return x + 0.01 * torch.randn_like(x) + 1e-6 * self.calls


class Small(fedloom.Task):
    def __init__(self, dtype: str = "float32", drift: float = 0.0):
        self.dtype, self.drift = getattr(torch, dtype), drift

    def model(self):
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(), Noisy(), nn.Linear(8, 2))
        model[0].bias.data += self.drift
        return model.to(self.dtype)

    def data(self, seed, size):
        inputs = torch.randn(size, 4, generator=torch.Generator().manual_seed(seed))
        return TensorDataset(inputs.to(self.dtype), (inputs[:, 0] > 0).long())

    def clients(self):
        return {f"c{i}": self.data(i, 4 * (i + 1)) for i in range(5)}

    def test_data(self):
        return self.data(99, 100)

    def loss(self, output, target):
        return super().loss(output.float(), target)


class Line(fedloom.Task):
    """The loss is w·x for one weight w, so g·z is x whatever the direction."""

    def __init__(self, xs: dict[str, list[str]]):
        self.xs = xs

    def model(self):
        model = nn.Linear(1, 1, bias=False, dtype=torch.float64)
        nn.init.ones_(model.weight)
        return model

    def clients(self):
        inputs = {name: torch.tensor([[float(x)] for x in xs]).double() for name, xs in self.xs.items()}
        return {name: TensorDataset(x, x) for name, x in inputs.items()}

    def loss(self, output, target):
        return output.mean()


class Watched(FedKSeed):
    """Leaves each client's trained weights and records in `folder`. A file there named `kill-R` kills
    the first worker that reaches round R."""

    def __init__(self, folder: Path, **options):
        super().__init__(**options)
        self.folder = folder

    def upload(self, client):
        fuse, records = self.folder / f"kill-{client.round}", super().upload(client)
        try:
            fuse.unlink()
        except FileNotFoundError:
            trained = dict(client.model.module.named_parameters())
            save_file(records | {k: v.clone() for k, v in trained.items()}, self.folder / f"{client.round}.safetensors")
            return records
        os.kill(os.getpid(), signal.SIGKILL)
