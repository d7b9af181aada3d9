"""The models, data and settings that every contender shares. Needs only torch and numpy."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

CLIENTS, COHORT, EXAMPLES, BATCH, LR = 1000, 100, 60, 20, 0.05
_FEATURES, _CLASSES, _BLOCK = 99, 10, 1_000_000


def _seeded(model: nn.Sequential) -> nn.Module:
    """Always the same weights, so that contenders' accuracies can be compared early on."""
    random = torch.Generator().manual_seed(0)
    for layer in model:
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu", generator=random)
            nn.init.zeros_(layer.bias)
    return model


def lenet() -> nn.Module:
    model = nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(6, 16, 5), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )
    return _seeded(model)


def mlp(*widths: int) -> nn.Module:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return _seeded(nn.Sequential(*layers[:-1]))


class Network(NamedTuple):
    build: Callable[[], nn.Module]
    #: Makes its inputs of the images.
    inputs: Callable[[Tensor], Tensor]


#: Those of many clients, by workload.
NETWORKS = {
    "many": Network(lenet, lambda images: images),
    "small": Network(partial(mlp, 49, 64, 10), lambda images: nn.functional.avg_pool2d(images, 4).flatten(1)),
    "wide": Network(partial(mlp, 784, 4096, 2048, 10), lambda images: images.flatten(1)),
}


def fashion(data: Path, part: str, network: str = "many") -> tuple[Tensor, Tensor]:
    """Ready tensors, mapped from the files that `prepare.py` wrote."""
    x, y = (torch.from_numpy(np.load(data / f"{part}-{name}.npy", mmap_mode="c")) for name in "xy")
    return NETWORKS[network].inputs(x), y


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
def accuracy(model: nn.Module, data: Path, network: str = "many") -> float:
    device = next(model.parameters()).device
    x, y = fashion(data, "test", network)
    return (torch.cat([model(part.to(device)).argmax(1) for part in x.split(256)]).cpu() == y).float().mean().item()


def arrays_of(model: nn.Module) -> list[np.ndarray]:
    return [parameter.detach().cpu().numpy() for parameter in model.parameters()]


@torch.no_grad()
def load(model: nn.Module, arrays: Iterable[np.ndarray]) -> None:
    for parameter, array in zip(model.parameters(), arrays, strict=True):
        parameter.copy_(torch.from_numpy(array))
