"""Secure sums together with other features, and their rehearsal in one process. The plain mean is the reference."""

import pytest
import torch

from fedloom.errors import InputError
from support.jobs import FRAGILE, PLAIN, bits, merged, weights

SECURE = {"server": {"aggregate": "secure"}}
NINE = merged(PLAIN, {"task": {"sizes": (5, 9, 3, 12, 7, 4, 8, 2, 6)}, "client": {"batch_size": 4}, "rounds": 3})
SITES = merged(NINE, {"task": {"sizes": (5, 9, 3), "first": "{worker}"}, "cluster": {"workers": 3}})
KEYS = ("clients", "examples", "train", "validation", "test", "simulated_seconds")


def assert_close(secure, plain):
    for name, tensor in weights(plain.out).items():
        if tensor.is_floating_point():
            torch.testing.assert_close(weights(secure.out)[name], tensor, rtol=1e-4, atol=1e-6, msg=name)
    for ours, theirs in zip(secure.history, plain.history, strict=True):
        assert ours.get("left_out") == theirs.get("left_out")
        for key in KEYS:
            assert ours.get(key) == (pytest.approx(theirs[key], rel=1e-4) if key in theirs else None), key


@pytest.mark.parametrize(
    "job",
    [
        NINE,
        merged(NINE, {"clients_per_round": 4, "algorithm": "scaffold", "eval": {"where": "workers"}}),
        merged(FRAGILE, {"client": PLAIN["client"], "server": {"optimizer": "sgd"}, "cluster": {"workers": 0}}),
        merged(NINE, {"client": {"lockstep": True}}),
    ],
)
def test_one_process_rehearses_the_whole_protocol(train, job):
    secure = train(job, **SECURE)
    assert_close(secure, train(job))
    assert len(list(secure.out.glob("site/*/sums-*/opened"))) == 3
    stopped = train(job, **SECURE, rounds=1)
    assert bits(train(job, **SECURE, out=stopped.out).out) == bits(secure.out)


@pytest.mark.parametrize(
    "job", [NINE, SITES, merged(NINE, {"client": {"lockstep": True}, "server": {"weighting": "uniform"}})]
)
def test_fednova_gets_its_mean_step_length_from_the_sum(train, job):
    job = merged(job, {"algorithm": "fednova", "client": {"optimizer": {"momentum": 0.5}}})
    assert_close(train(job, **SECURE), train(job))


def test_a_rehearsal_needs_three_clients(train):
    with pytest.raises(InputError, match="needs 3 clients in a sum, and a round has 2"):
        train(PLAIN, **SECURE, task={"sizes": (5, 9)})


@pytest.mark.parametrize("job", [NINE, SITES])
def test_with_a_simulated_clock(train, job):
    job = merged(job, {"client": {"steps": 2}, "simulate": {"seconds": "lognormal", "dropout": 0.15}})
    secure = train(job, **SECURE)
    assert any("left_out" in line for line in secure.history)
    assert_close(secure, train(job))


def test_a_round_in_which_too_many_drop_out_changes_nothing(train, caplog):
    run = train(NINE, **SECURE, simulate={"dropout": 0.7}, rounds=8)
    short = [line for line in run.history[1:] if not line["clients"]]
    assert 0 < len(short) < 8 and all(line["updated"] is False for line in short)
    assert "too few sites" in {reason for line in short for reason in line["left_out"].values()}
    assert "hides the clients' sizes, so simulate times each pass as one step" in caplog.text


def test_with_compressed_downloads(train):
    job = merged(SITES, SECURE | {"task": {"hidden": 300}, "eval": {"every": 0}})
    whole, packed = train(job), train(job, compression={"name": "int8", "download": True})
    assert packed.history[-1]["bytes_down"] < 0.7 * whole.history[-1]["bytes_down"]
    assert bits(packed.out) != bits(whole.out)
    torch.testing.assert_close(weights(packed.out), weights(whole.out), rtol=0, atol=2e-3)
