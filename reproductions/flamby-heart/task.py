"""Fed-Heart-Disease as FLamby (Ogier du Terrail et al. 2022) prepares it, and training one hospital after another."""

import random
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import TensorDataset

import fedloom

HOSPITALS = ("cleveland", "hungarian", "switzerland", "va")
#: The files' columns that are read as numbers, and those that are categories, with all but their first value.
NUMBERS, CATEGORIES, DIAGNOSIS = [0, 1, 3, 4, 5, 7, 8, 9], {2: (2, 3, 4), 6: (1, 2)}, 13


def read_hospital(path):
    """Its training part and its test part, each as features and labels. Rows with a gap are dropped."""
    table = np.genfromtxt(path.read_text().split(), delimiter=",", missing_values="?")
    table = table[~np.isnan(table[:, [*NUMBERS, *CATEGORIES, DIAGNOSIS]]).any(1)]
    indicators = [table[:, column] == value for column, values in CATEGORIES.items() for value in values]
    features = torch.tensor(np.column_stack([table[:, NUMBERS], *indicators]), dtype=torch.float32)
    ill = table[:, DIAGNOSIS] > 0
    strata = ill if min(ill.sum(), (~ill).sum()) > 2 else None
    parts = train_test_split(range(len(ill)), train_size=0.66, random_state=43, stratify=strata)
    return [(features[sorted(rows)], torch.tensor(ill[sorted(rows), None], dtype=torch.float32)) for rows in parts]


def standardized(features, labels, like):
    return TensorDataset((features - like.mean(0)) / (like.std(0) + 1e-9), labels)


class Heart(fedloom.Task):
    """A hospital scales its rows by its own statistics, unless `scale_together`. The test set is scaled by all."""

    def __init__(self, data: Path, only: str | None = None, scale_together: bool = False):
        if only not in (None, *HOSPITALS):
            raise fedloom.InputError(f"task.only must be one of {', '.join(HOSPITALS)}")
        self.data, self.only, self.scale_together = data, only, scale_together

    @cached_property
    def parts(self):
        return {name: read_hospital(self.data / f"processed.{name}.data") for name in HOSPITALS}

    @cached_property
    def all_training(self):
        return torch.cat([features for (features, _), _ in self.parts.values()])

    def model(self):
        return nn.Linear(13, 1)

    def clients(self):
        return {
            name: standardized(*train, self.all_training if self.scale_together else train[0])
            for name, (train, _) in self.parts.items()
            if self.only in (None, name)
        }

    def test_data(self):
        return {name: standardized(*test, self.all_training) for name, (_, test) in self.parts.items()}

    def loss(self, output, target):
        return nn.functional.binary_cross_entropy_with_logits(output, target)

    def metrics(self):
        return {"accuracy": lambda output, target, model: ((output > 0) == target.bool()).float().mean()}


class Cyclic(fedloom.Algorithm):
    """Each round has one client, and each pass over the clients has a new order."""

    def select(self, server, count):
        cycle, turn = divmod(server.round - 1, len(server.clients))
        return [random.Random(f"{self.job.seed} {cycle}").sample(server.clients, len(server.clients))[turn]]
