"""Which jobs `approve: builtin` lets through when a step is small."""

import inspect
from pathlib import Path

import pytest
import torch

from fedloom import algorithms
from fedloom.config.components import find_class
from fedloom.config.jobfile import load_job
from fedloom.federation.disclosure import describe
from fedloom.federation.steps import OPTIMIZERS, PULLS, doubt
from fedloom.model.optimizers import arguments_of
from support.federation import IMPLIED, TABLE, offered
from support.jobs import merged


def job(algorithm="fedavg", optimizer=None, **client):
    client = {"batch_size": 1, "optimizer": {"lr": 0.1} | (optimizer or {})} | client
    return load_job(merged(merged(TABLE, IMPLIED), {"algorithm": algorithm, "client": client})).job


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"optimizer": {"lr": 1, "weight_decay": 1}}, "client.optimizer.lr with weight_decay"),
        ({"optimizer": {"weight_decay": 0.2}}, "with weight_decay"),
        ({"optimizer": {"weight_decay": 0.1, "momentum": 0.9}}, "with weight_decay"),
        ({"optimizer": {"name": "adamw"}, "epochs": 20}, "with weight_decay"),
        ({"optimizer": {"weight_decay": 1e-4}, "steps": 10**400}, "with weight_decay"),
        ({"algorithm": {"name": "fedprox", "mu": 10}}, "with algorithm.mu"),
        ({"algorithm": {"name": "fedprox", "mu": "10"}}, "algorithm.mu"),
        ({"algorithm": "ditto", "epochs": 2}, "with algorithm.mu"),
        ({"algorithm": {"name": "feddyn", "alpha": 10}}, "with algorithm.alpha"),
        ({"algorithm": "fedkseed"}, "the algorithm fedkseed"),
        ({"algorithm": "scaffold", "optimizer": {"momentum": 0.5}}, "scaffold's variate"),
        ({"optimizer": {"lr": 100}}, "client.optimizer.lr"),
        ({"optimizer": {"momentum": -1}}, "client.optimizer.momentum"),
        ({"optimizer": {"momentum": 2}}, "client.optimizer.momentum"),
        ({"optimizer": {"momentum": 0.9, "dampening": 1}}, "client.optimizer.dampening"),
        ({"optimizer": {"maximize": True}}, "client.optimizer.maximize"),
        ({"optimizer": {"name": "adam", "betas": [0, 0]}}, "client.optimizer.betas"),
        ({"optimizer": {"name": "adagrad", "lr_decay": 1e9}}, "client.optimizer.name"),
        ({"switch": {"round": 2, "optimizer": {"lr": 1, "weight_decay": 1}}}, "client.switch.optimizer.lr"),
        ({"schedule": {"name": "exponential", "gamma": 10}}, "client.schedule.gamma"),
        ({"state": "average"}, "client.state"),
        ({"state": "keep"}, "client.state"),
        ({"state_at": "master"}, "client.state_at"),
        ({"autocast": "fp16"}, "client.autocast"),
    ],
)
def test_settings_that_could_single_out_a_step(changes, cause):
    assert cause in doubt(job(**changes), 10, 60)
    assert doubt(job(**changes), 1, 60) == ""


@pytest.mark.parametrize(
    "changes",
    [
        *({"algorithm": name} for name in (*PULLS, "local")),
        {"optimizer": {"momentum": 0.9, "nesterov": True, "weight_decay": 5e-4}},
        {"optimizer": {"name": "adam", "lr": 0.001, "betas": [0.9, 0.999]}},
        {"optimizer": {"name": "adamw", "lr": 0.001}, "schedule": {"name": "cosine"}},
    ],
)
def test_ordinary_settings_pass(changes):
    assert doubt(job(**changes), 10, 60) == ""


def test_the_example_passes_whatever_a_hospitals_size():
    example = load_job(Path(__file__).parents[2] / "examples" / "heart-disease.yaml", ["client.state_at=site"]).job
    assert not any(doubt(example, 10, size) for size in range(400))


def test_only_a_small_step_matters():
    odd = job(optimizer={"lr": 1, "weight_decay": 1}, batch_size=8, accumulate=2)
    assert [size for size in (None, 0, *range(16, 33)) if doubt(odd, 10, size)] == list(range(17, 26))


@pytest.mark.parametrize("momentum", [0, 0.5, 0.9])
@pytest.mark.parametrize("steps", [2, 5, 60])
def test_at_the_limit_no_step_is_most_of_the_upload(steps, momentum):
    settings = {"lr": 1, "momentum": momentum, "weight_decay": 0.999 * (1 - momentum) / steps}
    assert doubt(job(optimizer=settings), 10, steps) == ""
    weights = torch.zeros(steps)  # each step moves one of its own
    optimizer = torch.optim.SGD([weights], **settings)
    for weights.grad in torch.eye(steps):
        optimizer.step()
    assert weights.abs().max() < 2 / steps * weights.abs().sum() and weights.max() < 0


def test_the_defaults_are_the_real_ones():
    for name, defaults in OPTIMIZERS.items():
        assert defaults.items() <= arguments_of(name).items()
    for name, keys in PULLS.items():
        parameters = inspect.signature(find_class("algorithm", name, object, algorithms.BUILT_IN, Path())[1]).parameters
        assert list(parameters) == keys
    # Without a `mu`, ditto's 0.1 fades the first step over 60, and fedprox's 0.01 does not.
    slow = {"optimizer": {"lr": 1}, "batch_size": 1}
    assert [bool(doubt(job(name, **slow), 10, 60)) for name in ("ditto", "fedprox")] == [True, False]


def test_such_a_job_waits_for_a_person(consortium):
    site = consortium.site("va", approve="builtin")
    held = offered(site, TABLE, client={"batch_size": 1, "optimizer": {"momentum": 0.9, "dampening": 1}})
    state, reason = held.standing(site.settings())
    assert state == "pending" and "client.optimizer.dampening" in reason and reason in describe(held, site.settings())
    held.approve()
    assert held.standing(site.settings()) == ("approved", "")
