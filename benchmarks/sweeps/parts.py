"""A task and an algorithm for the sweeps in this folder."""

import random
import zlib
from functools import cached_property

import torch
from torch.utils.data import TensorDataset

import fedloom
from fedloom.config.components import ParentKeys
from fedloom.datasets.subsets import holdout
from fedloom.tasks.tabular import Csv


class Hospitals(Csv):
    """The heart disease tables, with other rows held out under each seed. `task.validation` alone would not vary."""

    def __init__(self, test_share: float = 0.0, only: str | None = None, validation: float = 0.0, **kwargs: ParentKeys):
        super().__init__(**kwargs)
        self.test_share, self.only, self.validation_share = test_share, only, validation
        self.seed = torch.initial_seed()  # the job's

    @cached_property
    def parts(self):
        """The training, validation and test data, each by hospital."""
        train, validation, test = {}, {}, {}
        for file, data in super().clients().items():
            name, rows = file.removeprefix("processed."), list(range(len(data)))
            random.Random(self.seed).shuffle(rows)
            cut = round(self.test_share * len(rows))
            test[name], rest = TensorDataset(*data[rows[:cut]]), TensorDataset(*data[rows[cut:]])
            kept, held = holdout(rest, {name: range(len(rest))}, self.validation_share)
            train[name], validation[name] = kept[name], held.get(name)
        return train, validation, test

    def clients(self):
        return {name: data for name, data in self.parts[0].items() if self.only in (None, name)}

    def validation_data(self, client):
        return self.parts[1][client]

    def test_data(self):
        return self.parts[2] if self.test_share else None


class Saboteurs(fedloom.Algorithm):
    """A fixed fifth of the clients 0 to 99 send their delta multiplied by -10."""

    bad = frozenset(sorted(map(str, range(100)), key=lambda client: zlib.crc32(client.encode()))[:20])

    def upload(self, client):
        changes = super().upload(client)
        if client.id in self.bad:
            changes["parameters"] *= -10.0
        return changes
