"""`privacy.seed`: a run that repeats, and that nothing takes for private."""

import json
import re
from pathlib import Path

import pytest

import fedloom
from fedloom.config.jobfile import load_job
from fedloom.config.protections import check_protections
from fedloom.dpsgd import accountant
from fedloom.federation import policy
from fedloom.privacy.totals import describe_total
from fedloom.report.record import RunHistory
from fedloom.report.run import RunReader, scalars_of
from fedloom.report.status_file import folder_status
from fedloom.report.wording import status_text
from support.jobs import PLAIN, bits, merged, results, write_job
from support.own_algorithms import Wide
from support.reference import flat, seeded

OWN = Path(__file__).parents[1] / "support" / "own_algorithms.py"
TERMS = {"clip": 0.05, "noise": 1.1, "delta": 1e-5}
PRIVATE = merged(PLAIN, {"privacy": TERMS, "clients_per_round": 0.5, "checkpoint": {"every": 1, "keep": 9}})
SIMULATED = merged(PRIVATE, {"privacy": {"seed": 0}})


def spends(*steps):
    return accountant.epsilon([accountant.Steps(*one) for one in steps], 1e-5)


@pytest.mark.parametrize("clip", [0.05, "adaptive"])
def test_it_repeats_elsewhere_and_through_a_resume_with_no_secret(train, tmp_path, monkeypatch, clip):
    job = merged(SIMULATED, {"privacy": {"clip": clip}, "rounds": 3, "eval": {"every": 1}})
    monkeypatch.setenv("FEDLOOM_STATE", str(tmp_path / "state"))
    first = train(job)
    monkeypatch.setenv("FEDLOOM_STATE", str(tmp_path / "other state"))
    moved = train(job, rounds=2).out.rename(tmp_path / "moved")
    again = train(job, out=moved)
    assert bits(again.out) == bits(first.out)
    assert results(again.out) == results(first.out)
    assert bits(train(job, privacy={"seed": 1}).out) != bits(first.out)
    assert not [*tmp_path.glob("*state"), *tmp_path.glob("*/privacy")]


def test_a_notional_cohort_scales_the_noise_and_not_the_epsilon(train):
    job = merged(SIMULATED, {"task": {"name": f"{OWN}:Wide"}, "rounds": 1, "eval": {"every": 0}})
    start = flat(seeded(Wide().model))
    for terms, deviation in [
        ({}, 1.1 * 0.05 / 2),
        ({"cohort": 50}, 1.1 * 0.05 / 50),
        ({"cohort": 50, "clip": "adaptive"}, (1.1**-2 - 5**-2) ** -0.5 * 0.1 / 50),
    ]:
        run = train(job, privacy=terms)
        assert (flat(run.model) - start).std() == pytest.approx(deviation, rel=0.01)
        assert run.history[-1]["simulated_epsilon"] == spends((0.5, 1.1, 1))


def test_a_budget_sets_the_noise_and_ends_the_run(train):
    run = train(SIMULATED, privacy={"noise": None, "epsilon": 3.0, "rounds": 2}, rounds=5)
    assert (run.summary["reason"], run.summary["rounds"]) == ("privacy budget", 2)
    assert 2.98 < run.history[-1]["simulated_epsilon"] <= 3


def test_no_output_has_an_epsilon(train):
    run = train(SIMULATED, init=train(PRIVATE).out)
    reader = RunReader(run.out)
    shown = [run.history, run.summary, RunHistory(reader, "run").last, list(map(scalars_of, reader.lines()))]
    assert set(re.findall(r"\w*epsilon\w*", json.dumps(shown))) == {"simulated_epsilon"}
    assert "\nsimulated epsilon " in status_text(folder_status(reader))
    assert describe_total([run.out]) == []


def test_a_sweeps_output_and_table_have_only_the_simulated_epsilon(cli, tmp_path):
    printed = cli("sweep", write_job(tmp_path, SIMULATED, out="swept"), "privacy.seed=0,1")
    texts = [printed, (tmp_path / "swept" / "results.csv").read_text()]
    assert len({bits(run) for run in (tmp_path / "swept").glob("privacy.seed=*")}) == 2
    for text in texts:
        assert re.search("simulated.{1,2}epsilon", text)
        assert "epsilon" not in re.sub("simulated.{1,2}epsilon", "", text)


def test_a_private_run_that_starts_from_it_counts_nothing_and_warns(train, caplog):
    run = train(PRIVATE, init=train(SIMULATED).out)
    assert "was a simulation, so no epsilon covers" in caplog.text
    assert "epsilon_total" not in run.history[-1]


def test_a_fork_of_it_adds_up_its_simulated_epsilon(train):
    fork = train(SIMULATED, fork=f"{train(SIMULATED).out}@2", rounds=3, privacy={"noise": 2.0})
    assert fork.history[-1]["simulated_epsilon"] == spends((0.5, 1.1, 2), (0.5, 2.0, 1))


@pytest.mark.parametrize(("first", "then"), [(SIMULATED, PRIVATE), (PRIVATE, SIMULATED)])
def test_neither_a_fork_nor_a_resume_turns_one_kind_into_the_other(train, first, then):
    out = train(first).out
    with pytest.raises(fedloom.InputError, match=r"a fork cannot add or remove privacy\.seed"):
        train(then, fork=f"{out}@2", rounds=3)
    with pytest.raises(fedloom.InputError, match=r"privacy\.seed was"):
        train(then, out=out, rounds=3)


def test_a_worker_whose_own_job_is_private_refuses_it():
    with pytest.raises(fedloom.InputError, match="is a simulation that protects nobody"):
        check_protections(own=load_job(PRIVATE).job, agreed=load_job(SIMULATED).job)


@pytest.mark.parametrize("rule", [{"require": "example_privacy"}, {"max_epsilon": 100}])
def test_a_site_that_wants_privacy_refuses_it(rule):
    job = load_job(SIMULATED, {"cluster.transport": "grpc"}).job
    with pytest.raises(policy.PolicyRefusal, match="the site wants example-level privacy"):
        policy.check(job, policy.SiteSettings(policy=rule))


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ({"unit": "example", "seed": 0}, "seed is for the unit client"),
        ({"cohort": 100}, "for simulations alone"),
        ({"seed": False}, r"privacy\.seed: give a number"),
        ({"clip": True}, r"privacy\.clip: give a number"),
        ({"clip": "auto"}, r"privacy\.clip: give a number above 0, or adaptive"),
    ],
)
def test_keys_that_would_weaken_real_noise_are_refused(train, terms, message):
    with pytest.raises(fedloom.InputError, match=message):
        train(PRIVATE, privacy=terms)
