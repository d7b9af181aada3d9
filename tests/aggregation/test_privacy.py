import hashlib
import hmac
import secrets
import shutil
import struct
from collections import defaultdict
from pathlib import Path
from typing import ClassVar

import pytest
import scipy.stats
import torch

import fedloom
from fedloom.dpsgd import accountant
from fedloom.model import noise
from fedloom.system.state_folder import find_privacy_folder
from support.federation import TABLE, write_table
from support.jobs import PLAIN, bits, forget_rounds_after, merged, write_job
from support.own_algorithms import Shouting, Wide
from support.reference import ODD, assert_weights, flat, gradient, seeded, setting

OWN = Path(__file__).parents[1] / "support" / "own_algorithms.py"
TERMS = {"clip": 0.05, "noise": 1.1, "delta": 1e-5}
PRIVATE = merged(PLAIN, {"privacy": TERMS, "clients_per_round": 0.5, "checkpoint": {"every": 1, "keep": 9}})


@pytest.fixture(autouse=True)
def known_secrets(monkeypatch):
    """Secrets differ from run to run, but not from one test session to the next."""
    made = iter(range(1, 100))
    random = secrets.token_bytes
    monkeypatch.setattr(secrets, "token_bytes", lambda size: bytes([next(made)]) * size if size == 32 else random(size))


@pytest.fixture
def watched():
    """An algorithm whose `cohorts` tell who trained, since no record of the run does."""

    class Watched(Shouting):
        cohorts: ClassVar = defaultdict(list)

        def train(self, client):
            self.cohorts[client.round].append(client.id)
            super().train(client)

    return Watched


def spends(rate, noise, rounds):
    return accountant.epsilon([accountant.Steps(rate, noise, rounds)], 1e-5)


@pytest.mark.parametrize("rate", [0.5, 1e-9])
def test_the_noise_is_gaussian_with_the_stated_deviation_even_for_an_empty_cohort(train, watched, rate):
    job = {"task": {"name": f"{OWN}:Wide"}, "algorithm": watched, "eval": {"every": 0}}
    run = train(PRIVATE, rounds=1, clients_per_round=rate, **job)
    noise = (flat(run.model) - flat(seeded(Wide().model))) / (1.1 * 0.05 / (rate * 4))
    assert noise.std() == pytest.approx(1, abs=0.01)
    assert scipy.stats.kstest(noise.numpy(), "norm").statistic < 0.01
    assert bool(watched.cohorts) == (rate > 0.1)


def test_no_client_moves_the_sum_by_more_than_the_clip(train, watched):
    job = {"algorithm": watched, "rounds": 4, "clients_per_round": 0.9}
    run = train(PRIVATE, privacy={"noise": 1e-7}, **job)
    model, x, clients = setting()
    for cohort in watched.cohorts.values():
        deltas = {c: 0.1 * gradient(model, x, clients[c]) for c in cohort}
        x = x - sum(d * (0.05 / d.norm() if d.norm() > 0.05 or c == "c01" else 1) for c, d in deltas.items()) / 3.6
    assert any("c01" in cohort for cohort in watched.cohorts.values())
    assert_weights(run, x)


def test_sampling_is_independent_and_does_not_follow_from_the_seed(train, watched):
    job = merged(PRIVATE, {"task": {"sizes": [1] * 40}, "rounds": 10, "clients_per_round": 10, "eval": {"every": 0}})

    def cohort_sizes():
        train(job, algorithm=watched)
        return [len(watched.cohorts.pop(round, [])) for round in range(1, 11)]

    one, other = cohort_sizes(), cohort_sizes()
    assert one != other
    assert len(set(one)) > 2
    assert 160 < sum(one + other) < 240


@pytest.mark.parametrize(("rate", "noise", "rounds"), [(0.1, 1.0, 30), (1.0, 5.0, 20), (0.5, 2, 7)])
def test_a_runs_epsilon_agrees_with_the_tighter_of_opacus_accountants(train, caplog, rate, noise, rounds):
    from opacus.accountants import PRVAccountant, RDPAccountant

    tight, loose = PRVAccountant(), RDPAccountant()
    tight.history = loose.history = [(noise, rate, rounds)]
    spent = train(PRIVATE, clients_per_round=rate, privacy={"noise": noise}, rounds=rounds).history[-1]["epsilon"]
    assert spent == pytest.approx(tight.get_epsilon(1e-5), rel=0.01)
    assert spent < 0.95 * loose.get_epsilon(1e-5)
    assert not [record for record in caplog.records if record.name == "absl"]


