"""The ε of several runs. With every client in every round, that of Gaussian noise has a closed form."""

import math
import shutil

import pytest
from scipy.optimize import brentq
from scipy.stats import norm

from fedloom.privacy.totals import describe_total
from support.jobs import PLAIN, merged

CLIENT = merged(PLAIN, {"privacy": {"clip": 0.1, "noise": 4.0, "delta": 1e-5}, "checkpoint": {"every": 1, "keep": 9}})
EXAMPLE = merged(CLIENT, {"privacy": {"unit": "example"}})


def exact(rounds):
    """Balle and Wang 2018, theorem 8."""
    mu = math.sqrt(rounds) / 4
    return brentq(lambda e: norm.cdf(mu / 2 - e / mu) - math.exp(e) * norm.cdf(-mu / 2 - e / mu) - 1e-5, 0, 50)


def spent(rounds):
    return pytest.approx(exact(rounds), rel=2e-3)


def test_a_run_from_init_shows_the_total_even_when_the_first_run_is_gone(train, caplog):
    first = train(CLIENT, rounds=3)
    assert "epsilon_total" not in first.history[-1] | first.summary
    second = train(CLIENT, init=first.out / "best.safetensors")
    assert [line["epsilon_total"] for line in second.history] == [spent(3), spent(4), spent(5)]
    assert second.history[-1]["epsilon"] == spent(2)
    assert f"it has spent epsilon {second.summary['epsilon_total']:.4g} at delta 1e-05" in caplog.text
    shutil.rmtree(first.out)
    assert train(CLIENT, init=first.out / "best.safetensors", out=second.out, rounds=3).summary[
        "epsilon_total"
    ] == spent(6)
    assert train(CLIENT, init=second.out).summary["epsilon_total"] == spent(8)


def test_forks_and_their_first_run_count_each_round_once(train, tmp_path):
    first = train(CLIENT, rounds=4)
    forks = [train(CLIENT, fork=f"{first.out}@2", rounds=rounds) for rounds in (3, 5)]
    assert (forks[1].history[-1]["epsilon"], forks[1].history[-1]["epsilon_total"]) == (spent(5), spent(7))
    others = [train(CLIENT).out, train(PLAIN).out, tmp_path / "not begun"]
    (sentence,) = describe_total([*(fork.out for fork in forks), first.out, *others])
    assert sentence.startswith("together, 4 private runs have spent epsilon ")
    assert float(sentence.split()[7]) == spent(4 + 1 + 3 + 2)


def test_runs_that_protect_examples_add_up(train):
    first = train(EXAMPLE, rounds=3)
    summary = train(EXAMPLE, init=first.out).summary
    assert summary["epsilon_total"] == pytest.approx(exact(3) + exact(2), rel=2e-3)
    assert summary["delta_total"] == 2e-5
    assert train(EXAMPLE, fork=f"{first.out}@3", rounds=4).summary["epsilon_total"] == spent(4)
    early = train(EXAMPLE, fork=f"{first.out}@1").summary
    assert early["epsilon_total"] == pytest.approx(exact(3) + exact(2), rel=2e-3)


def test_a_first_run_with_another_unit_or_none_is_named(train, caplog):
    run = train(EXAMPLE, init=train(CLIENT).out)
    assert "before this run, one private run has spent epsilon" in caplog.text
    assert [sentence.split()[-1] for sentence in describe_total([run.out])] == ["client", "example"]
    assert "had no privacy" not in caplog.text
    train(CLIENT, init=train(PLAIN).out)
    assert "had no privacy" in caplog.text
