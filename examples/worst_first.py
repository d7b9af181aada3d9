"""Choose clients by their last loss (Power-of-Choice; Cho et al. 2022).

fedloom run examples/digits.yaml algorithm=examples/worst_first.py:WorstFirst clients_per_round=3 out=runs/worst
"""

import math
from typing import Any

import torch

import fedloom


class WorstFirst(fedloom.Algorithm):
    def __init__(self, candidates: int = 3) -> None:
        """Each place in the cohort goes to the worst of this many, on average."""
        self.candidates = candidates

    def select(self, server: Any, count: int) -> list[str]:
        def last_loss(client: str) -> float:
            return float(server.state.get(f"loss/{client}", math.inf))  # a new client comes first

        return sorted(server.sample(self.candidates * count), key=last_loss, reverse=True)[:count]

    def update(self, server: Any, updates: Any) -> None:
        super().update(server, updates)
        for client in updates.clients:
            server.state[f"loss/{client.id}"] = torch.tensor(client.metrics["loss"])
