import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import ConcatDataset, Dataset, Subset

from fedloom.model.loader import Loader
from fedloom.model.streams import streams_of
from support.jobs import PLAIN, bits
from support.tasks import Plain
from support.zoo import Case, Net

SHARED = np.random.default_rng(0)


class Noisy(Dataset):
    def __init__(self):
        self.old, self.new, self.own = np.random.RandomState(0), np.random.default_rng(0), random.Random(0)
        generator = torch.Generator()
        self.transforms = [lambda: torch.rand((), generator=generator).item()]

    def __len__(self):
        return 2

    def __getitem__(self, index):
        draws = [self.old.rand(), self.new.random(), self.own.random(), self.transforms[0](), SHARED.random()]
        return torch.tensor(draws, dtype=torch.float64)


def test_a_data_sets_own_generators_follow_the_batchs_seed_alone():
    data = Subset(ConcatDataset([Noisy()]), [0, 1])

    def drawn(processes, seed):
        return next(Loader(Plain(), torch.device("cpu"), processes).load(data, [(torch.arange(2), seed)])).batch

    first, second = drawn(1, seed=1), drawn(1, seed=2)
    assert torch.cat([first, second]).unique().numel() == 20
    assert torch.equal(drawn(0, seed=2), second) and torch.equal(drawn(0, seed=1), first)
    assert data.dataset.datasets[0].old.rand() == np.random.RandomState(0).rand()


class Transform:
    """As in MONAI, the class has a generator, and each object hides it with one of its own."""

    generator = np.random.RandomState()

    def __init__(self, *inner):
        self.generator = np.random.RandomState()
        self.inner = inner


def test_generators_are_found_in_nested_transforms_and_where_they_hide_their_classs():
    transforms = [Transform()]
    for _ in range(5):
        transforms.append(Transform(transforms[-1]))
    data = Dataset()
    data.transform = transforms[-1]
    found = streams_of({"data": ConcatDataset([Subset(data, [0])])})
    assert set(found.values()) == {Transform.generator, *(transform.generator for transform in transforms)}


def test_the_global_generators_and_other_clients_data_are_left_alone():
    task = Case(data={"other": Noisy()}, draws=[random.choice, np.random.rand, torch.default_generator])
    assert streams_of({"task": task}) == {}


@pytest.mark.parametrize("where", ["model", "forward", "collate"])
def test_a_models_or_tasks_own_generator_gives_the_same_bits_after_a_resume(train, tmp_path, where):
    def task():
        generator = torch.Generator()

        def noisy(x):
            return x + torch.randn(x.shape, generator=generator)

        return {
            "model": Case(lambda: Net(lambda m, x: m.net(noisy(x)), net=nn.Linear(4, 3))),
            "forward": Case(forward=lambda model, batch: (model(noisy(batch[0])), batch[1])),
            "collate": Case(collate=lambda items: torch.utils.data.default_collate([(noisy(x), y) for x, y in items])),
        }[where]

    whole = train(PLAIN, task=task())
    train(PLAIN, task=task(), rounds=1, out=tmp_path / "parts")
    parts = train(PLAIN, task=task(), out=tmp_path / "parts")
    assert bits(parts.out) == bits(whole.out) and parts.history[-1]["test"] == whole.history[-1]["test"]
