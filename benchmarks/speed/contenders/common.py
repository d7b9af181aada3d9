"""The models, data and settings that every contender shares. Needs only torch and numpy."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

CLIENTS, COHORT, EXAMPLES, BATCH, LR = 1000, 100, 60, 20, 0.05
_FEATURES, _CLASSES, _BLOCK = 99, 10, 1_000_000


def lenet() -> nn.Module:
    """LeNet-5, always with the same weights, so that contenders' accuracies can be compared early on."""
    model = nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(6, 16, 5), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )
    random = torch.Generator().manual_seed(0)
    for layer in model:
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu", generator=random)
            nn.init.zeros_(layer.bias)
    return model.to(memory_format=torch.channels_last)


def fashion(data: Path, part: str) -> tuple[Tensor, Tensor]:
    """Ready tensors, mapped from the files that `prepare.py` wrote."""
    x, y = (torch.from_numpy(np.load(data / f"{part}-{name}.npy", mmap_mode="c")) for name in "xy")
    return x, y


def share(x: Tensor, y: Tensor, client: int) -> tuple[Tensor, Tensor]:
    rows = slice(client * EXAMPLES, (client + 1) * EXAMPLES)
    return x[rows], y[rows]


class Ballasted(nn.Module):
    """A linear layer of 1,000 parameters. The others are sent and averaged, but take no time to train."""

    def __init__(self, parameters: int) -> None:
        super().__init__()
        self.head = nn.Linear(_FEATURES, _CLASSES)
        for tensor in self.head.parameters():
            nn.init.zeros_(tensor)
        sizes = (min(_BLOCK, left) for left in range(parameters - (_FEATURES + 1) * _CLASSES, 0, -_BLOCK))
        self.ballast = nn.ParameterList(torch.full((size,), 0.5) for size in sizes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(x)


def one_batch(client: int) -> tuple[Tensor, Tensor]:
    """All the data that a client of `Ballasted` has."""
    x = torch.randn(BATCH, _FEATURES, generator=torch.Generator().manual_seed(client))
    return x, x[:, :_CLASSES].argmax(1)


def train(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """An epoch of SGD, for contenders that leave the loop to their user. Gives the last batch's loss."""
    optimizer = torch.optim.SGD(model.parameters(), lr=LR)
    for rows in torch.randperm(len(y)).split(BATCH):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x[rows]), y[rows])
        loss.backward()
        optimizer.step()
    return loss.detach()


@torch.no_grad()
def accuracy(model: nn.Module, data: Path) -> float:
    device = next(model.parameters()).device
    x, y = fashion(data, "test")
    return (torch.cat([model(part.to(device)).argmax(1) for part in x.split(256)]).cpu() == y).float().mean().item()


def arrays_of(model: nn.Module) -> list[np.ndarray]:
    return [parameter.detach().cpu().numpy() for parameter in model.parameters()]


@torch.no_grad()
def load(model: nn.Module, arrays: Iterable[np.ndarray]) -> None:
    for parameter, array in zip(model.parameters(), arrays, strict=True):
        parameter.copy_(torch.from_numpy(array))
