"""The task of the stored run. Nothing in this folder may change: see test_stored_run.py."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedloom


def data(start, size):
    inputs = torch.arange(3 * start, 3 * (start + size), dtype=torch.float64).square().sin().view(size, 3).float()
    return TensorDataset(inputs, (inputs[:, 0] > inputs[:, 1]).long())


class Stored(fedloom.Task):
    def model(self):
        return nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2))

    def clients(self):
        return {name: data(20 * place, 12 + 4 * place) for place, name in enumerate(["a", "b", "c"])}

    def test_data(self):
        return data(100, 10)

    def validation_data(self, client):
        return data(200 + 10 * "abc".index(client), 6)
