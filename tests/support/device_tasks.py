"""Tasks for the tests of devices, loaders and launchers."""

import os
import random
import socket
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset

from support.tasks import Fragile, Plain, make_data


class Held(Fragile):
    """Training stands still once as many rounds are done as the file `gate`/hold says. See `support.gate`."""

    def __init__(self, gate: Path):
        super().__init__()
        self.gate = gate

    def forward(self, model, batch):
        while model.training and self._held():
            (self.gate / f"{os.getpid()}@{socket.gethostname()}").touch()
            time.sleep(0.02)
        return super().forward(model, batch)

    def _held(self):
        try:
            rounds, metrics = (self.gate / "hold").read_text().split(" ", 1)
            return Path(metrics).read_text().count("\n") > int(rounds)
        except FileNotFoundError:
            return False


class Watched(Plain):
    """Its metrics tell how each step was computed."""

    def metrics(self):
        return {
            "bytes": lambda output, target, model: float(output.itemsize),
            "eps": lambda output, target, model: torch.finfo(output.dtype).eps,
            "on_gpu": lambda output, target, model: float(output.is_cuda),
        }


class Steep(Plain):
    """Its loss times `factor` overflows fp16 at the first loss scale, or underflows without one."""

    def __init__(self, factor: float):
        super().__init__()
        self.factor = factor

    def loss(self, output, target):
        return super().loss(output, target) * self.factor


class Greedy(Plain):
    def forward(self, model, batch):
        if model.training and len(batch[1]) == 9:
            torch.empty(1 << 50, device=batch[0].device)
        return super().forward(model, batch)


class Unordered(Plain):
    """Uses an operation that has no deterministic kernel on any device."""

    def forward(self, model, batch):
        one = batch[0].new_ones(1)
        one.clone().put_(one.long() * 0, one)
        return super().forward(model, batch)


class _Standardized(Dataset):
    """Sums enough numbers for torch to use all its threads."""

    def __init__(self, client):
        self.inputs, self.labels = make_data(client, 6)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.inputs[index] + torch.randn(200_000).sum() / 400, self.labels[index]


class Standardized(Plain):
    def clients(self):
        return {f"c{i}": _Standardized(i) for i in range(2)}


class _Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolve = nn.Conv1d(4, 64, 3, padding=1)
        self.attend = nn.TransformerEncoderLayer(64, 1, 64, batch_first=True)
        self.classify = nn.Linear(64, 3)

    def forward(self, x):
        return self.classify(self.attend(self.convolve(x).transpose(1, 2)).mean(1))


class Attending(Plain):
    """Few long sequences, for which fused attention splits the keys and adds their gradients in any order."""

    def model(self):
        return _Attending()

    def clients(self):
        return {f"c{i}": TensorDataset(torch.randn(4, 4, 2048), torch.randint(3, (4,))) for i in range(3)}

    def test_data(self):
        return None


class _Scaled(nn.Module):
    """Writes in place to a buffer that every client finds anew."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, x):
        return x + 0.01 * self.calls.add_(1)


class Replayable(Fragile):
    """Fragile, as a CUDA graph can replay it, unless `flaw` names something that none can."""

    def __init__(self, flaw: str = ""):
        super().__init__()
        self.flaw = flaw

    def model(self):
        model = super().model()
        if self.flaw != "assigns":
            model[4] = _Scaled()
        return model

    def forward(self, model, batch):
        if model.training and self.flaw == "draws":
            batch[0] += random.random()
        if model.training and self.flaw == "waits":
            batch[0] /= batch[0].max().item()
        return super().forward(model, batch)


class Traced(Plain):
    """Its metric is the share of examples that went through a compiled model."""

    class Model(nn.Linear):
        def forward(self, x):
            return super().forward(nn.functional.dropout(x, 0.2, self.training)), torch.compiler.is_compiling()

    def model(self):
        return self.Model(4, 3)

    def loss(self, output, target):
        return super().loss(output[0], target)

    def metrics(self):
        return {"compiled": lambda output, target, model: float(output[1])}


class Overlapping(Plain):
    """No evaluation ends before a worker has begun to train, or while the file `folder`/hold is there."""

    def __init__(self, folder: Path, raises: bool = False):
        super().__init__()
        self.sign, self.hold, self.raises = folder / "training", folder / "hold", raises

    def forward(self, model, batch):
        if model.training:
            self.sign.touch()
            assert not self.raises, "a planned error"
        while not self.sign.exists() or (self.hold.exists() and not model.training):
            time.sleep(0.02)
        return super().forward(model, batch)
