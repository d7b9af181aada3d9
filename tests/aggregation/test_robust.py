import contextlib
import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.stats
import torch
from torch import nn

import fedloom
from fedloom.aggregation import deltas as on_disk
from fedloom.aggregation.reducer import Reducer
from fedloom.aggregation.transforms.clip import clip_norm
from support.federation import TABLE, write_table
from support.jobs import PLAIN, weights
from support.reference import ODD, assert_weights, gradient, mean, setting
from support.sums import reduced
from support.tasks import Plain

SHOUTING = f"{Path(__file__).parents[1]}/support/own_algorithms.py:Shouting"


@pytest.mark.parametrize("cohort", [1, 2, 5, 10, 11])
@pytest.mark.parametrize("fraction", [None, 0.0, 0.1, 0.25, 0.49])
def test_equals_numpy_and_scipy_slice_by_slice(tmp_path, monkeypatch, cohort, fraction):
    monkeypatch.setattr(on_disk, "_VALUES_AT_ONCE", 64)
    deltas = torch.randn(cohort, 201, generator=torch.Generator().manual_seed(cohort))
    rule = {"name": "median" if fraction is None else "trimmed_mean", "fraction": fraction}
    found = reduced(tmp_path, {"parameters": deltas}, server={"aggregate": rule})
    stacked = deltas.double().numpy()
    expected = np.median(stacked, 0) if fraction is None else scipy.stats.trim_mean(stacked, fraction)
    np.testing.assert_array_equal(found["parameters"], expected.astype(np.float32))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="this system has no device that is always full")
def test_a_disk_that_cannot_hold_the_deltas_is_named_and_the_algorithm_is_not_blamed(train, monkeypatch):
    with contextlib.suppress(OSError), open("/dev/full", "r+b") as full:
        monkeypatch.setattr(on_disk, "tempfile", SimpleNamespace(TemporaryFile=lambda dir: full))
        with pytest.raises(fedloom.FedloomError) as raised:
            train(PLAIN, server={"aggregate": "median"})
    assert "No space left on device. Make room" in str(raised.value) and "Traceback" not in str(raised.value)


def test_a_new_reducer_cannot_have_an_add_that_is_never_called():
    with pytest.raises(TypeError, match=r"Signs\.add\(\) is never called"):

        class Signs(Reducer):
            def add(self, update):
                update.tensors["parameters"].sign_()
                return update


def test_the_median_of_a_run_ignores_a_shouting_client(train):
    run = train(PLAIN, rounds=1, algorithm=SHOUTING, server={"aggregate": "median"})
    model, x, clients = setting()
    deltas = [0.1 * gradient(model, x, data) * (1e30 if id == "c01" else 1) for id, data in clients.items()]
    assert_weights(run, x - torch.from_numpy(np.median(torch.stack(deltas).numpy(), 0)))


@pytest.mark.parametrize(("weighting", "shares"), [(None, (1, 1, 1, 1)), ("examples", (5, 9, 3, 12))])
def test_the_master_bounds_each_clients_norm(train, weighting, shares):
    run = train(PLAIN, rounds=1, algorithm=SHOUTING, server={"clip": 0.07, "weighting": weighting})
    model, x, clients = setting()
    deltas = [0.1 * gradient(model, x, data) for data in clients.values()]
    assert min(d.norm() for d in deltas) < 0.07 < max(d.norm() for d in deltas)
    bounded = [d * (0.07 / d.norm() if d.norm() > 0.07 or i == 1 else 1) for i, d in enumerate(deltas)]
    assert_weights(run, x - mean(bounded, shares))


def lying(buffers=None, counters=None):
    """An algorithm in which the client c01 sends this for every value of its buffers, or of its counters."""

    class Lying(fedloom.Algorithm):
        def upload(self, client):
            changes = super().upload(client)
            for name, value in (("buffers", buffers), ("counters", counters)):
                if client.id == "c01" and value is not None:
                    changes[name] = torch.full_like(changes[name], value)
            return changes

    return Lying


class Moments(Plain):
    """Its buffers are each client's number of examples times a constant, whatever its weights."""

    def model(self):
        return nn.Sequential(Counting(), nn.Linear(4, 3))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("sums", torch.zeros(2))
        self.register_buffer("constant", torch.tensor([0.1, math.inf]))
        self.register_buffer("seen", torch.tensor(0))

    def forward(self, inputs):
        if self.training:
            self.sums += len(inputs) * torch.tensor([3.0, 4.0])
            self.seen += len(inputs)
        return inputs


