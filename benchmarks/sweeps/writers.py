"""FEMNIST's digits with a small model, for the sweeps on privacy and on buffered rounds."""

import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedloom
from fedloom.tasks.classifier import accuracy
from fedloom.tasks.femnist import Femnist
from fedloom.tasks.models import dense


def joined(parts):
    return TensorDataset(*map(torch.cat, zip(*(part.tensors for part in parts), strict=True)))


def halved(images):
    pixels, labels = images.tensors
    return TensorDataset(nn.functional.avg_pool2d(pixels, 2).flatten(1), labels)


class Writers(fedloom.Task):
    """Pictures of 14 by 14 pixels. Each writer is a client, unless they are dealt out to `clients`.

    With `tuning`, a tenth of each writer's training pictures is held out, and takes the place of the test data.
    """

    def __init__(self, data: Path, hidden: list[int] | None = None, clients: int | None = None, tuning: bool = False):
        source, self.hidden, self.parts = Femnist(data, only_digits=True), hidden or [], clients
        self.train = {name: halved(images) for name, images in source.clients().items()}
        self.test = {name: halved(images) for name, images in source.test_data().items()}
        if tuning:
            held = {name: torch.arange(len(data)) % 10 == 9 for name, data in self.train.items()}
            self.test = {name: TensorDataset(*data[held[name]]) for name, data in self.train.items()}
            self.train = {name: TensorDataset(*data[~held[name]]) for name, data in self.train.items()}

    def dealt(self, writers):
        names = list(self.train)
        hands = [names[at :: self.parts] for at in range(self.parts)]
        return {str(at): joined(writers[name] for name in hand if name in writers) for at, hand in enumerate(hands)}

    def model(self):
        return nn.Sequential(*dense([14 * 14, *self.hidden, 10]))

    def clients(self):
        return self.dealt(self.train) if self.parts else self.train

    def test_data(self):
        return joined(self.test.values())

    def metrics(self):
        return {"accuracy": accuracy}


class Sites(Writers):
    """Four sites, with test data of their own. With `skewed`, the last has all eights and nines, and nothing else.

    With `site`, a worker holds that one alone, and sleeps so that a step takes `step_seconds`.
    """

    def __init__(
        self, data: Path, tuning: bool = False, skewed: bool = False, site: int | None = None, step_seconds: float = 0
    ):
        super().__init__(data, hidden=[64], clients=4, tuning=tuning)
        self.skewed, self.site, self.step_seconds, self.next_step = skewed, site, step_seconds, 0.0

    def dealt(self, writers):
        if not self.skewed:
            return super().dealt(writers)
        x, y = joined(writers.values()).tensors
        home = torch.where(y >= 8, 3, torch.arange(len(y)) % 3)
        return {str(at): TensorDataset(x[home == at], y[home == at]) for at in range(4)}

    def clients(self):
        return {name: data for name, data in super().clients().items() if self.site in (None, int(name))}

    def test_data(self):
        return self.dealt(self.test)

    def loss(self, output, target):
        if self.step_seconds and torch.is_grad_enabled():
            self.next_step = max(self.next_step + self.step_seconds, time.monotonic())
            time.sleep(max(0, self.next_step - time.monotonic()))
        return super().loss(output, target)