def test_epsilon_sets_the_noise_and_raising_rounds_buys_nothing(train, tmp_path):
    job = merged(PRIVATE, {"privacy": {"noise": None, "epsilon": 3.0}, "out": tmp_path / "run"})
    first = train(job, rounds=5)
    spent = [line["epsilon"] for line in first.history]
    assert spent == sorted(set(spent))
    assert 2.98 < spent[-1] <= 3
    before, again = bits(first.out), train(job, rounds=9)
    assert (again.summary["reason"], again.summary["rounds"], bits(again.out)) == ("privacy budget", 5, before)


def test_a_run_stops_at_its_budget_with_an_evaluation(train):
    run = train(PRIVATE, rounds=50, privacy={"epsilon": 6.0})
    rounds = run.summary["rounds"]
    assert run.summary["reason"] == "privacy budget"
    assert run.history[-1]["epsilon"] <= 6 < spends(0.5, 1.1, rounds + 1)
    assert "test" in run.history[-1]


def test_a_round_repeated_exactly_costs_nothing_more(cli, train, tmp_path):
    first = train(PRIVATE, rounds=4, out=tmp_path / "run")
    before = bits(first.out)
    forget_rounds_after(first.out, 1)
    cli("run", write_job(tmp_path, PRIVATE), "rounds=4", "cluster.workers=2")
    again = train(PRIVATE, rounds=4, out=first.out)
    assert bits(again.out) == before
    # What was released before the crash stays spent while its rounds are run again.
    assert [line["epsilon"] for line in again.history[2:]] == [first.history[-1]["epsilon"]] * 3


def test_a_round_repeated_with_other_data_gets_new_noise_and_is_charged(train, tmp_path):
    task = tmp_path / "task.py"
    task.write_text("from support.tasks import Plain\nclass Mine(Plain): pass\n")
    job = merged(PRIVATE, {"task": {"name": f"{task}:Mine"}, "clients_per_round": 1.0, "out": tmp_path / "run"})
    first = train(job)
    before = flat(first.model)
    forget_rounds_after(first.out, 1)
    task.write_text(task.read_text().replace("pass", "\n    def loss(self, o, t): return 0.5 * super().loss(o, t)"))
    again = train(job)
    assert again.history[-1]["epsilon"] == pytest.approx(spends(1.0, 1.1, 3), rel=1e-4)  # on another grid
    assert (flat(again.model) - before).norm() > 2 * 0.05, "further apart than two clipped means can be"


def test_a_run_that_starts_again_on_other_terms_keeps_what_it_spent(train):
    job = merged(
        PRIVATE, {"task": {"name": f"{OWN}:Wide"}, "rounds": 1, "clients_per_round": 1.0, "eval": {"every": 0}}
    )
    first, start = train(job, privacy={"noise": 3.0}), flat(seeded(Wide().model))
    before = flat(first.model) - start
    forget_rounds_after(first.out, -1)
    (first.out / "model.safetensors").unlink()
    again = train(job, privacy={"noise": 4.0}, out=first.out)
    assert again.history[-1]["epsilon"] == pytest.approx(spends(1.0, 2.4, 1))
    assert torch.cosine_similarity(before, flat(again.model) - start, 0).abs() < 0.02


def test_the_secret_is_not_in_the_run_folder_and_a_resume_without_it_changes_nothing(train, tmp_path, monkeypatch):
    out = train(PRIVATE).out
    folder = find_privacy_folder(out / "privacy")
    secret = (folder / "secret").read_bytes()
    files = {path: path.read_bytes() for path in out.rglob("*") if path.is_file() and path.name != ".lock"}
    assert not folder.is_relative_to(out)
    assert not any(secret in data or secret.hex().encode() in data for data in files.values())
    monkeypatch.setenv("FEDLOOM_STATE", str(tmp_path / "another user's"))
    with pytest.raises(fedloom.InputError, match=f"should be .*another user's/privacy/{folder.name}/secret"):
        train(PRIVATE, rounds=3, out=out)
    assert [path.name for path, data in files.items() if path.read_bytes() != data] in ([], ["roster.json"])


def test_a_moved_run_and_its_copy_share_one_ledger(train, tmp_path):
    moved = train(PRIVATE).out.rename(tmp_path / "moved")
    copy = shutil.copytree(moved, tmp_path / "copy")
    further = train(PRIVATE, rounds=5, out=moved)
    assert train(PRIVATE, rounds=3, out=copy).history[-1]["epsilon"] == pytest.approx(spends(0.5, 1.1, 5))
    assert bits(train(PRIVATE, rounds=5, out=copy).out) == bits(further.out)