@pytest.mark.parametrize(
    ("sizes", "clip", "mean_size"), [((5, 9, 3, 12), 0.1, 4.5), ((5, 9, 3, 12), 50, 6.75), ((5,), 10, 2)]
)
def test_buffers_move_no_further_than_the_clip_or_the_median_client(train, sizes, clip, mean_size):
    found = weights(train(PLAIN, task={"name": Moments, "sizes": sizes}, rounds=1, server={"clip": clip}).out)
    torch.testing.assert_close(found["0.sums"], mean_size * torch.tensor([3.0, 4.0]))
    assert torch.equal(found["0.constant"], Counting().constant)


@pytest.mark.parametrize("aggregate", ["mean", "median", "geometric_median"])
@pytest.mark.parametrize("value", [1e38, -1e38])
def test_the_clip_bounds_a_client_that_lies_about_its_buffers(train, aggregate, value):
    job = {"task": {"name": Moments, "sizes": (5, 9)}, "rounds": 1, "server": {"clip": 0.1, "aggregate": aggregate}}
    found = weights(train(PLAIN, algorithm=lying(value, int(math.copysign(2**62, value))), **job).out)
    assert found["0.sums"].norm() <= 25 and abs(found["0.seen"]) <= 5


def test_one_client_cannot_spend_the_room_of_large_buffers_on_small_ones(train, tmp_path):
    class Inflating(fedloom.Algorithm):
        def upload(self, client):
            changes = super().upload(client)
            if client.id == "0":
                changes["buffers"].view(3, -1)[1] *= 1e3  # the sums, whose squares are far larger
            return changes

    write_table(tmp_path / "table.csv", 1000)
    task = TABLE["task"] | {"data": tmp_path / "table.csv", "partition": {"name": "iid", "clients": 10}}
    run = train(PLAIN, task=task, rounds=3, algorithm=Inflating, server={"clip": 1.0})
    count, total, squares = weights(run.out)["0.sums"][:, 0]
    assert total / count == pytest.approx(55, abs=1)
    assert (squares / count - (total / count) ** 2).sqrt() == pytest.approx(9, abs=2)


def test_one_client_cannot_make_a_variance_negative(train):
    job = {"task": {"name": f"{ODD}:Odd", "kind": "batchnorm", "sizes": (5, 9)}, "server": {"clip": 100}}
    run = train(PLAIN, algorithm=lying(-10), **job)
    assert math.isfinite(run.history[-1]["test"]["loss"])


@pytest.mark.parametrize(
    "aggregate",
    ["median", {"name": "trimmed_mean", "fraction": 0.25}, {"name": "krum", "bad_clients": 0}, "geometric_median"],
)
def test_integer_buffers_take_the_median_under_robust_rules(train, aggregate):
    job = {"task": {"name": Moments}, "rounds": 1, "server": {"aggregate": aggregate}}
    assert weights(train(PLAIN, algorithm=lying(counters=2**62), **job).out)["0.seen"] == 5


@pytest.mark.parametrize("scale", [1e-3, 1.0, 3e38])
def test_a_clipped_delta_never_passes_the_bound(scale):
    for seed in range(20):
        delta = torch.rand(1000, generator=torch.Generator().manual_seed(seed)) * scale
        clip_norm(delta, 0.01)
        assert 0.00999 < delta.double().norm() <= 0.01


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"algorithm": "fedkseed", "server": {"aggregate": "median"}}, "fedkseed sends none"),
        ({"algorithm": "fedkseed", "compression": "int8"}, "fedkseed sends none"),
        ({"algorithm": "scaffold", "server": {"aggregate": "median"}}, "past any bound or median"),
        ({"algorithm": "fednova", "server": {"clip": 1}}, "no bound or median covers"),
        ({"server": {"aggregate": "median", "weighting": "examples"}}, "every client counts the same"),
        ({"server": {"clip": 1}, "client": {"state": "average"}}, "around server.clip"),
        ({"server": {"aggregate": {"name": "median", "fraction": 0.1}}}, "only trimmed_mean"),
        ({"server": {"aggregate": {"name": "trimmed_mean", "fraction": 0.5}}}, "less than 0.5"),
    ],
)
def test_a_combination_with_no_meaning_is_refused_before_the_run(train, tmp_path, changes, message):
    with pytest.raises(fedloom.InputError, match=message):
        train(PLAIN, **changes)
    assert not list(tmp_path.iterdir())
