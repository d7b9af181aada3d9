"""Models and data that federated averaging tends to get wrong."""

import os

import torch
from torch import nn
from torch.utils.data import TensorDataset

from support.tasks import Plain, make_data


class Tied(nn.Module):
    def __init__(self, by_storage=False):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3)
        if by_storage:
            self.second.weight.data = self.first.weight.data
        else:
            self.second.weight = self.first.weight

    def forward(self, x):
        return self.head(self.second(self.first(x).tanh()).tanh())


class Idle(nn.Module):
    """`unused` never gets a gradient, and `module` is no wrapper."""

    def __init__(self):
        super().__init__()
        self.module, self.unused = nn.Linear(4, 3), nn.Linear(2, 2)

    def forward(self, x):
        return self.module(x)


class Strided(nn.Module):
    def __init__(self):
        super().__init__()
        self.transposed = nn.Parameter(torch.randn(5, 4).T)
        self.gaps = nn.Parameter(torch.randn(5, 6)[:, ::2])

    def forward(self, x):
        return (x @ self.transposed).tanh() @ self.gaps


class Moving(nn.Linear):
    """Gives its weight new memory at each step, as cuDNN's RNNs do."""

    def forward(self, x):
        self.weight.data = self.weight.data.clone()
        return super().forward(x)


class Cast(nn.Module):
    def __init__(self, *dtypes):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 3).to(dtype) for dtype in dtypes)

    def forward(self, x):
        return sum(layer(x.to(layer.weight.dtype)).double() for layer in self.layers)


class Buffers(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("constant", torch.tensor([0.1, -torch.inf, torch.inf, -0.0]))
        self.register_buffer("rough", torch.tensor([0.1], dtype=torch.bfloat16))
        self.register_buffer("mean", torch.zeros(4))
        self.register_buffer("largest", torch.zeros((), dtype=torch.int32))
        self.register_buffer("saw_nine", torch.tensor(False))

    def forward(self, x):
        if self.training:
            self.mean = x.mean(0)
            self.largest.fill_(len(x))
            self.saw_nine |= len(x) == 9
        return super().forward(x)


class Sneaky(nn.Linear):
    """Carries something from one client to the next."""

    def __init__(self, how):
        super().__init__(4, 3)
        self.how, self.teacher = how, nn.Parameter(torch.zeros(3), requires_grad=False)
        self.register_buffer("late", None)
        self.register_buffer("least", torch.tensor(1e9))

    def forward(self, x):
        if self.training and self.how == "late":
            self.late = x.mean()
        elif self.training and self.how in ("teacher", "data"):
            (self.teacher.data if self.how == "data" else self.teacher).add_(1)
        elif self.training:
            self.register_buffer("calls", getattr(self, "calls", torch.zeros(())) + 1, persistent=False)
            self.least.fill_(0.37 * self.calls)
        return super().forward(x)


def transposed():
    model = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 4))
    model[1].weight = nn.Parameter(model[0].weight.t())
    return model


def frozen():
    model = Plain().model()
    model[0].requires_grad_(False)
    return model


MODELS = {
    "plain": lambda: Plain().model(),
    "tied": Tied,
    "tied_storage": lambda: Tied(by_storage=True),
    "frozen": frozen,
    "idle": Idle,
    "strided": Strided,
    "moving": lambda: Moving(4, 3),
    "compiled": lambda: torch.compile(Plain().model(), backend="eager"),
    "compiled_part": lambda: nn.Sequential(torch.compile(nn.Linear(4, 3), backend="eager")),
    "parallel": lambda: nn.DataParallel(Plain().model()),
    "bf16": lambda: Cast(torch.bfloat16),
    "float64": lambda: Cast(torch.float64),
    "mixed": lambda: Cast(torch.float32, torch.float64, torch.float32),
    "buffers": Buffers,
    "batchnorm": lambda: nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3)),
    "transposed": transposed,
    **{how: lambda how=how: Sneaky(how) for how in ("late", "teacher", "data", "scratch")},
    "matrix": lambda: nn.Linear(4, 3, bias=False),
}


class Odd(Plain):
    """`broken` clients hold a NaN."""

    def __init__(self, kind: str = "plain", broken: tuple[str, ...] = (), **plain):
        super().__init__(**plain)
        self.kind, self.broken = kind, broken

    def model(self):
        return MODELS[self.kind]()

    def clients(self):
        clients = super().clients()
        for client in self.broken:
            clients[client].tensors[0][0, 0] = torch.nan
        return clients


class Validated(Plain):
    def validation_data(self, client):
        return TensorDataset(*make_data(100 + int(client[1:]), 7 + int(client[1:])))

    def test_data(self):
        return {f"t{i:02}": TensorDataset(*make_data(200 + i, 3 + i)) for i in range(20)}

    def metrics(self):
        return super().metrics() | {"recall": Recall()}


class Recall:
    """Of class 0. No mean over examples gives it."""

    def stats(self, output, target):
        return torch.stack([((output.argmax(1) == 0) & (target == 0)).sum(), (target == 0).sum()])

    def compute(self, total):
        return total[0] / total[1]


class Raising(Plain):
    def __init__(self, where: str):
        super().__init__()
        self.where = where

    def clients(self):
        if self.where == "clients":
            raise KeyError("no such shard")
        if self.where == "file":
            open(os.path.join("no", "such.csv")).close()
        return super().clients()

    def loss(self, output, target):
        if self.where == "loss" and len(target) == 9:
            raise ZeroDivisionError("nine is unlucky")
        return super().loss(output, target)

    def metrics(self):
        return {"loss": super().metrics()["accuracy"]} if self.where == "metrics" else {}


class Targetless(Plain):
    """Self-supervised, and with a default that JSON cannot hold."""

    def __init__(self, cap: float = float("inf")):
        super().__init__()
        self.cap = cap

    def forward(self, model, batch):
        return model(batch[0]), None

    def loss(self, output, target):
        return output.square().mean().clamp(max=self.cap)

    def metrics(self):
        return {}


class Light(Plain):
    def count(self, target):
        return 0.01 * len(target)


class OnBase(Odd):
    frozen_base = True
