"""The network and the splits of NIID-Bench (Li et al. 2022), as Flower's baseline sets them up."""

from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import nn

import fedloom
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
        images, random = self.read(train=True), np.random.default_rng(self.seed)
        labels = images.tensors[1].numpy()
        if self.split == "dirichlet":
            owners = dirichlet_owners(labels, random)
        else:
            owners = label_owners(labels, random, int(self.split[0]))
        return Subsets(images, {str(client): np.flatnonzero(owners == client) for client in range(CLIENTS)})


class FlowerScaffold(fedloom.Algorithm):
    """SCAFFOLD as Flower's baseline has it. Each line's `correction_gap` tells how far ours would be from it."""

    keeps_client_state = True

    def uploads(self):
        size = self.layout.sizes["parameters"]
        compared = {name: fedloom.Upload(size, "each") for name in ("shortcut", "mean gradient")}
        return super().uploads() | {"change": fedloom.Upload(size)} | compared

    def start(self, server):
        super().start(server)
        server.state["variate"] = server.state["parameters"].clone()

    def broadcast(self, server):
        return super().broadcast(server) | {"variate": server.state["variate"]}

    def train(self, client):
        own = client.state.setdefault("variate", client.message["parameters"].clone())
        shifts = self.layout.split(client.message["variate"] - own)
        client.scratch["gradients"] = torch.zeros_like(own)
        sums = self.layout.split(client.scratch["gradients"])
        for batch in client.batches():
            self.step(client, batch)
            for parameter, shift, total in zip(client.model.parameters, shifts, sums, strict=True):
                total += parameter.grad
                parameter.detach().add_(shift, alpha=-client.lr)  # outside the momentum

    def upload(self, client):
        upload = super().upload(client)
        change = upload["parameters"] / (client.lr * client.steps) - client.message["variate"]
        client.state["variate"] = client.state["variate"] + change
        compared = {"shortcut": client.state["variate"], "mean gradient": client.scratch["gradients"] / client.steps}
        return upload | {"change": change} | compared

    def update(self, server, updates):
        super().update(server, updates)
        server.state["variate"] += updates["change"]
        theirs = corrections(updates.clients, "shortcut")
        # Inside the momentum, a correction takes effect 1 / (1 - momentum) times over.
        ours = corrections(updates.clients, "mean gradient") / (1 - self.job.client.optimizer.options["momentum"])
        server.log["correction_gap"] = float((ours - theirs).norm() / theirs.norm())


def corrections(clients, name):
    """The mean variate less each client's own."""
    variates = torch.stack([client.tensors[name] for client in clients])
    return torch.tensor([client.weight for client in clients]) @ variates - variates
