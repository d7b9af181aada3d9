"""The time of a step of DP-SGD, for fedloom and for Opacus, in turns on one thread.

python benchmarks/speed/dpsgd.py [--turns 5] [MODEL ...]
"""

import argparse
import logging
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import isolation
import torch
from opacus import PrivacyEngine
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import fedloom

BATCH = 128
ROUNDS = 2
CLIP, NOISE, RATE = 1.0, 1.0, 0.5


class Words(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(8000, 64)
        self.block = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))
        self.head = nn.Linear(64, 10)

    def forward(self, ids: Tensor) -> Tensor:
        vectors = self.words(ids)
        return self.head((vectors + self.block(vectors)).mean(1))


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10))


def cnn() -> nn.Module:
    features = [nn.Conv2d(3, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.ReLU(), nn.MaxPool2d(2)]
    features += [nn.Conv2d(16, 64, 3, stride=2), nn.ReLU(), nn.Conv2d(64, 128, 3, stride=2), nn.ReLU()]
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(128 * 9, 10))


def around_centres(labels: Tensor, *shape: int) -> Tensor:
    return 0.2 * torch.randn(10, *shape)[labels] + torch.randn(len(labels), *shape)


def sentences(labels: Tensor) -> Tensor:
    ids = torch.randint(8000, (len(labels), 32))
    ids[:, :2] = labels[:, None]
    return ids


class Workload(NamedTuple):
    model: Callable[[], nn.Module]
    inputs: Callable[[Tensor], Tensor]
    #: In a round.
    steps: int
    #: Opacus's values of `grad_sample_mode` that are timed.
    modes: tuple[str, ...]


WORKLOADS = {
    "mlp": Workload(mlp, lambda labels: around_centres(labels, 256), 50, ("ghost",)),
    "cnn": Workload(cnn, lambda labels: around_centres(labels, 3, 32, 32), 8, ("ghost", "hooks")),
    "words": Workload(Words, sentences, 16, ("ghost",)),
}


class Made(fedloom.Task):
    """Made-up examples, of which a round takes one epoch."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        torch.manual_seed(0)
        labels = torch.randint(10, (BATCH * workload.steps + 1000,))
        inputs = workload.inputs(labels)
        self.training = TensorDataset(inputs[1000:], labels[1000:])
        self.held_out = inputs[:1000], labels[:1000]

    def model(self) -> nn.Module:
        torch.manual_seed(1)
        return self.workload.model()

    def clients(self) -> dict[str, TensorDataset]:
        return {"all": self.training}

    @torch.no_grad()
    def accuracy(self, model: nn.Module) -> float:
        inputs, labels = self.held_out
        return float((model.eval()(inputs).argmax(1) == labels).float().mean())


def by_fedloom(task: Made) -> tuple[float, float]:
    """The last round's seconds, with its ledger, its accounting and its averaging; and the accuracy."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FEDLOOM_STATE"] = f"{folder}/state"
        job = {"task": task, "out": f"{folder}/run", "rounds": ROUNDS, "eval": {"every": 0}}
        job |= {"privacy": {"unit": "example", "clip": CLIP, "noise": NOISE, "delta": 1e-5}}
        job |= {"client": {"optimizer": {"name": "sgd", "lr": RATE}, "batch_size": BATCH}}
        run = fedloom.run(job | {"cluster": {"workers": 0, "threads": 1, "device": "cpu"}})
        return run.history[-1]["seconds"], task.accuracy(run.model)


def by_opacus(task: Made, mode: str) -> tuple[float, float]:
    """Its batches are cut from the tensors, which is quicker than its own loader. It computes no ε."""
    module = task.model()
    torch.seed()  # its batches and its noise differ from turn to turn, as fedloom's do
    loss = nn.CrossEntropyLoss()
    model, optimizer, *others = PrivacyEngine().make_private(
        module=module,
        optimizer=torch.optim.SGD(module.parameters(), RATE),
        criterion=loss,
        data_loader=DataLoader(task.training, BATCH),
        noise_multiplier=NOISE,
        max_grad_norm=CLIP,
        grad_sample_mode=mode,
    )
    if mode == "ghost":
        loss = others[0]
    for _ in range(ROUNDS):
        start = time.perf_counter()
        for _ in range(task.workload.steps):
            inputs, labels = task.training[torch.rand(len(task.training)) < 1 / task.workload.steps]
            optimizer.zero_grad()
            loss(model(inputs), labels).backward()
            optimizer.step()
    return time.perf_counter() - start, task.accuracy(model)


def compare(name: str, turns: int) -> None:
    task = Made(WORKLOADS[name])
    contenders = {"fedloom": by_fedloom} | {
        f"Opacus, {mode}": partial(by_opacus, mode=mode) for mode in task.workload.modes
    }
    results = [[contender(task) for contender in contenders.values()] for _ in range(turns)]
    for place, contender in enumerate(contenders):
        step = statistics.median(turn[place][0] for turn in results) / task.workload.steps
        accuracy = statistics.median(turn[place][1] for turn in results)
        ratio = statistics.median(turn[place][0] / turn[0][0] for turn in results)
        print(f"{name}, {contender}: {1000 * step:.1f} ms a step, {ratio:.2f} of fedloom's, accuracy {accuracy:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(WORKLOADS))
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    isolation.enter()
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")  # Opacus warns that its noise is not cryptographic
    for name in options.models or WORKLOADS:
        compare(name, options.turns)
