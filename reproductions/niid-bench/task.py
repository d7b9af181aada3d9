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


def iid_owners(labels, random):
    owners = np.empty(len(labels), int)
    owners[random.choice(len(labels), len(labels), replace=False)] = np.arange(len(labels)) * CLIENTS // len(labels)
    return owners


def dirichlet_owners(labels, random):
    """Each class is shared out by Dir(0.5), among the clients that have less than a tenth of the data so far."""
    owners = np.full(len(labels), -1)
    for label in range(CLASSES):
        rows = random.permutation(np.flatnonzero(labels == label))
        hungry = np.bincount(owners[owners >= 0], minlength=CLIENTS) * CLIENTS < len(labels)
        shares = random.dirichlet([0.5] * CLIENTS) * hungry
        ends = ((shares / shares.sum()).cumsum() * len(rows)).astype(int)
        owners[rows] = np.searchsorted(ends[:-1], np.arange(len(rows)), side="right")
    return owners


def label_owners(labels, random, count):
    """Client k has the class k and `count` - 1 others. Those who have a class get equal parts of it."""
    has = [{client} for client in range(CLIENTS)]
    for classes in has:
        while len(classes) < count:
            classes.add(random.integers(CLASSES))
    owners = np.full(len(labels), -1)
    for label in range(CLASSES):
        rows = random.permutation(np.flatnonzero(labels == label))
        holders = [client for client in range(CLIENTS) if label in has[client]]
        owners[rows] = np.sort(np.resize(holders, len(rows)))
    return owners


class NiidBench(FashionMnist):
    """Flower draws its splits from the seed 42 in every run, and that `split_seed` gives each client the same images.

    MNIST's files have the same names, so `data` may hold those too.
    """

    def __init__(self, split: Split, data: Path | None = None, split_seed: int = 42):
        super().__init__(data, Partition(name="iid", clients=CLIENTS))
        self.split, self.split_seed = split, split_seed

    def model(self):
        # Pooling before the ReLU gives the same values, and is quicker.
        first, second = ((nn.Conv2d(*channels, 5), nn.MaxPool2d(2), nn.ReLU()) for channels in ((1, 6), (6, 16)))
        head = (nn.Linear(256, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, CLASSES))
        return nn.Sequential(*first, *second, nn.Flatten(), *head).to(memory_format=torch.channels_last)

    def clients(self):
        images = self.read(train=True)
        labels = images.tensors[1].numpy()
        random = np.random.default_rng(self.split_seed)
        if self.split == "iid":
            owners = iid_owners(labels, random)
        elif self.split == "dirichlet":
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
