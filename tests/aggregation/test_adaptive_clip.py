"""`privacy.clip: adaptive`: the bound follows a quantile, and its votes are paid for with the deltas."""

import math
from pathlib import Path

import pytest
import torch

import fedloom
from fedloom.aggregation import adaptive_clip, noisy_mean
from fedloom.config.training import AdaptiveClip
from fedloom.dpsgd import accountant
from support.jobs import PLAIN, bits, forget_rounds_after, merged
from support.own_algorithms import Wide
from support.reference import assert_weights, flat, gradient, seeded, setting

OWN = Path(__file__).parents[1] / "support" / "own_algorithms.py"
TERMS = {"clip": {"name": "adaptive", "start": 0.05}, "noise": 1.1, "delta": 1e-5}
ADAPTIVE = merged(PLAIN, {"privacy": TERMS, "checkpoint": {"every": 1, "keep": 9}, "eval": {"every": 0}})


class Known(fedloom.Algorithm):
    """The client cNN sends a delta of the norm NN + 1, and does not train."""

    def train(self, client):
        pass

    def upload(self, client):
        delta = torch.zeros_like(client.message["parameters"])
        delta[0] = int(client.id[1:]) + 1
        return {"parameters": delta}


def bounds(run):
    return [line["clip"] for line in run.history]


def test_without_its_noise_a_run_is_the_papers_loop(train, monkeypatch):
    for module in (noisy_mean, adaptive_clip):
        monkeypatch.setattr(module, "add_noise", lambda total, deviation, key: None)
    run = train(ADAPTIVE, rounds=8, privacy={"clip": TERMS["clip"] | {"quantile": 0.7}}, eval={"every": 8})
    model, x, clients = setting()
    expected = [0.05]
    shares = set()
    for _ in range(8):
        bound = expected[-1]
        deltas = [0.1 * gradient(model, x, data) for data in clients.values()]
        share = sum(float(delta.norm()) <= bound for delta in deltas) / 4
        shares.add(share)
        x = x - sum(delta * min(1, bound / delta.norm()) for delta in deltas) / 4
        expected.append(bound * math.exp(-0.2 * (share - 0.7)))
    assert len(shares) > 1
    assert bounds(run) == pytest.approx([0.05, *expected[:-1]])
    assert_weights(run, x)


@pytest.mark.parametrize(("quantile", "start"), [(0.25, 20.0), (0.75, 5.0)])
def test_the_bound_finds_the_quantile(train, quantile, start):
    terms = {"clip": {"name": "adaptive", "quantile": quantile, "start": start}, "noise": 0.5, "seed": 1}
    job = {"task": {"sizes": [1] * 16}, "algorithm": Known, "rounds": 60, "checkpoint": {"every": 100}}
    found = bounds(train(ADAPTIVE, privacy=terms, **job))
    assert 16 * quantile - 1 < sum(found[-10:]) / 10 < 16 * quantile + 2


@pytest.mark.parametrize(("noise", "cohort", "votes"), [(1.1, 4, 1.1), (1.0, 1000, 50)])
def test_the_votes_and_the_deltas_together_cost_what_the_jobs_noise_does(noise, cohort, votes):
    deviations = adaptive_clip.split_noise(noise, cohort)
    assert deviations.votes == votes
    # One client moves the deltas' sum by one bound, and the votes' sum by a half.
    assert math.hypot(1 / deviations.deltas, 0.5 / deviations.votes) == pytest.approx(1 / noise)


