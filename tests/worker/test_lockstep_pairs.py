"""`client.lockstep` with robust rules, clipping, privacy, error feedback and buffered rounds.

The serial trainer is the reference.
"""

import random

import numpy as np
import pytest
import torch
from torch import nn

import fedloom
from fedloom.aggregation import noisy_mean
from fedloom.worker.trainers.lockstep.trainer import LockstepTrainer
from support.jobs import PLAIN, bits, merged, results, weights
from support.tasks import Plain
from support.zoo import Net

SIZES = (8, 8, 9, 12, 8, 0, 12, 5, 8)
JOB = merged(PLAIN, {"task": {"sizes": SIZES}, "client": {"batch_size": 4}, "rounds": 3})
PRIVACY = {"privacy": {"clip": 0.05, "noise": 0.5, "delta": 1e-5}, "clients_per_round": 0.8}
BUFFERED = {"asynchronous": {"buffer": 3, "concurrency": 6}, "simulate": {"seconds": "lognormal"}}
FEEDBACK = {"compression": {"name": "topk", "fraction": 0.3, "error_feedback": True}}


@pytest.fixture(autouse=True)
def one_secret(monkeypatch, same_noise_each_time):
    """Two private runs then have the same cohorts and the same noise."""
    monkeypatch.setattr("fedloom.system.state_folder.secrets.token_bytes", bytes)
    monkeypatch.setattr(noisy_mean, "digest", lambda _: "")  # else the noise would follow from the sum's last bits


@pytest.fixture
def compare(train, monkeypatch, tmp_path):
    """Holds lockstep to the serial result, and gives the number of rows of each stack that finished its training."""
    stacks = []
    train_rows = LockstepTrainer._train_rows

    def watched(trainer, rows, *arguments):
        trained = train_rows(trainer, rows, *arguments)
        stacks.append(len(rows))
        return trained

    monkeypatch.setattr(LockstepTrainer, "_train_rows", watched)

    def both(job, **changes):
        runs = []
        for lockstep in (False, True):
            monkeypatch.setenv("FEDLOOM_STATE", str(tmp_path / f"state-{lockstep}"))  # a ledger for each
            runs.append(train(merged(job, {"client": {"lockstep": lockstep}}), **changes))
        serial, together = runs
        torch.testing.assert_close(weights(together.out), weights(serial.out), atol=2e-6, rtol=0)
        for ours, theirs in zip(together.history, serial.history, strict=True):
            for key in ("clients", "examples", "train", "test", "epsilon"):
                assert ours.get(key) == pytest.approx(theirs.get(key), abs=1e-5), key
        return stacks

    return both


PAIRS = {
    "median": {"server": {"aggregate": "median"}},
    "trimmed_mean": {"server": {"aggregate": {"name": "trimmed_mean", "fraction": 0.25}}},
    "krum": {"server": {"aggregate": {"name": "krum", "bad_clients": 1}}},
    "geometric_median": {"server": {"aggregate": "geometric_median"}},
    "server.clip": {"server": {"clip": 0.05}},
    "privacy": PRIVACY,
    "an adaptive clip, simulated": merged(PRIVACY, {"privacy": {"clip": "adaptive", "seed": 0, "cohort": 50}}),
    "private fedprox": PRIVACY | {"algorithm": {"name": "fedprox", "mu": 0.5}},
    "error_feedback": FEEDBACK,
    "error_feedback at the master": FEEDBACK | {"client": {"state_at": "master"}},
    "buffered": BUFFERED,
    "buffered median": BUFFERED | {"server": {"aggregate": "median"}},
}


@pytest.mark.parametrize("batch_size", [4, 12])  # with 12, a plain job's clients would share the global weights
@pytest.mark.parametrize("name", PAIRS)
def test_it_gives_the_serial_result(compare, caplog, name, batch_size):
    stacks = compare(merged(merged(JOB, PAIRS[name]), {"client": {"batch_size": batch_size}}))
    assert max(stacks) >= 3
    assert "one by one" not in caplog.text


@pytest.mark.parametrize("name", ["median", "error_feedback", "buffered"])
def test_same_bits_for_any_number_of_workers(train, name):
    job = merged(merged(JOB, PAIRS[name]), {"client": {"lockstep": True}})
    alone, apart = (train(job, cluster={"workers": workers}) for workers in (0, 2))
    assert bits(apart.out) == bits(alone.out)
    assert results(apart.out) == results(alone.out)


class Drawing(Plain):
    """Its model scales its input by what `draw` gives. The client "c01" has an infinite input if it is `broken`."""

    def __init__(self, draw, broken=False):
        super().__init__(SIZES)
        self.draw = draw
        self.broken = broken

    def model(self):
        net = Net(lambda model, x: model.head(x * self.draw(model, x)), head=nn.Linear(4, 3))
        net.generator = np.random.default_rng()
        return net

    def clients(self):
        clients = super().clients()
        if self.broken:
            clients["c01"].tensors[0][0] = torch.inf
        return clients


DRAWS = {
    "dropout": lambda model, x: nn.functional.dropout(torch.ones_like(x), training=model.training),
    "numpy": lambda model, x: np.random.rand(),
    "python": lambda model, x: random.random(),
    "own generator": lambda model, x: model.generator.random(),
    "only in a short batch": lambda model, x: torch.rand_like(x) if len(x) == 1 else 1,
}


@pytest.mark.parametrize("name", DRAWS)
def test_under_privacy_a_model_that_draws_trains_one_by_one(compare, caplog, name):
    assert compare(JOB | PRIVACY, task=Drawing(DRAWS[name]), clients_per_round=1.0) == []
    assert caplog.text.count("one by one, since a pass draws random numbers") == 1


class Sparsifying(fedloom.Algorithm):
    """It draws both before and after a client's steps."""

    def gradient_correction(self, client):
        return fedloom.Correction(shift=0.1 * torch.randn_like(client.message["parameters"]))

    def upload(self, client):
        changes = super().upload(client)
        changes["parameters"].mul_(torch.rand_like(changes["parameters"]) < 0.5)
        return changes


def test_under_privacy_the_algorithm_draws_for_each_client_what_it_would_alone(compare):
    assert max(compare(JOB | PRIVACY, algorithm=Sparsifying)) >= 3


@pytest.mark.parametrize("draw", [DRAWS["dropout"], lambda model, x: 1], ids=["dropout", "plain"])
def test_under_privacy_a_client_that_is_not_finite_changes_no_other(compare, draw):
    assert compare(JOB | PRIVACY, task=Drawing(draw, broken=True), algorithm=Sparsifying, clients_per_round=1.0) == []
