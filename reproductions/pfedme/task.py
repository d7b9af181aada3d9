"""The split, the model and the two personal methods of Dinh, Tran and Nguyen (2020), on MNIST."""

from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedloom
from fedloom.tasks.mnist import Mnist

CLIENTS, CLASSES, PARTS = 20, 10, 4


def part_sizes(class_sizes):
    """Each class is cut in four, at the authors' own random numbers. First come all classes' first parts."""
    random = np.random.RandomState(1)
    sizes = np.zeros((PARTS, CLASSES), int)
    for label, left in enumerate(class_sizes):
        for part in range(PARTS - 1):
            sizes[part, label] = random.randint(left // (PARTS + 1), left // 2)
            left -= sizes[part, label]
        sizes[-1, label] = left
    return iter(sizes.flatten())


class TwoDigits(Mnist):
    """Client k has the digits k and k + 1, and is tested on a quarter of its images."""

    def __init__(self, data: Path | None = None):
        super().__init__(data)

    def model(self):
        return nn.Sequential(nn.Flatten(), nn.Linear(784, CLASSES))

    @cached_property
    def parts(self):
        both = self.read(train=True).tensors, self.read(train=False).tensors
        images, labels = map(torch.cat, zip(*both, strict=True))
        images = (images - images.mean(0)) / (images.std(0, correction=0) + 0.001)
        sizes = part_sizes(labels.bincount().tolist())
        random = np.random.default_rng(1)
        training, test = {}, {}
        for client in range(CLIENTS):
            # As in the code of the paper's time, each part begins at the start of its class. So clients share images.
            own = [np.flatnonzero(labels == (client + step) % CLASSES)[: next(sizes)] for step in (0, 1)]
            rows = random.permutation(np.concatenate(own))
            for data, chosen in zip((training, test), np.split(rows, [int(0.75 * len(rows))]), strict=True):
                data[str(client)] = TensorDataset(images[chosen], labels[chosen])
        return training, test

    def clients(self):
        return self.parts[0]

    def test_data(self):
        return self.parts[1]

    def make_sampler(self, data):
        return range(len(data))


class PFedMe(fedloom.Algorithm):
    """For each batch, the personal model takes a few steps near the local one, which then moves towards it."""

    keeps_client_state = True

    def __init__(self, pull: float = 15, personal_lr: float = 0.1, inner_steps: int = 5, decay: float = 0.001):
        self.pull, self.personal_lr, self.inner_steps, self.decay = pull, personal_lr, inner_steps, decay

    def train(self, client):
        local = client.message["parameters"].clone()
        pairs = list(zip(client.model.parameters, self.layout.split(local), strict=True))
        for batch in client.batches():
            for _ in range(self.inner_steps):
                client.backward(batch)
                for personal, near in pairs:
                    slope = personal.grad.add_(personal.data, alpha=self.pull + self.decay).sub_(near, alpha=self.pull)
                    personal.data.sub_(slope, alpha=self.personal_lr)
            for personal, near in pairs:
                near.lerp_(personal.data, self.pull * client.lr)
        client.state |= client.model.weights()
        client.model.load({"parameters": local})

    def personalize(self, model, state):
        model.load(state)


class PerFedAvg(fedloom.Algorithm):
    """First-order MAML. Each second gradient, taken a step ahead, moves the model from before that step."""

    def __init__(self, outer_lr: float = 0.001, steps_back: bool = True):
        """The authors' code has stepped back only since 2021. Before, it kept both steps."""
        self.outer_lr, self.steps_back = outer_lr, steps_back

    def step(self, client, batch):
        if client.steps % 2:
            client.scratch["before"] = client.model.weights()
            super().step(client, batch)
            return
        client.backward(batch)
        if self.steps_back:
            client.model.load(client.scratch["before"])
        for parameter in client.model.parameters:
            parameter.data.sub_(parameter.grad, alpha=self.outer_lr)