def test_the_votes_and_the_deltas_get_that_noise_independently(train, monkeypatch):
    calls = []
    add_noise = adaptive_clip.add_noise

    def watched(total, deviation, key):
        calls.append((len(total), deviation, key))
        add_noise(total, deviation, key)

    for module in (noisy_mean, adaptive_clip):
        monkeypatch.setattr(module, "add_noise", watched)
    run = train(ADAPTIVE, rounds=1, task={"name": f"{OWN}:Wide"})
    noise = flat(run.model) - flat(seeded(Wide().model))
    assert noise.std() == pytest.approx(1.1 / 0.75**0.5 * 0.05 / 4, rel=0.02)
    (_, _, key), (size, deviation, key_of_votes) = calls
    assert (size, deviation) == (1, 1.1)
    assert key != key_of_votes
    assert run.history[-1]["epsilon"] == accountant.epsilon([accountant.Steps(1.0, 1.1, 1)], 1e-5)


def test_a_resume_takes_the_bound_from_the_checkpoint_and_replays_for_free(train):
    first = train(ADAPTIVE, rounds=4)
    model = bits(first.out)
    found = bounds(first)
    spent = first.history[-1]["epsilon"]
    forget_rounds_after(first.out, 2)
    again = train(ADAPTIVE, rounds=4, out=first.out)
    assert (bits(again.out), bounds(again), again.history[-1]["epsilon"]) == (model, found, spent)
    assert len(set(found)) == 4


def test_other_votes_on_the_same_sum_get_new_noise_and_are_charged(train, monkeypatch):
    first = train(ADAPTIVE, rounds=2)
    model = bits(first.out)
    forget_rounds_after(first.out, 1)
    clip_norm = noisy_mean.clip_norm
    monkeypatch.setattr(noisy_mean, "clip_norm", lambda delta, bound: clip_norm(delta, bound) is None)
    again = train(ADAPTIVE, rounds=2, out=first.out)
    assert bits(again.out) != model
    three_rounds = accountant.epsilon([accountant.Steps(1.0, 1.1, 3)], 1e-5)
    assert again.history[-1]["epsilon"] == pytest.approx(three_rounds, rel=1e-3)


def test_a_fork_goes_on_with_the_bound_unless_it_names_another(train):
    first = train(ADAPTIVE, rounds=3)
    fork = {"fork": f"{first.out}@2", "rounds": 3}
    assert bounds(train(ADAPTIVE, **fork))[-1] == bounds(first)[-1]
    assert bounds(train(ADAPTIVE, privacy={"clip": {"name": "adaptive", "start": 2}}, **fork))[-1] == 2
    fixed = train(ADAPTIVE, privacy={"clip": 1e-9}, **fork)
    before = train(ADAPTIVE, fork=f"{first.out}@2", rounds=2)
    assert_weights(fixed, flat(before.model))


def test_compressed_deltas_vote_and_are_clipped_as_they_are_decoded(train):
    job = merged(ADAPTIVE, {"privacy": {"seed": 0}, "rounds": 3})
    plain = train(job)
    compressed = train(job, compression="int8")
    assert bounds(compressed) == bounds(plain)
    assert 0 < (flat(compressed.model) - flat(plain.model)).abs().max() < 1e-3


@pytest.mark.parametrize(("share", "bound"), [(1e9, 1e-12), (-1e9, 1e12)])
def test_no_noise_takes_the_bound_out_of_range(share, bound):
    assert adaptive_clip.next_bound(AdaptiveClip(name="adaptive"), 0.1, share) == pytest.approx(bound, abs=0, rel=1e-9)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ({"unit": "example"}, "privacy: an adaptive clip .* is for the unit client"),
        ({"clip": {"name": "adaptive", "quantile": 1}}, "privacy.clip.quantile: should be less than 1"),
        ({"clip": {"name": "adaptive", "quantil": 0.5}}, "unknown key 'privacy.clip.quantil'.*quantile"),
        ({"clip": {"quantile": 0.5}}, "'privacy.clip.name' is missing"),
        ({"clip": -1}, "privacy.clip: should be greater than 0"),
        ({"clip": math.inf}, "privacy.clip: should be a finite number"),
    ],
)
def test_a_clip_without_meaning_is_refused(train, terms, message):
    with pytest.raises(fedloom.InputError, match=message):
        train(ADAPTIVE, privacy=terms)
