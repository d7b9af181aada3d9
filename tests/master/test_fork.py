"""Forks: all of a run's state goes on in another folder, and the run itself is only read."""

import shutil

import pytest

import fedloom
from fedloom.dpsgd import accountant
from fedloom.system.state_folder import find_privacy_folder
from support.jobs import FRAGILE, PLAIN, bits, lines, merged, results, weights, write_job
from support.silos import SECURE

KEPT = {"rounds": 4, "checkpoint": {"every": 1, "keep": 9}, "cluster": {"workers": 0}}
JOB = merged(FRAGILE, KEPT)
SIMPLE = merged(PLAIN, KEPT)
SPARSE = {"name": "topk", "fraction": 0.2, "error_feedback": True, "download": True}


def contents(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


@pytest.mark.parametrize(
    "changes",
    [
        {"algorithm": "scaffold", "client": {"state": "keep", "steps": 2}},
        {"client": {"local": "5.*", "state": "keep"}, "eval": {"every": 1}},
        {"asynchronous": {"buffer": 3}, "simulate": {"dropout": 0.1}, "cluster": {"group_size": None}},
        {"compression": SPARSE, "cluster": {"group_size": None}},
    ],
    ids=["state at the master", "state at the site", "buffered", "residuals"],
)
def test_a_fork_that_changes_nothing_ends_as_the_run_did(train, changes):
    job = merged(JOB, changes)
    first = train(job)
    before = contents(first.out)
    fork = train(job, fork=f"{first.out}@2")
    assert contents(first.out) == before
    assert (bits(fork.out), results(fork.out), fork.summary) == (bits(first.out), results(first.out), first.summary)
    assert lines(fork.out)[:3] == lines(first.out)[:3] and lines(fork.out)[3] != lines(first.out)[3], "by its seconds"

    longer = train(job, rounds=5)
    shutil.rmtree(first.out)
    assert bits(train(job, rounds=5, out=fork.out).out) == bits(longer.out)


def test_a_new_rate_holds_from_the_next_round_and_momentum_is_kept(cli, train, tmp_path):
    job = merged(SIMPLE, {"server": {"optimizer": {"momentum": 0.9}}})
    cli("run", path := write_job(tmp_path, job))
    arguments = ("run", path, "--from", "run@2", "client.optimizer.lr=0.05", "cluster.workers=2", "out=new")
    assert "client.optimizer.lr was 0.1 and is now 0.05" in cli(*arguments)
    halved = train(job, client={"schedule": {"name": "step", "gamma": 0.5, "every": 2}})
    assert bits(tmp_path / "new") == bits(halved.out) != bits(tmp_path / "run")
    assert "forking" not in cli(*arguments)
    assert "fork was" in cli(*arguments[:3], "run@3", *arguments[4:], code=2)

    cli("sweep", path, "--from", "run@2", "client.optimizer.lr=0.05,0.1", "out=forks")
    assert bits(tmp_path / "forks" / "client.optimizer.lr=0.05") == bits(halved.out)
    assert "It keeps 1, 2, 3, 4" in cli("sweep", path, "--from", "run@5", "seed=0,1", "rounds=9", "out=none", code=2)
    assert not (tmp_path / "none").exists()


def test_another_algorithm_or_server_optimizer_starts_its_own_state(train, caplog):
    job = merged(SIMPLE, {"server": {"weighting": "examples"}})
    first = train(job, server={"optimizer": "adam"})
    plain, corrected = (train(job, fork=f"{first.out}@2", algorithm=name, rounds=3) for name in ("fedavg", "scaffold"))
    assert "keeps other state" in caplog.text
    # SCAFFOLD's first round, with all variates at zero, is FedAvg's.
    assert bits(corrected.out) == bits(plain.out)
    plain, corrected = (
        train(job, out=run.out, algorithm=name) for run, name in ((plain, "fedavg"), (corrected, "scaffold"))
    )
    assert not weights(plain.out)["0.weight"].equal(weights(corrected.out)["0.weight"])
    with pytest.raises(fedloom.InputError, match="cannot take over the state of scaffold"):
        train(job, fork=f"{corrected.out}@3", algorithm="feddyn")


def test_what_a_fork_cannot_do_is_refused_and_can_be_mended(train, tmp_path):
    job = merged(SIMPLE, {"client": {"optimizer": "adam", "state": "keep"}})
    first, out = train(job).out, tmp_path / "fork"
    before = contents(first)
    for changes, message in [
        ({"fork": str(first)}, "RUN@ROUND"),
        ({"fork": f"{tmp_path}/nowhere@1"}, "It keeps none"),
        ({"rounds": 1}, "begins after round 2"),
        ({"out": first}, "a folder of its own"),
        ({"out": first / "inside"}, "a folder of its own"),
        ({"client": {"local": "2.*"}}, "client.local was"),
        ({"client": {"optimizer": "rmsprop"}}, "client.switch"),
        ({"client": {"state_at": "site"}}, "Set client.state_at: master"),
        ({"algorithm": "pooled"}, "cannot take over"),
        ({"privacy": {"clip": 1, "noise": 1, "delta": 1e-5}}, "cannot add or remove privacy"),
        ({"task": {"hidden": 7}}, "model has changed"),
    ]:
        with pytest.raises(fedloom.InputError, match=message):
            fedloom.run(merged(job | {"fork": f"{first}@2", "out": out}, changes))
    with pytest.raises(fedloom.InputError, match="a folder of its own"):
        fedloom.run(job | {"fork": f"{first}@2", "out": first}, overwrite=True)
    assert contents(first) == before
    assert bits(train(job, fork=f"{first}@2", out=out).out) == bits(first)

    next(first.glob("checkpoints/clients/*/*/2-*")).write_bytes(b"damaged")
    with pytest.raises(fedloom.InputError, match="damaged"):
        train(job, fork=f"{first}@2")


def test_a_fork_that_keeps_no_clients_state_takes_none(train):
    first = train(SIMPLE, client={"optimizer": "adam", "state": "keep", "state_at": "site"})
    fork = train(SIMPLE, fork=f"{first.out}@2")
    assert fork.summary["rounds"] == 4 and not list(fork.out.glob("checkpoints/clients/*"))


def test_a_fork_says_when_it_lacks_a_sites_folder_and_shares_one_without_harm(train, tmp_path):
    job = merged(SIMPLE, {"client": {"local": "2.*"}})
    first = train(job).out
    (first / "site").rename(moved := tmp_path / "moved")
    with pytest.raises(fedloom.InputError, match="needs the sites' folders at hand"):
        train(job, fork=f"{first}@2")
    before = {path: content for path, (_, content) in contents(moved).items()}
    fork = train(job, fork=f"{first}@2", cluster={"site_dir": moved}, checkpoint={"keep": 1})
    assert results(fork.out) == results(first)
    assert before.items() < {path: content for path, (_, content) in contents(moved).items()}.items()


def test_client_privacy_goes_on_from_what_was_spent_with_other_noise(train):
    job = merged(SIMPLE, {"privacy": {"clip": 1, "noise": 1, "delta": 1e-5}})
    first = train(job)
    before = contents(first.out)
    same, other = train(job, fork=f"{first.out}@2"), train(job, fork=f"{first.out}@2", privacy={"noise": 2})
    assert contents(first.out) == before
    assert [line["epsilon"] for line in same.history] == [line["epsilon"] for line in first.history]
    assert bits(same.out) != bits(first.out)
    rounds = [accountant.Steps(1.0, 1.0, 2), accountant.Steps(1.0, 2.0, 2)]
    assert other.history[-1]["epsilon"] == pytest.approx(accountant.epsilon(rounds, 1e-5))
    tight = train(job, fork=f"{first.out}@2", privacy={"epsilon": first.history[3]["epsilon"] + 0.01})
    assert (tight.summary["reason"], tight.summary["rounds"]) == ("privacy budget", 3)

    with pytest.raises(fedloom.InputError, match=r"privacy\.delta is 0\.5"):
        train(job, fork=f"{first.out}@2", privacy={"delta": 0.5})
    (find_privacy_folder(first.out / "privacy") / "ledger").write_text("")
    with pytest.raises(fedloom.InputError, match="ledger"):
        train(job, fork=f"{first.out}@2")


def test_example_privacy_goes_on_from_what_was_spent_with_other_noise(train):
    job = merged(SIMPLE, {"privacy": {"unit": "example", "clip": 1, "noise": 1, "delta": 1e-5}})
    first = train(job)
    before = contents(first.out)
    same = train(job, fork=f"{first.out}@2")
    assert contents(first.out) == before
    assert [line["epsilon"] for line in same.history] == [line["epsilon"] for line in first.history]
    assert bits(same.out) != bits(first.out)

    spent = train(job, privacy={"epsilon": first.history[2]["epsilon"] + 0.01})
    assert spent.summary["rounds"] == 2
    assert train(job, fork=f"{spent.out}@2").history[-1]["epsilon"] == first.history[-1]["epsilon"]


def test_residuals_may_begin_at_a_fork_or_change_their_codec_but_are_never_dropped(train):
    first = train(SIMPLE, compression={"name": "topk", "fraction": 0.2})
    sparse = train(SIMPLE, fork=f"{first.out}@1", compression=SPARSE)
    # With a fraction of 1, what was held back arrives in the next round. A start from the weights alone lacks it.
    at_round_2 = train(SIMPLE, fork=f"{sparse.out}@2", compression=SPARSE, rounds=2).out
    whole = SPARSE | {"fraction": 1.0}
    fork = train(SIMPLE, fork=f"{sparse.out}@2", compression=whole, rounds=3)
    anew = train(SIMPLE, init=at_round_2, compression=whole, rounds=1)
    assert (weights(fork.out)["0.weight"] - weights(anew.out)["0.weight"]).abs().max() > 1e-4
    for key in ("error_feedback", "download"):
        with pytest.raises(fedloom.InputError, match=f"cannot drop compression.{key}"):
            train(SIMPLE, fork=f"{sparse.out}@2", compression=SPARSE | {key: False})


def test_a_buffered_run_on_the_real_clock_keeps_its_first_arrivals(train):
    job = merged(SIMPLE, {"asynchronous": {"buffer": 2}})
    first = train(job)
    fork = train(job, fork=f"{first.out}@2", asynchronous={"staleness": 1.0}, rounds=5)
    theirs, ours = ((run.out / "arrivals.jsonl").read_text().splitlines() for run in (first, fork))
    assert ours[:2] == theirs[:2] and fork.summary["rounds"] == 5
    with pytest.raises(fedloom.InputError, match=r"asynchronous\.buffer was 2"):
        train(job, fork=f"{first.out}@2", asynchronous={"buffer": 3})


def test_secure_sites_remember_in_a_fork_which_sums_they_have_opened(cli, tmp_path):
    changes = {"task": {"clients": 1}, "cluster": {"workers": 4}, "client": {"state": "keep"}, "eval": {"every": 0}}
    cli("run", path := write_job(tmp_path, merged(SECURE, changes), checkpoint=KEPT["checkpoint"]))
    before, fork = contents(tmp_path / "run"), ("run", path, "--from", "run@1")
    cli(*fork, "out=same")
    assert bits(tmp_path / "same") == bits(tmp_path / "run")
    assert {key.stat().st_mode & 0o777 for key in tmp_path.glob("same/site/*/sums/identity.key")} == {0o600}
    assert "has opened this sum before" in cli(*fork, "compression=int8", "out=coarser", code=2)
    assert "add or remove server.aggregate: secure" in cli(*fork, "server.aggregate=mean", "out=plain", code=2)
    assert contents(tmp_path / "run") == before
