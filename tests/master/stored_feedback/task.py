"""The task of the stored run. Nothing in this folder may change: see test_stored_defaults.py."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedloom


def data(start, size):
    inputs = torch.arange(3 * start, 3 * (start + size), dtype=torch.float64).square().sin().view(size, 3).float()
    return TensorDataset(inputs, (inputs[:, 0] > inputs[:, 1]).long())


class Stored(fedloom.Task):
    def model(self):
        return nn.Linear(3, 2)

    def clients(self):
        return {"a": data(0, 8), "b": data(20, 40)}

    def test_data(self):
        return data(100, 10)
