"""Tasks whose clients have validation data."""

from torch import nn
from torch.utils.data import TensorDataset

from support.tasks import Plain, make_data


class Validated(Plain):
    def validation_data(self, client):
        return TensorDataset(*make_data(50 + int(client[1:]), 6))


class Normed(Validated):
    def model(self):
        return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3))
