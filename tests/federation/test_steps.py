"""Which jobs `approve: builtin` lets through when a step is small."""

from pathlib import Path

import pytest

from fedloom.config.jobfile import load_job
from fedloom.federation.disclosure import describe
from fedloom.federation.steps import why_approval_is_needed
from support.federation import IMPLIED, TABLE, offered
from support.jobs import merged


def job(algorithm="fedavg", optimizer=None, **client):
    """On 60 examples, its last step of a pass has one."""
    client = {"batch_size": 59, "optimizer": {"lr": 0.1} | (optimizer or {})} | client
    return load_job(merged(merged(TABLE, IMPLIED), {"algorithm": algorithm, "client": client})).job


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"optimizer": {"lr": 1, "weight_decay": 1}}, "client.optimizer.weight_decay"),
        ({"optimizer": {"weight_decay": 0.2}}, "client.optimizer.weight_decay"),
        ({"optimizer": {"weight_decay": 0.1, "momentum": 0.9}}, "client.optimizer."),
        ({"optimizer": {"name": "adamw"}, "epochs": 20}, "client.optimizer.name"),
        ({"optimizer": {"weight_decay": 1e-4}, "steps": 10**400}, "client.optimizer.weight_decay"),
        ({"algorithm": {"name": "fedprox", "mu": 10}}, "the algorithm fedprox"),
        ({"algorithm": {"name": "fedprox", "mu": "10"}}, "the algorithm fedprox"),
        ({"algorithm": "ditto", "epochs": 2}, "the algorithm ditto"),
        ({"algorithm": {"name": "feddyn", "alpha": 10}}, "the algorithm feddyn"),
        ({"algorithm": "fedkseed"}, "the algorithm fedkseed"),
        ({"algorithm": "scaffold", "optimizer": {"momentum": 0.5}}, "client.optimizer.momentum"),
        ({"algorithm": "scaffold", "optimizer": {"name": "adam"}}, "client.optimizer.name"),
        ({"optimizer": {"lr": 100}}, "client.optimizer.lr"),
        ({"optimizer": {"lr": [100]}}, "client.optimizer.lr"),
        ({"optimizer": {"momentum": -1}}, "client.optimizer.momentum"),
        ({"optimizer": {"momentum": 2}}, "client.optimizer.momentum"),
        ({"optimizer": {"dampening": 1, "momentum": 0.9}}, "client.optimizer.dampening"),
        ({"optimizer": {"maximize": True}}, "client.optimizer.maximize"),
        ({"optimizer": {"name": "adam", "betas": [0, 0]}}, "client.optimizer.betas"),
        ({"optimizer": {"name": "adagrad", "lr_decay": 1e9}}, "client.optimizer.name"),
        ({"switch": {"round": 2, "optimizer": {"lr": 1, "weight_decay": 1}}}, "client.switch"),
        ({"schedule": {"name": "exponential", "gamma": 10}}, "client.schedule"),
        ({"state": "average"}, "client.state"),
        ({"state": "keep"}, "client.state"),
        ({"state_at": "master"}, "client.state_at"),
        ({"autocast": "fp16"}, "client.autocast"),
    ],
)
def test_settings_that_could_single_out_the_last_step(changes, cause):
    assert cause in why_approval_is_needed(job(**changes), 10, 60)
    assert why_approval_is_needed(job(**changes), 10, 69) == ""
    assert why_approval_is_needed(job(**changes), 1, 60) == ""


@pytest.mark.parametrize(
    "changes", [{"optimizer": {"lr": 1}}, {"optimizer": {"name": "adam"}}, {"algorithm": "scaffold"}]
)
def test_plain_training_may_end_a_pass_with_a_small_step(changes):
    assert why_approval_is_needed(job(**changes, epochs=3), 10, 60) == ""


@pytest.mark.parametrize("examples", [None, 0, 54, 60])
def test_small_batches_always_need_a_person(examples):
    assert "client.batch_size" in why_approval_is_needed(job(batch_size=9), 10, examples)
    assert why_approval_is_needed(job(batch_size=5, accumulate=2), 10, examples) == ""


def test_the_example_passes_whatever_a_hospitals_size():
    example = load_job(Path(__file__).parents[2] / "examples" / "heart-disease.yaml", ["client.state_at=site"]).job
    assert not any(why_approval_is_needed(example, 10, size) for size in range(400))


def test_only_a_small_step_matters():
    odd = job(optimizer={"lr": 1, "weight_decay": 1}, batch_size=8, accumulate=2)
    held = [size for size in (None, 0, *range(16, 33)) if why_approval_is_needed(odd, 10, size)]
    assert held == list(range(17, 26))


def test_such_a_job_waits_for_a_person(consortium):
    site = consortium.site("va", approve="builtin")
    held = offered(site, TABLE, client={"batch_size": 1})
    state, reason = held.status(site.settings())
    assert state == "pending" and "client.batch_size" in reason and reason in describe(held, site.settings())
    held.approve()
    assert held.status(site.settings()) == ("approved", "")
