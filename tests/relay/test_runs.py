"""Real workers on one host relay to each other, and the model has the bits of one process."""

from collections import Counter
from pathlib import Path

import pytest

from support.faults import Rig
from support.jobs import FRAGILE, PLAIN, bits, lines, merged, weights, write_job

RELAYED = f"{Path(__file__).parents[1] / 'support' / 'relayed.py'}:Relayed"
#: The model is cut into five pieces.
WIDE = {"hidden": 8192}
FALLS_BACK = "send and receive through the master"


def model_bytes(run):
    return sum(tensor.nbytes for tensor in weights(run).values())


def traffic(run):
    """For each round, the models that have left the master and those that have reached it."""
    size = model_bytes(run)
    return [(line["bytes_down"] / size, line["bytes_up"] / size) for line in lines(run) if line["round"]]


@pytest.mark.parametrize(
    ("changes", "models_up"),
    [
        ({}, 1),
        ({"cluster": {"transport": "grpc"}}, 1),
        ({"task": {"sizes": [5, 0, 0, 0, 3, 9, 0, 4, 6, 2, 7, 1, 8]}, "server": {"weighting": "uniform"}}, 1),
        ({"server": {"aggregate": "median"}}, 5),
        ({"round": {"timeout": 600}}, 5),
    ],
)
def test_the_master_sends_one_model_and_gets_one_sum_unless_it_needs_each(cli, train, tmp_path, changes, models_up):
    job = merged(merged(PLAIN, {"task": WIDE | {"sizes": [5, 9, 3, 12, 7]}}), changes)
    output = cli("run", write_job(tmp_path, job, cluster={"workers": 3, "relay": True}))
    assert FALLS_BACK not in output
    assert traffic(tmp_path / "run")[-1] == (1, models_up)
    assert bits(tmp_path / "run") == bits(train(job).out)


@pytest.mark.parametrize(
    "changes",
    [
        {"algorithm": "scaffold", "client": {"state": "average", "steps": 2}},
        {
            "server": {"optimizer": {"name": "sgd", "lr": 0.7, "momentum": 0.9, "nesterov": True}},  # DiLoCo
            "client": {"state": "keep", "steps": 2},
            "compression": {"name": "int4", "error_feedback": True, "download": True},
        },
    ],
)
def test_state_buffers_and_compression_keep_their_bits(cli, train, tmp_path, changes):
    job = merged(merged(FRAGILE, {"task": WIDE, "rounds": 3}), changes)
    output = cli("run", write_job(tmp_path, job, cluster={"workers": 3, "relay": True}))
    alone = train(job, cluster={"workers": 0})
    assert FALLS_BACK not in output
    assert bits(tmp_path / "run") == bits(alone.out)
    assert lines(tmp_path / "run")[-1]["train"] == lines(alone.out)[-1]["train"]


@pytest.mark.parametrize(
    "changes",
    [
        {"server": {"aggregate": "secure"}},
        {"privacy": {"unit": "client", "clip": 1, "noise": 1, "delta": 1e-5, "seed": 1}},
        {"asynchronous": {"buffer": 2, "concurrency": 4}, "simulate": {"seconds": {"name": "lognormal"}}},
        {"client": {"lockstep": True}},
    ],
)
def test_other_features_give_the_same_bits_with_and_without_it(cli, tmp_path, changes):
    job = write_job(tmp_path, merged(PLAIN, changes), task=WIDE | {"first": "{worker}"}, cluster={"workers": 3})
    for relay in ("true", "false"):
        assert FALLS_BACK not in cli("run", job, f"cluster.relay={relay}", f"out=run-{relay}")
    assert bits(tmp_path / "run-true") == bits(tmp_path / "run-false")


def test_by_default_workers_on_the_masters_host_do_not_relay(cli, tmp_path):
    cli("run", write_job(tmp_path, PLAIN, task={"hidden": 40_000}, cluster={"workers": 2}))
    assert traffic(tmp_path / "run")[-1][1] == 4


def eight_sites(cli, rounds):
    """Worker N holds the client cN, and has that place in the chain and that leaf of the tree."""
    job = merged(PLAIN, {"task": WIDE | {"sizes": [7] * 8}, "rounds": rounds, "eval": {"every": 0}})
    task = {"name": RELAYED, "sizes": [7], "first": "{worker}"}
    return job, Rig(cli, job, troubled=False, task=task, cluster={"workers": 8, "relay": True})


@pytest.mark.parametrize("action", ["SIGKILL", "raise"])
def test_a_kill_or_a_cut_link_at_each_place_changes_no_bit_and_trains_nobody_else_again(cli, train, action):
    """An error on a link's thread cuts that link. The last worker of the chain passes the model to nobody."""
    on_the_way_down = [("taking", n) for n in range(8)] if action == "SIGKILL" else [("passing", n) for n in range(7)]
    places = on_the_way_down + [("adding", n) for n in range(8)]
    job, rig = eight_sites(cli, rounds=len(places) + 1)
    for round, (phase, worker) in enumerate(places, 1):
        rig.plan(action, phase, round, f"c{worker:02}")
    output = rig.run().wait()

    assert [(hit["phase"], int(hit["client"][1:])) for hit in rig.hits()] == places
    assert bits(rig.out) == bits(train(job).out)
    assert output.count(FALLS_BACK) == 1 or action == "SIGKILL"
    assert "Traceback" not in output
    trained = Counter((rig.cli.folder / "faults" / "trained").read_text().splitlines())
    again = {line for line, times in trained.items() if times > 1}
    struck = {f"{hit['round']} {hit['client']}" for hit in rig.hits() if hit["phase"] == "adding"}
    assert len(trained) == 8 * job["rounds"] and again <= struck
    # A cut link loses a sum only if it is the one to the master.
    assert action == "SIGKILL" or len(again) <= 1
    assert traffic(rig.out)[-1] == (1, 1)


def test_workers_that_freeze_in_mid_transfer_change_no_bit(cli, train):
    job, rig = eight_sites(cli, rounds=2)
    rig.plan("SIGSTOP", "passing", 1, "c03")
    rig.plan("SIGSTOP", "adding", 2, "c04")
    rig.run("cluster.heartbeat_timeout=3").wait()
    assert len(rig.hits()) == 2
    assert bits(rig.out) == bits(train(job).out)
