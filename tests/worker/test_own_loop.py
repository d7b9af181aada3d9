"""A task's own training loop, and its own sampler."""

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import WeightedRandomSampler

import fedloom
from support.jobs import PLAIN, bits, merged
from support.reference import assert_weights, flat, gradient, mean, setting
from support.tasks import Plain

JOB = merged(PLAIN, {"client": {"batch_size": 2, "epochs": 2}})


class Looping(Plain):
    def train_client(self, model, client):
        for inputs, labels in client.batches():
            client.optimizer.zero_grad()
            cross_entropy(model(inputs), labels).backward()
            client.optimizer.step()
        return {"size": len(client.data), "loss": torch.tensor(0.5)}


class Aloof(Plain):
    def train_client(self, model, client):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        cross_entropy(model(client.data.tensors[0]), client.data.tensors[1]).backward()
        optimizer.step()


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"client": {"clip": 0.05, "schedule": "cosine"}},
        {"client": {"optimizer": {"name": "adam"}, "state": "keep", "epochs": None, "steps": 3, "local": "2.*"}},
        {"compression": "int8", "server": {"optimizer": "fedadam"}},
    ],
    ids=str,
)
def test_a_plain_loop_gives_the_bits_of_fedlooms_own(train, changes):
    job = merged(JOB, changes)
    run = train(job, task={"name": Looping})
    assert bits(run.out) == bits(train(job).out)
    assert run.history[1]["train"] == pytest.approx({"loss": 0.5, "size": (25 + 81 + 9 + 144) / 29})


def test_a_loop_with_an_optimizer_of_its_own_is_clipped_too(train):
    run = train({"task": Aloof, "rounds": 2}, client={"clip": 0.05})
    assert_weights(run, flat(train(PLAIN, client={"clip": 0.05}).model))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"client": {"optimizer": {"lr": 0.3}}}, "ignores the job's client.optimizer"),
        ({"client": {"epochs": 2}}, "ignores the job's client.epochs"),
        ({"client": {"batch_size": 2}}, "ignores the job's client.batch_size"),
        ({"client": {"state": "keep"}}, "ignores the job's client.state"),
        ({"client": {"autocast": "bf16"}}, "client.autocast cannot reach"),
        ({"algorithm": "fedprox"}, "FedProx acts on each local step"),
        ({"algorithm": "fednova"}, "FedNova acts on each local step"),
        ({"algorithm": "ditto"}, "Ditto acts on each local step"),
        ({"task": type("Chatty", (Plain,), {"train_client": lambda *_: {"loss": [1, 2]}})}, "a dict of numbers"),
    ],
)
def test_a_setting_that_the_loop_would_ignore_is_refused(train, changes, message):
    with pytest.raises(fedloom.InputError, match=message):
        train({"task": Aloof, "rounds": 1, "round": {"on_error": "skip"}} | changes)


class FirstOnly(Plain):
    def make_sampler(self, data):
        return WeightedRandomSampler([1] + [0] * (len(data) - 1), 3)


class Weighted(Plain):
    def make_sampler(self, data):
        return WeightedRandomSampler(torch.arange(len(data)) + 1, 2 * len(data))


def test_a_sampler_decides_the_examples_and_the_length_of_a_pass(train):
    model, x, clients = setting()
    trained = []
    for data in clients.values():
        y = x
        for _ in range(4):  # two passes of three examples, in batches of two
            y = y - 0.1 * gradient(model, y, data[:1])
        trained.append(y)
    assert_weights(train(JOB, task={"name": FirstOnly}, rounds=1), mean(trained, [5, 9, 3, 12]))


def test_a_sampler_draws_alike_after_a_resume(train):
    job = merged(JOB, {"task": {"name": Weighted}, "client": {"epochs": None, "steps": 4}})
    assert bits(train(job, rounds=4, out=train(job).out).out) == bits(train(job, rounds=4).out)


@pytest.mark.parametrize("sampler", [[], [99], [0.5], [[0, 1]], iter([0])], ids=lambda sampler: type(sampler).__name__)
def test_a_sampler_that_gives_no_indices_is_refused(train, sampler):
    with pytest.raises(fedloom.InputError, match="must give indices from 0 to 4"):
        train(PLAIN | {"task": type("Odd", (Plain,), {"make_sampler": lambda *_: sampler})})
