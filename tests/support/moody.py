"""A task for sweeps, whose points fail, wait, or would trouble the next point in their process."""

import functools
import os
import signal
import time
from pathlib import Path

import torch
from torch.utils.data import TensorDataset

from support.tasks import Plain

if imports := os.environ.get("MOODY_IMPORTS"):
    with open(imports, "a") as file:
        file.write("imported\n")


@functools.cache
def drawn():
    """Under whichever seed its process first calls it."""
    return TensorDataset(torch.randn(12, 4), torch.randint(3, (12,)))


class Moody(Plain):
    def __init__(self, mood: str = "calm", gate: str = "", data: Path | None = None):
        super().__init__()
        self.mood, self.gate, self.data, self.steps = mood, gate, data, 0

    def clients(self):
        if self.data:
            self.data.read_bytes()
        return super().clients() | {"drawn": drawn()}

    def forward(self, model, batch):
        self.steps += model.training
        if self.mood == "raises":
            raise RuntimeError("out of sorts")
        if self.mood == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.gate and self.steps > 10:
            Path(f"{self.gate}.{os.getpid()}").touch()
            while os.path.exists(self.gate):
                time.sleep(0.02)
        return super().forward(model, batch)
