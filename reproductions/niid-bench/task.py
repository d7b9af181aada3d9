"""The network and the splits of NIID-Bench (Li et al. 2022), as Flower's baseline sets them up."""

from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import nn

from fedloom.datasets.partition import Partition
from fedloom.datasets.subsets import Subsets
from fedloom.tasks.mnist import FashionMnist

CLIENTS = CLASSES = 10
Split = Literal["iid", "dirichlet", "1-label", "2-labels", "3-labels"]


def dirichlet_owners(labels, random):
    """Each class is shared out by Dir(0.5), among the clients that have less than a tenth of the data so far."""
    owners = np.full(len(labels), -1)
    for label in range(CLASSES):
        rows = random.permutation(np.flatnonzero(labels == label))
        hungry = [client for client in range(CLIENTS) if (owners == client).sum() * CLIENTS < len(labels)]
        owners[rows] = random.choice(hungry, len(rows), p=random.dirichlet([0.5] * len(hungry)))
    return owners


def label_owners(labels, random, count):
    """Client k has the class k and `count` - 1 others. Those who have a class get equal parts of it."""
    has = [{k, *(k + 1 + random.permutation(CLASSES - 1)[: count - 1]) % CLASSES} for k in range(CLIENTS)]
    owners = np.full(len(labels), -1)
    for label in range(CLASSES):
        rows = random.permutation(np.flatnonzero(labels == label))
        owners[rows] = np.resize([client for client in range(CLIENTS) if label in has[client]], len(rows))
    return owners


class NiidBench(FashionMnist):
    """MNIST's files have the same names, so `data` may hold those too."""

    def __init__(self, split: Split, data: Path | None = None):
        super().__init__(data, Partition(name="iid", clients=CLIENTS))
        self.split, self.seed = split, torch.initial_seed()  # the job's

    def model(self):
        # Pooling before the ReLU gives the same values, and is quicker.
        first, second = ((nn.Conv2d(*channels, 5), nn.MaxPool2d(2), nn.ReLU()) for channels in ((1, 6), (6, 16)))
        head = (nn.Linear(256, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, CLASSES))
        return nn.Sequential(*first, *second, nn.Flatten(), *head).to(memory_format=torch.channels_last)

    def clients(self):
        if self.split == "iid":
            return super().clients()
        images, random = self._read(self.train_prefix), np.random.default_rng(self.seed)
        labels = images.tensors[1].numpy()
        if self.split == "dirichlet":
            owners = dirichlet_owners(labels, random)
        else:
            owners = label_owners(labels, random, int(self.split[0]))
        return Subsets(images, {str(client): np.flatnonzero(owners == client) for client in range(CLIENTS)})
