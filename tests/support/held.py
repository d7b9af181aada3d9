"""A job that a test can steer from outside a container: see `HELD` in `support.docker`."""

import time
from pathlib import Path

import torch
from tasks import Fragile  # beside this file, wherever it is copied to
from torch import nn

import fedloom

#: A test makes it inside a worker's container. The worker then takes more memory than the container may have.
GREED = Path("/tmp/greed")


class Wide(Fragile):
    """Its model is too large to travel inside the control messages, and has no BatchNorm, which privacy refuses."""

    def __init__(self):
        super().__init__(clients=6)

    def model(self):
        return nn.Sequential(nn.Linear(4, 4096), nn.ReLU(), nn.Dropout(0.2), nn.Linear(4096, 3))


class Held(fedloom.Algorithm):
    """FedAvg, whose clients wait before any round later than the number in the file `gate`."""

    def __init__(self, gate: Path | None = None):
        self.gate = gate

    def train(self, client):
        while True:
            if GREED.exists():
                GREED.unlink()
                torch.ones(2**29)  # 2 GiB
            if self.gate is None or client.round <= int(self.gate.read_text()):
                return super().train(client)
            time.sleep(0.05)
