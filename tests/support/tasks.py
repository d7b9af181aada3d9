"""Small tasks for tests, named in jobs as `tasks.py:Class`."""

import random

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset

import fedloom


def make_data(client, size, features=4, classes=3):
    """Each client's inputs have their own mean, so that clients disagree."""
    generator = torch.Generator().manual_seed(1000 + client)
    inputs = torch.randn(size, features, generator=generator) + (client % 5 - 2) * 0.3
    return inputs, (inputs[:, :classes] + 0.3 * torch.randn(size, classes, generator=generator)).argmax(1)


def accuracy(output, target, model):
    return (output.argmax(1) == target).float().mean()


class Plain(fedloom.Task):
    """A small network with nothing random in its steps. `first` shifts the clients' ids, to make silos."""

    def __init__(self, sizes: tuple[int, ...] = (5, 9, 3, 12), first: int = 0, hidden: int = 6):
        self.sizes, self.first, self.hidden = sizes, first * len(sizes), hidden

    def model(self):
        return nn.Sequential(nn.Linear(4, self.hidden), nn.Tanh(), nn.Linear(self.hidden, 3))

    def clients(self):
        return {f"c{i:02}": TensorDataset(*make_data(i, size)) for i, size in enumerate(self.sizes, self.first)}

    def test_data(self):
        return TensorDataset(*make_data(777, 50))

    def metrics(self):
        return {"accuracy": accuracy}


class Augmented(Dataset):
    """Draws from all three random streams at every use."""

    def __init__(self, client, size):
        self.inputs, self.labels = make_data(client, size)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        noise = 0.05 * torch.randn(4) + 0.05 * float(np.random.rand()) + 0.05 * random.random()
        return self.inputs[index] + noise, self.labels[index]


class Counting(nn.Module):
    """Would carry something from one client to the next if a worker let it."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, x):
        self.calls = self.calls + 1
        return x + 0.01 * self.calls


class Fragile(fedloom.Task):
    """A job that would show any break of the same-bits promise: see FRAGILE in `support.jobs`."""

    def __init__(self, clients: int = 14, hidden: int = 16, first: int = 0):
        self.numbers, self.hidden = range(first * clients, (first + 1) * clients), hidden

    def model(self):
        norm = nn.BatchNorm1d(self.hidden)
        return nn.Sequential(
            nn.Linear(4, self.hidden), norm, nn.ReLU(), nn.Dropout(0.2), Counting(), nn.Linear(self.hidden, 3)
        )

    def clients(self):
        return {f"c{i:02}": Augmented(i, 1 + 5 * i % 13) for i in self.numbers}

    def test_data(self):
        return {f"t{i}": Augmented(500 + i, 7 + i) for i in range(3)}

    def validation_data(self, client):
        return Augmented(900 + int(client[1:]), 4)

    def metrics(self):
        return {"accuracy": accuracy}
