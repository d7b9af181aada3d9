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


@pytest.mark.parametrize("job", [NINE, SITES])
def test_a_share_of_under_three_clients_grows(train, job, caplog):
    assert [line["clients"] for line in train(job, **SECURE, clients_per_round=0.2).history[1:]] == [3] * 3
    assert caplog.text.count("clients grows to 3") == 1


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


WIDE = merged(NINE, {"task": {"hidden": 3000}, "eval": {"every": 0}, "rounds": 2})


@pytest.mark.parametrize(
    ("name", "share", "changes"),
    [
        ("int8", 1 / 3, {}),
        ("int4", 1 / 5, {}),
        ("int8", 1 / 3, {"algorithm": "fednova"}),
        ("int8", 2 / 3, {"algorithm": "scaffold"}),
        ("int8", 1 / 3, {"client": {"lockstep": True}, "clients_per_round": 6}),
    ],
)
def test_a_sites_sum_in_fewer_bits(train, name, share, changes):
    job = merged(merged(WIDE, SECURE), changes)
    start, whole, packed = train(job, rounds=0), train(job), train(job, compression=name)
    values = sum(tensor.numel() for tensor in weights(whole.out).values()) * (2 if share > 0.5 else 1)
    saved = whole.history[-1]["bytes_up"] - packed.history[-1]["bytes_up"]
    assert saved == pytest.approx(3 * 4 * values * (1 - share), rel=0.02)
    for key, tensor in weights(whole.out).items():
        moved = (tensor - weights(start.out)[key]).abs().max()
        assert (weights(packed.out)[key] - tensor).abs().max() <= moved * (0.1 if name == "int8" else 1), key
    stopped = train(job, compression=name, rounds=1)
    assert bits(train(job, compression=name, out=stopped.out).out) == bits(packed.out)


def test_client_level_noise_needs_all_the_bits(train):
    with pytest.raises(InputError, match="compression"):
        train(merged(NINE, SECURE), compression="int8", privacy={"clip": 1, "noise": 1, "delta": 1e-5})


@pytest.mark.parametrize("changes", [{"client": {"lockstep": True}}, {"algorithm": "fednova"}])
def test_with_error_feedback_the_roundings_do_not_pile_up(train, changes):
    """At so low a rate each round has the same delta, so the errors of 16 rounds are four times those of one."""
    slow = {
        "task": {"hidden": 300},
        "rounds": 16,
        "eval": {"every": 0},
        "client": {"optimizer": {"name": "sgd", "lr": 1e-3}},
    }
    job = merged(merged(NINE, SECURE | slow), changes)
    feedback = {"name": "int4", "error_feedback": True}
    whole = weights(train(job, server={"aggregate": "mean"}).out)
    runs = [train(job, compression="int4"), train(job, compression=feedback)]
    without, fed_back = ((weights(run.out)["2.weight"] - whole["2.weight"]).norm() for run in runs)
    assert fed_back < 0.4 * without


def test_error_feedback_resumes_and_forks_to_the_same_bits(train, tmp_path):
    packed = {"compression": {"name": "int4", "error_feedback": True, "download": True}}
    job = merged(NINE, SECURE | packed | {"clients_per_round": 5, "rounds": 5, "algorithm": "scaffold"})
    whole, stopped = train(job), train(job, rounds=3)
    assert bits(train(job, fork=f"{stopped.out}@3").out) == bits(whole.out)
    assert bits(train(job, out=stopped.out).out) == bits(whole.out)


def test_with_compressed_downloads(train):
    job = merged(SITES, SECURE | {"task": {"hidden": 300}, "eval": {"every": 0}})
    whole, packed = train(job), train(job, compression={"name": "int8", "error_feedback": True, "download": True})
    assert packed.history[-1]["bytes_down"] < 0.7 * whole.history[-1]["bytes_down"]
    assert bits(packed.out) != bits(whole.out)
    torch.testing.assert_close(weights(packed.out), weights(whole.out), rtol=0, atol=2e-3)
