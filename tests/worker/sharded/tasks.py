"""Tasks that are hard on a worker of several ranks."""

import copy
import gc
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import TensorDataset

import fedloom


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def make_data(seed, size):
    """Sequences of three steps. A label of -100 does not count, so examples weigh differently."""
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(size, 3, 4, generator=generator) + 0.2 * seed
    labels = inputs[..., :3].argmax(-1)
    labels[:, 1:][torch.rand(size, 2, generator=generator) < 0.4] = -100
    return TensorDataset(inputs, labels)


class Oddities(nn.Module):
    """It has no forward(). Some layers have fewer rows than there are ranks."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 2, (3, 1), padding="same").to(memory_format=torch.channels_last)
        self.layers = nn.Sequential(nn.Linear(4, 7), nn.ReLU(inplace=True), nn.Linear(7, 5), nn.Linear(5, 5))
        self.layers[2].requires_grad_(False)
        self.lstm = nn.LSTM(5, 5, batch_first=True)
        self.tied = nn.Linear(5, 5)
        self.tied.weight = self.layers[3].weight
        self.gate, self.unused = nn.Linear(5, 1), nn.Linear(2, 2)
        self.head = nn.Linear(5, 3).double()
        self.scale = nn.Parameter(torch.tensor(1.5))

    def scores(self, x):
        x = self.conv(x.view(-1, 3, 2, 2).permute(0, 2, 1, 3)).permute(0, 2, 1, 3).flatten(2)
        x = self.tied(self.lstm(self.layers(x))[0])
        return self.head((self.scale * x * self.gate(x).sigmoid()).double()).float()


class Hits:
    def stats(self, output, target):
        return torch.stack([(output.argmax(-1) == target).sum(), (target >= 0).sum()])

    def compute(self, total):
        return total[0] / total[1]


class Odd(fedloom.Task):
    def model(self):
        return Oddities()

    def clients(self):
        return {f"c{seed}": make_data(seed, size) for seed, size in enumerate((9, 6, 1))}

    def test_data(self):
        return make_data(7, 5)

    def start(self, model):
        self.teachers = {"first": copy.deepcopy(model).requires_grad_(False)}

    def forward(self, model, batch):
        inputs, labels = batch
        with torch.no_grad():  # how often the teacher runs depends on the rank's own examples
            hints = [self.teachers["first"].scores(x[None])[0] if x.sum() > 0 else torch.zeros(3, 3) for x in inputs]
        return model.scores(inputs) - torch.stack(hints) / 2, labels

    def loss(self, output, target):
        return nn.functional.cross_entropy(output.flatten(0, 1), target.flatten())

    def count(self, target):
        return (target >= 0).sum()

    def metrics(self):
        return {"accuracy": Hits()}


class Weighted(Odd):
    """Its `count` is not what its loss is a mean over."""

    def loss(self, output, target):
        return nn.functional.cross_entropy(output.flatten(0, 1), target.flatten(), torch.tensor([0.2, 1.0, 5.0]))


class Deep(Odd):
    """Sixteen frozen layers, which a kept copy shares. Writes the share of their bytes that rank 1 holds."""

    frozen_base = True

    def __init__(self, report: Path):
        self.report = report

    def model(self):
        frozen = [nn.Linear(256, 256).requires_grad_(False) for _ in range(16)]
        return nn.Sequential(nn.Linear(4, 256), *frozen, nn.Linear(256, 3))

    def start(self, model):
        self.kept = copy.deepcopy(model, {id(p): p for p in model.parameters() if not p.requires_grad})

    def forward(self, model, batch):
        # With these hooks, what autograd keeps for the backward pass is a Python object too.
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), lambda x: x):
            output = model(batch[0])
        if rank() == 1 and not self.report.exists():
            gc.collect()
            storages = [x.untyped_storage() for x in gc.get_objects() if type(x) in (torch.Tensor, nn.Parameter)]
            held = sum({storage.data_ptr(): storage.nbytes() for storage in storages if storage.data_ptr()}.values())
            self.report.write_text(str(held / (16 * 256 * 256 * 4)))
        return output, batch[1]


class Troubled(Odd):
    """At its fourth batch, the last rank has the `trouble`. "wait" holds it for as long as the file `waiting` exists,
    which it writes its process id to, once in a run."""

    def __init__(self, trouble: str | None = None):
        self.trouble, self.batches = trouble, 0

    def forward(self, model, batch):
        self.batches += 1
        if self.batches == 4 and self.trouble and rank() == dist.get_world_size() - 1:
            if self.trouble == "error":
                raise KeyError("a broken example")
            if self.trouble == "path":
                model.layers(batch[0])
            if self.trouble == "wait" and not Path("waited").exists():
                Path("waited").write_text(str(os.getpid()))
                os.link("waited", "waiting")
                while Path("waiting").exists():
                    time.sleep(0.01)
        return super().forward(model, batch)


class OwnStep(fedloom.Algorithm):
    def step(self, client, batch):
        super().step(client, batch)


class HalfStep(fedloom.Algorithm):
    def update(self, server, updates):
        updates["parameters"].div_(2)
        super().update(server, updates)


class Backwards(fedloom.Algorithm):
    """It keeps its batches, and hands them on in lists of its own."""

    @fedloom.sliceable
    def train(self, client):
        for inputs, labels in reversed(list(client.batches())):
            self.step(client, [inputs, labels])
