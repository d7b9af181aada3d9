"""FedDF (Lin et al. 2020): the master distils the clients' models into their average, on public inputs with no labels.

python -c "import numpy; numpy.save('public.npy', numpy.random.rand(1000, 1, 8, 8))"   # real inputs serve better
fedloom run examples/digits.yaml algorithm=examples/feddf.py:FedDF algorithm.public=public.npy out=runs/feddf
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.functional import cross_entropy

import fedloom


class FedDF(fedloom.Algorithm):
    def __init__(self, public: Path, steps: int = 20, batch_size: int = 128, lr: float = 1e-3) -> None:
        self.public = public
        self.steps = steps
        self.batch_size = batch_size
        self.lr = lr

    def uploads(self) -> dict[str, fedloom.Upload]:
        """The master needs each client's own delta."""
        return super().uploads() | {"parameters": fedloom.Upload(len(self.layout.zeros()), "each")}

    def update(self, server: Any, updates: Any) -> None:
        model = server.model()
        module = model.module.eval()
        inputs = torch.from_numpy(np.load(self.public)).float().to(model.device)
        model.load(server.state)
        logits = 0
        with torch.no_grad():
            for client in updates.clients:
                model.load({"parameters": server.state["parameters"] - client.tensors["parameters"]})
                logits += module(inputs) / len(updates.clients)
        targets = logits.softmax(1)

        updates.tensors["parameters"] = sum(one.weight * one.tensors["parameters"] for one in updates.clients)
        super().update(server, updates)
        model.load(server.state)
        optimizer = torch.optim.Adam(model.parameters, self.lr)
        for _ in range(self.steps):
            rows = torch.randperm(len(inputs))[: self.batch_size]
            optimizer.zero_grad()
            cross_entropy(module(inputs[rows]), targets[rows]).backward()
            optimizer.step()
        server.state["parameters"] = model.weights()["parameters"].cpu()
