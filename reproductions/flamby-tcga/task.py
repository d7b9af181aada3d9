"""Fed-TCGA-BRCA as FLamby (Ogier du Terrail et al. 2022) trains it: a linear Cox model on unscaled features."""

import csv
from pathlib import Path

import torch
from flamby_order import BATCH_SIZE, batches_alone, batches_together
from torch import nn
from torch.utils.data import TensorDataset

import fedloom

FEATURES = 39
#: Each client's name in the column `fold2` of the split.
REGIONS = {f"region{number}": f"train_{number}" for number in range(6)}
ALONE = REGIONS | {"pooled": "train"}


def read_rows(path):
    with path.open(newline="") as file:
        return list(csv.reader(file))[1:]


def patients(folder, part):
    """Their features, their event and time, and their row. They keep the order of brca.csv."""
    chosen = {patient for patient, *folds in read_rows(folder / "train_test_split.csv") if part in folds}
    rows = [values for patient, *values in read_rows(folder / "brca.csv") if patient in chosen]
    table = torch.tensor([[float(value) for value in row] for row in rows])
    return TensorDataset(table[:, :FEATURES], table[:, FEATURES:], torch.arange(len(table)))


class Concordance:
    """Harrell's C, over the pairs within each batch."""

    def stats(self, output, target):
        died = target[:, 0].bool()
        time = target[:, 1]
        outlived = (time[:, None] < time) | ((time[:, None] == time) & ~died)
        comparable = died[:, None] & outlived
        agreement = ((output[:, None] - output).sign() + 1) / 2
        return torch.stack([(agreement * comparable).sum(), comparable.sum()])

    def compute(self, total):
        return total[0] / total[1]


class Survival(fedloom.Task):
    def __init__(self, data: Path, only: str | None = None):
        if only not in (None, *ALONE):
            raise fedloom.InputError(f"task.only must be one of {', '.join(ALONE)}")
        self.data = data
        self.only = only

    def model(self):
        return nn.Sequential(nn.Linear(FEATURES, 1), nn.Flatten(0))

    def clients(self):
        seed = torch.initial_seed()  # the job's
        if self.only:
            clients = {self.only: patients(self.data, ALONE[self.only])}
            orders = [batches_alone(len(clients[self.only]), seed)]
        else:
            clients = {name: patients(self.data, part) for name, part in REGIONS.items()}
            orders = batches_together([len(data) for data in clients.values()], seed)
        for data, batches in zip(clients.values(), orders, strict=True):
            data.batches = batches
        return clients

    def make_sampler(self, data):
        """The whole run as one pass. A short batch is filled up with its last row, which `forward` takes only once."""
        return [row for batch in data.batches for row in batch + batch[-1:] * (BATCH_SIZE - len(batch))]

    def test_data(self):
        return patients(self.data, "test")

    def forward(self, model, batch):
        features, outcome, row = batch
        is_new = row.diff(prepend=row[:1] - 1) != 0
        return model(features[is_new]), outcome[is_new]

    def loss(self, output, target):
        """The partial likelihood within the batch. Of equal times, the one earlier in the batch counts as longer."""
        longest_first = target[:, 1].argsort(descending=True, stable=True)
        risk = output[longest_first] - output.max()
        died = target[longest_first, 0]
        # Not logcumsumexp, which rounds otherwise: with two events, as in region 5, Adam magnifies the rounding.
        return ((risk.exp().cumsum(0).log() - risk) * died).mean()

    def metrics(self):
        return {"c_index": Concordance()}
