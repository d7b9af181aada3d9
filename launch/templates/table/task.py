"""Predict a class from a table's row. To use your own tables, set task.data in job.yaml."""

import csv
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset, random_split

import fedloom


class Table(fedloom.Task):
    # The arguments are the job's task.* keys. A Path starts from the job file's folder.
    def __init__(self, features: list[str], target: str, classes: int = 2, data: Path | None = None):
        self.features = features
        self.target = target
        self.classes = classes
        self.data = data
        self.held_out = {}

    def model(self):
        return nn.Sequential(nn.Linear(len(self.features), 32), nn.ReLU(), nn.Linear(32, self.classes))

    def clients(self):
        """Each site's training data, as any torch Dataset. Only workers call this."""
        if self.data is None:
            tables = {f"site-{number}": made_up(number, len(self.features)) for number in range(4)}
        else:
            tables = {file.stem: self.read(file) for file in self.data.iterdir() if file.suffix == ".csv"}
        training = {}
        for site, table in tables.items():
            training[site], self.held_out[site] = random_split(table, [0.8, 0.2], torch.Generator().manual_seed(0))
        return training

    def validation_data(self, client):
        """Rows that stay at their site. Only their metrics reach the master."""
        return self.held_out[client]

    def metrics(self):
        return {"accuracy": lambda output, target, model: (output.argmax(1) == target).float().mean()}

    def read(self, file):
        """A header, numbers of a similar scale, and a target from 0. The built-in task `csv` asks for less."""
        with file.open(encoding="utf-8-sig", newline="") as lines:
            rows = list(csv.DictReader(lines))
        inputs = torch.tensor([[float(row[name]) for name in self.features] for row in rows])
        return TensorDataset(inputs, torch.tensor([int(row[self.target]) for row in rows]))


def made_up(site, features):
    """Made-up data: one noisy rule for all sites, whose rows differ in number and in their mean."""
    generator = torch.Generator().manual_seed(site)
    inputs = torch.randn(150 + 100 * site, features, generator=generator) + 0.4 * (site - 1.5)
    score = inputs[:, 0] * inputs[:, -1] + inputs.mean(1) + 0.3 * torch.randn(len(inputs), generator=generator)
    return TensorDataset(inputs, (score > 0).long())
