import math
import re
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fedloom.algorithms.kseed.algorithm import FedKSeed, importance
from fedloom.errors import InputError
from fedloom.launch.load import load_program
from support.jobs import bits, lines, merged, results, weights, write_job
from support.processes import free_address

PARTS = Path(__file__).with_name("kseed_parts.py")
SMALL = {
    "task": {"name": f"{PARTS}:Small"},
    "rounds": 4,
    "clients_per_round": 4,
    "algorithm": {"name": "fedkseed", "seeds": 64, "eps": 0.01},
    "client": {"optimizer": {"name": "sgd", "lr": 0.02}, "steps": 6, "batch_size": 3},
    "eval": {"every": 2},
    "cluster": {"workers": 0, "group_size": 2, "device": "cpu"},
}


def line_job(**xs):
    client = {"optimizer": {"name": "sgd", "lr": 0.1}, "batch_size": 1}
    task = {"name": f"{PARTS}:Line", "xs": xs}
    return SMALL | {"task": task, "rounds": 1, "clients_per_round": 1.0, "client": client}


def watched(folder, **options):
    return {"name": f"{PARTS}:Watched", "folder": str(folder), **options}


def state(run):
    return load_file(max((run / "checkpoints").glob("round-*")) / "state.safetensors")


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, 1 - 0.1 * (1 / 4 * 1 + 3 / 4 * 9)),
        ({"server": {"weighting": "uniform"}}, 1 - 0.1 * (1 + 9) / 2),
        ({"server": {"optimizer": {"lr": 2}}}, 1 - 0.2 * 7),
        ({"rounds": 2, "client": {"schedule": {"name": "exponential", "gamma": 0.5}}}, 1 - 0.15 * 7),
        ({"rounds": 2, "client": {"switch": {"round": 2, "optimizer": {"lr": 0.3}}}}, 1 - 0.4 * 7),
        ({"client": {"accumulate": 3}}, 1 - 0.1 * (1 / 4 * 1 + 3 / 4 * 3)),
        ({"client": {"optimizer": {"lr": 0}}, "algorithm": {"pro": True}}, 1),
    ],
)
def test_a_round_by_hand(train, changes, expected):
    run = train(line_job(a=[1], b=[2, 3, 4]), **changes)
    assert weights(run.out)["weight"].item() == pytest.approx(expected, abs=1e-6)


def test_bad_steps_are_skipped_counted_and_kept_out_of_the_loss(train):
    job = line_job(a=[2, "nan", "inf", 1000], b=["nan"] * 4)
    run = train(job, algorithm={"clip": 1.0, "eps": 0.001})
    assert run.history[-1]["counts"] == {"skipped_steps": 7}
    assert run.history[-1]["train"]["loss"] == pytest.approx(2, abs=0.003)
    assert weights(run.out)["weight"].item() == pytest.approx(1 - 0.1 * 2 / 2)


def test_a_round_of_nothing_but_skipped_steps_leaves_the_model(cli, tmp_path):
    cli("run", write_job(tmp_path, line_job(a=["nan"]), cluster={"workers": 1}))
    assert lines(tmp_path / "run")[-1]["counts"] == {"skipped_steps": 1}
    assert weights(tmp_path / "run")["weight"].item() == 1


def test_progress_shows_each_step_and_the_line_has_peak_memory(cli, tmp_path):
    output = cli("run", write_job(tmp_path, line_job(a=[2, "nan"]), algorithm={"eps": 1e-6}, log={"every": 2}))
    assert re.search(r"'a'.*step 2.*loss 2\b", output)
    assert all(peaks["allocated"] > 0 for peaks in lines(tmp_path / "run")[-1]["memory"].values())


@pytest.mark.parametrize("directions", ["sign", "gaussian"])
def test_a_trained_model_equals_the_rebuild_from_its_records(train, tmp_path, directions):
    algorithm = watched(tmp_path, directions=directions)
    run = train(SMALL, algorithm=algorithm, rounds=2, clients_per_round=1, client={"steps": 50})
    before, trained = (load_file(tmp_path / f"{round}.safetensors") for round in (1, 2))
    for name, rebuilt in run.model.named_parameters():
        torch.testing.assert_close(rebuilt, trained[name], rtol=0, atol=2e-6)
        assert (trained[name] - before[name]).abs().max() > 1e-3


@pytest.mark.parametrize(
    ("dtype", "options"), [("float32", {}), ("float32", {"pro": True, "directions": "gaussian"}), ("bfloat16", {})]
)
def test_it_learns(train, dtype, options):
    run = train(SMALL, task={"dtype": dtype}, algorithm=options, rounds=8, client={"steps": 20})
    assert run.history[-1]["test"]["loss"] < 0.7 * run.history[0]["test"]["loss"]
    assert weights(run.out)["0.weight"].dtype == getattr(torch, dtype)


def test_a_round_costs_under_18_kilobytes_and_a_checkpoint_holds_the_scalars(train):
    run = train(SMALL | {"algorithm": "fedkseed"}, rounds=1, clients_per_round=1, client={"steps": 200})
    line = run.history[-1]
    position = 8  # where the client stopped in its data
    assert (line["bytes_down"], line["bytes_up"]) == (4096 * 4, 200 * (2 + 4) + position)
    assert [tensor.shape for tensor in state(run.out).values()] == [(4096,)]


@pytest.mark.parametrize("changes", [{"algorithm": {"pro": True}}, {"task": {"dtype": "bfloat16"}}])
def test_the_bits_do_not_depend_on_workers_or_transport(train, cli, tmp_path, changes):
    job = merged(SMALL, changes)
    alone = train(job)
    for workers, transport in [(1, "grpc"), (3, "gloo")]:
        cli("run", write_job(tmp_path, job, out=transport, cluster={"workers": workers, "transport": transport}))
        assert bits(tmp_path / transport) == bits(alone.out)
        assert results(tmp_path / transport) == results(alone.out)


