"""Pooled and local training, against plain loops."""

import pytest
import torch
from torch.nn.functional import cross_entropy

import fedloom
from support.jobs import FRAGILE, PLAIN, TASKS, bits, merged
from support.tasks import Plain, make_data

SIZES = (5, 9, 3, 12)


def trained(inputs, labels, steps, **options):
    torch.manual_seed(0)
    model = Plain().model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, **options)
    for _ in range(steps):
        optimizer.zero_grad()
        cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    return model


def test_pooled_is_one_optimizer_on_all_the_data(train):
    client = {"optimizer": {"name": "sgd", "lr": 0.1, "momentum": 0.9}}
    run = train(PLAIN, algorithm="pooled", rounds=3, clients_per_round=2, client=client)
    everything = map(torch.cat, zip(*(make_data(*pair) for pair in enumerate(SIZES)), strict=True))
    torch.testing.assert_close(run.model.state_dict(), trained(*everything, 3, momentum=0.9).state_dict())
    assert (run.history[-1]["clients"], run.history[-1]["examples"]) == (1, sum(SIZES))


def test_pooled_takes_any_data_set_and_its_validation_data_with_the_same_bits_on_workers(train):
    job = merged(FRAGILE, {"algorithm": "pooled", "rounds": 2})
    here, apart = (train(job, cluster={"workers": workers}) for workers in (0, 2))
    assert bits(here.out) == bits(apart.out) and "validation" in here.history[-1]
    assert here.history[-1]["examples"] == sum(1 + 5 * i % 13 for i in range(14))


def test_pooled_refuses_data_that_lies_at_several_sites(train):
    with pytest.raises(fedloom.InputError, match="all the data in one place"):
        train(PLAIN, algorithm="pooled", task={"first": "{worker}"})


def test_local_models_are_scored_on_the_test_data_only_if_there_is_no_other(train):
    inputs, labels = make_data(777, 50)
    losses = [cross_entropy(trained(*make_data(*pair), 2)(inputs), labels).item() for pair in enumerate(SIZES)]
    last = train(PLAIN, algorithm="local", eval={"per_client": True}).history[-1]
    assert [scores["loss"] for scores in last["per_client"]["personal"].values()] == pytest.approx(losses)

    class OwnTests(Plain):
        def test_data(self):
            return self.clients()

    own = train(PLAIN | {"task": OwnTests}, algorithm="local", rounds=3).history[-1]["personal"]["loss"]
    assert own == pytest.approx(train(PLAIN, algorithm="local", rounds=4).history[-1]["train"]["loss"])

    job = PLAIN | {"task": f"{TASKS}:Fragile", "rounds": 0}
    assert train(job, algorithm="local").history[0]["personal"]["loss"] == pytest.approx(
        train(job).history[0]["validation"]["loss"], rel=0.02
    )