def test_overwriting_a_run_keeps_its_ledger_and_begins_another(train):
    first = train(PRIVATE)
    ledger = find_privacy_folder(first.out / "privacy") / "ledger"
    before, model = ledger.read_bytes(), bits(first.out)
    again = fedloom.run(PRIVATE | {"out": first.out}, overwrite=True)
    assert ledger.read_bytes() == before and bits(again.out) != model
    assert again.history[-1]["epsilon"] == pytest.approx(spends(0.5, 1.1, 2))
    assert again.history[-1]["epsilon_total"] == pytest.approx(spends(0.5, 1.1, 4))


def test_a_ledger_that_lost_releases_past_the_checkpoint_is_damaged(train):
    out = train(PRIVATE, rounds=4).out
    forget_rounds_after(out, 1)
    ledger = find_privacy_folder(out / "privacy") / "ledger"
    whole = ledger.read_bytes()
    ledger.write_bytes(whole.rpartition(b"\n")[0])
    with pytest.raises(fedloom.InputError, match=f"{ledger} is missing or damaged"):
        train(PRIVATE, rounds=4, out=out)
    ledger.write_bytes(whole + b"\n5 0.5 1.")  # as a crash leaves it
    assert train(PRIVATE, rounds=5, out=out).history[-1]["epsilon"] == pytest.approx(spends(0.5, 1.1, 5))
    assert train(PRIVATE, rounds=6, out=out).history[-1]["epsilon"] == pytest.approx(spends(0.5, 1.1, 6))


def test_keys_and_draws_are_those_of_stored_runs():
    assert noise.key_for(b"secret", "noise", 3, 0.5) == hmac.digest(b"secret", b"noise 3 0.5", "sha256")
    words = struct.unpack("<3Q", hashlib.shake_256(b"key").digest(24))
    assert noise.uniform(b"key", 3).tolist() == [((word >> 12) + 0.5) / 2**52 for word in words]


@pytest.mark.parametrize(("limit", "size"), [("_DRAWS_AT_ONCE", 8), ("_MOVED_AT_ONCE", 8), ("_MOVED_AT_ONCE", 600)])
def test_noise_differs_between_stretches(monkeypatch, limit, size):
    monkeypatch.setattr(noise, limit, size)
    noise.add_noise(total := torch.zeros(2001, dtype=torch.float64), 1.0, b"key")
    assert total.all() and len(total.unique()) == len(total)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"task": {"name": f"{ODD}:Odd", "kind": "batchnorm"}}, "Use GroupNorm"),
        ({"task": {"name": f"{ODD}:Odd", "kind": "buffers"}, "clients_per_round": 1.0}, "training changed one"),
        ({"algorithm": "scaffold"}, "past any bound"),
        ({"algorithm": f"{OWN}:Chatty"}, "also sends"),
        ({"algorithm": f"{OWN}:Stranger"}, "must draw the cohort"),
        ({"server": {"weighting": "examples"}}, "counts the same"),
        ({"server": {"aggregate": "median"}}, "measured for a sum"),
        ({"client": {"state": "average"}}, "around privacy"),
        ({"stop": {"metric": "train.loss"}}, "Stop on a test metric"),
        ({"round": {"timeout": 60}}, "one slow client can push others out"),
        ({"privacy": {"delta": 0.25}}, "with 4 clients would allow all of some client's data to be published"),
        ({"privacy": {"delta": 1e-13}}, "too small to account for"),
        ({"privacy": {"noise": None}}, "give noise"),
        ({"privacy": {"noise": 0}}, "greater than 0"),
    ],
)
def test_what_would_void_the_guarantee_is_refused(train, changes, message):
    with pytest.raises(fedloom.InputError, match=message):
        train(PRIVATE, **changes)


def test_a_table_needs_public_scales_and_is_told_so(train, tmp_path):
    write_table(tmp_path / "heart.csv", 20)
    job = merged(TABLE, {"task": {"data": str(tmp_path / "heart.csv")}, "rounds": 1, "cluster": {"workers": 0}})
    job["privacy"] = {"clip": 1.0, "noise": 1.0, "delta": 1e-5}
    for scale in (None, {"age": [55, 9]}):
        with pytest.raises(fedloom.InputError, match=r"\[centre, spread\] in task\.scale"):
            train(job, task={"scale": scale})
    assert train(job, task={"scale": {"age": [55, 9], "chol": [240, 40]}}).history[-1]["epsilon"] > 0