def test_the_bits_outlast_a_killed_worker_a_killed_master_and_a_late_worker(train, cli, tmp_path):
    job = merged(SMALL, {"algorithm": watched(tmp_path, pro=True), "checkpoint": {"every": 1}})
    expected = bits(train(job).out)
    (tmp_path / "kill-3").touch()
    path, address = write_job(tmp_path, job, cluster={"workers": 1}), free_address()
    master = cli.start("master", path, "--listen", address)
    cli.start("worker", path, "--master", address).wait(-signal.SIGKILL)
    master.until(lambda: (tmp_path / "run/checkpoints/round-000002").exists())
    master.kill()
    assert not (tmp_path / "run/model.safetensors").exists()
    master = cli.start("master", path, "--listen", address)
    cli("worker", path, "--master", address)
    master.wait()
    assert bits(tmp_path / "run") == expected


def test_init_is_the_start_on_every_worker(train, cli, tmp_path):
    first = train(line_job(a=[2]))
    cli("run", write_job(tmp_path, line_job(a=[3]), init=str(first.out), rounds=2, cluster={"workers": 1}))
    assert [line["train"]["loss"] for line in lines(tmp_path / "run")[-2:]] == pytest.approx([2.4, 1.5], abs=0.04)
    assert weights(tmp_path / "run")["weight"].item() == pytest.approx(1 - 0.2 - 0.6, abs=1e-6)


def test_a_worker_with_other_starting_weights_is_refused(cli, tmp_path):
    path, address = write_job(tmp_path, SMALL, cluster={"workers": 2}), free_address()
    cli.start("master", path, "--listen", address)
    cli.start("worker", path, "--master", address).until("joined")
    output = cli("worker", path, "--master", address, "task.drift=1e-4", code=2)
    assert "'0.bias'" in output and "checksum" in output


def test_importance_by_hand():
    # The means are 1, 5, unseen and 3, which scale to 0, 1, ½ and ½.
    found = importance(torch.tensor([2.0, 5, 0, 9]).double(), torch.tensor([2, 1, 0, 3]))
    powers = [1, math.e, math.e**0.5, math.e**0.5]
    assert found.tolist() == pytest.approx([power / sum(powers) for power in powers])


@pytest.mark.parametrize("visits", [[0, 0, 0, 0], [0, 1, 0, 0], [1, 1, 0, 1]])
def test_importance_is_even_while_nothing_sets_seeds_apart(visits):
    assert importance(0.1 * torch.tensor(visits).double(), torch.tensor(visits)).tolist() == [0.25] * 4


def test_pro_counts_gradients_not_steps(train):
    schedule = {"schedule": {"name": "exponential", "gamma": 0.5}}
    run = train(line_job(a=[-3, 1]), rounds=2, algorithm={"pro": True, "seeds": 1}, client=schedule)
    assert state(run.out)["state/visits"].item() == 4
    assert state(run.out)["state/magnitudes"].item() == pytest.approx(8)


def test_pro_draws_seeds_by_importance(train, tmp_path):
    algorithm = watched(tmp_path, pro=True, seeds=2)
    train(SMALL, algorithm=algorithm, rounds=2, clients_per_round=1, client={"steps": 400})
    first, second = (load_file(tmp_path / f"{round}.safetensors") for round in (1, 2))
    stronger = max((0, 1), key=lambda j: first["amounts"][first["seeds"] == j].abs().mean())
    assert (first["seeds"] == stronger).float().mean() == pytest.approx(0.5, abs=0.08)
    assert (second["seeds"] == stronger).float().mean() == pytest.approx(math.e / (1 + math.e), abs=0.08)


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"client": {"optimizer": {"momentum": 0.9}}}, "client.optimizer.momentum"),
        ({"client": {"optimizer": {"weight_decay": 0.01}}}, "client.optimizer.weight_decay"),
        ({"client": {"optimizer": "adam"}}, "client.optimizer"),
        ({"client": {"switch": {"round": 2, "optimizer": "adam"}}}, "client.switch.optimizer"),
        ({"client": {"clip": 1}}, "client.clip"),
        ({"client": {"state": "keep"}}, "client.state"),
        ({"server": {"optimizer": "fedadam"}}, "server.optimizer"),
        ({"server": {"optimizer": {"momentum": 0.9}}}, "server.optimizer.momentum"),
        ({"cluster": {"parallel": "fsdp", "workers": 1}}, "cluster.parallel"),
        ({"algorithm": {"seeds": 0}}, "algorithm.seeds"),
        ({"algorithm": {"seeds": 2**15 + 1}}, "algorithm.seeds"),
        ({"algorithm": {"eps": 0}}, "algorithm.eps"),
        ({"algorithm": {"eps": math.nan}}, "algorithm.eps"),
        ({"algorithm": {"clip": -1}}, "algorithm.clip"),
        ({"algorithm": {"directions": "normal"}}, "algorithm.directions"),
    ],
)
def test_settings_with_no_meaning_are_refused_by_name(train, changes, key):
    with pytest.raises(InputError, match=key):
        train(SMALL, **changes)


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[3].glob("examples/fedkseed*.yaml")), ids=lambda p: p.stem
)
def test_the_examples_are_valid_jobs(path):
    program = load_program(path, [])
    program.algorithm.build().check(program.job)
    assert program.algorithm.cls is FedKSeed
