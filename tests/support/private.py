"""Tasks and algorithms for the tests of example-level privacy."""

import os

import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedloom
from support.tasks import Augmented, Plain, make_data


class OneHot(fedloom.Task):
    """Each example's gradient is `size` times a unit vector of its own, so a delta shows who was sampled."""

    def __init__(self, rows: int = 400, width: int = 400, size: float = 1.0):
        self.rows, self.width, self.size = rows, width, size

    def model(self):
        model = nn.Linear(self.width, 1, bias=False)
        nn.init.zeros_(model.weight)
        return model

    def clients(self):
        return {"all": TensorDataset(torch.eye(self.rows, self.width) * self.size, torch.zeros(self.rows))}

    def loss(self, output, target):
        return output.mean()


class Alone(Plain):
    def collate(self, items):
        assert len(items) == 1 or not torch.is_grad_enabled()
        return torch.utils.data.default_collate(items)


class Branching(Plain):
    """vmap cannot follow it."""

    def loss(self, output, target):
        return super().loss(output, target) if target.sum() >= 0 else None


class Spoilt(Plain):
    def clients(self):
        clients = super().clients()
        clients["c01"].tensors[0][2] = torch.nan
        return clients


class Drifting(Plain):
    """Its results depend on something that no request shows."""

    def loss(self, output, target):
        # Clipping would cancel a factor on the loss itself.
        return super().loss(output * float(os.environ.get("DRIFT", 1)), target)


class Restless(Plain):
    """Dropout, and data that draws from all three random streams."""

    def model(self):
        return nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Dropout(0.2), nn.Linear(8, 3))

    def clients(self):
        return {f"c{i:02}": Augmented(i, size) for i, size in enumerate(self.sizes)}

    def validation_data(self, client):
        return TensorDataset(*make_data(900, 6))


class _Centre(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class _Observer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("largest", torch.zeros(()), persistent=False)

    def forward(self, x):
        self.largest = torch.maximum(self.largest, x.detach().max())
        return x


class _Renorming(nn.Embedding):
    def forward(self, x):
        return super().forward(x.argmax(1))


class Layered(Plain):
    def __init__(self, layer: str):
        super().__init__()
        self.layer = layer

    def model(self):
        layers = {
            "batch": [nn.BatchNorm1d(4)],
            "batch without statistics": [nn.BatchNorm1d(4, track_running_stats=False)],
            "instance": [nn.Unflatten(1, (1, 4)), nn.InstanceNorm1d(1, track_running_stats=True), nn.Flatten()],
            "centre": [_Centre()],
            "observer": [_Observer()],
            "max_norm": [_Renorming(4, 4, max_norm=0.1)],
        }
        return nn.Sequential(nn.Linear(4, 4), *layers[self.layer], nn.Linear(4, 3))


class Collating(Layered, Alone):
    pass


class Weighted(Plain):
    def __init__(self, reduction: str):
        super().__init__()
        self.reduction = reduction

    def loss(self, output, target):
        return nn.functional.cross_entropy(output, target, torch.tensor([9.0, 1, 1]), reduction=self.reduction).mean()


class _Mixed(nn.Module):
    """Tied, sparse, recurrent, convolutional, frozen and unused parameters."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.unused = kind, nn.Linear(1, 1)
        self.words, self.head = nn.Embedding(3, 4, sparse=kind == "sparse"), nn.Linear(4, 3)
        self.lstm, self.norm = nn.LSTM(4, 4, 2, batch_first=True), nn.BatchNorm1d(4).requires_grad_(False)
        self.image = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.GroupNorm(2, 4)).to(
            memory_format=torch.channels_last
        )
        if kind == "tied":
            self.head.weight = self.words.weight

    def train(self, mode=True):
        super().train(mode).norm.eval()
        return self

    def forward(self, x):
        x = self.norm(x.to(self.head.weight.dtype)) + self.words(x[:, :3].argmax(1))
        if self.kind == "lstm":
            x = self.lstm(x[:, None].expand(-1, 3, -1))[0][:, -1]
        if self.kind == "image":
            x = self.image(x[:, :, None, None] * torch.eye(2)).mean((2, 3))
        return self.head(x)


class Kinds(Plain):
    def __init__(self, kind: str):
        super().__init__()
        self.kind = kind

    def model(self):
        return _Mixed(self.kind).to(torch.float64 if self.kind == "float64" else torch.float32)


class Sampling(Plain):
    def make_sampler(self, data):
        return range(len(data))


class OwnLoop(Plain):
    def train_client(self, model, client):
        return {}


class Prying(fedloom.Algorithm):
    def __init__(self, how: str):
        self.how = how

    def gradient(self, client, batch):
        ways = {
            "twice": lambda: client.backward(batch),
            "loss": lambda: client.loss(batch),
            "score": lambda: client.evaluate(),
            "data": lambda: client.data[0],
            "batch": lambda: list(batch),
            "again": lambda: next(client.batches()),
        }
        ways[self.how]()
        return client.backward(batch)


class Penalised(fedloom.Algorithm):
    def extra_loss(self, client, batch, output):
        return output.square().mean()
