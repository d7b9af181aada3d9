import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedloom


class Stored(fedloom.Task):
    """Its data has the same bits on any machine, since the noise follows from them."""

    def model(self):
        return nn.Linear(2, 2)

    def clients(self):
        inputs = (torch.arange(60) * 7 % 16 - 8).view(30, 2) / 4
        labels = (inputs[:, 0] > 0).long()
        return {"a": TensorDataset(inputs[:12], labels[:12]), "b": TensorDataset(inputs[12:], labels[12:])}
