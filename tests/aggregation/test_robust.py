from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import torch

import fedloom
from fedloom.aggregation import robust
from fedloom.aggregation.clipping import clip_norm
from fedloom.aggregation.mean import Weight
from fedloom.config.job import Job
from support.jobs import PLAIN
from support.reference import assert_weights, gradient, mean, setting

SHOUTING = f"{Path(__file__).parents[1]}/support/own_algorithms.py:Shouting"


@pytest.mark.parametrize("cohort", [1, 2, 5, 10, 11])
@pytest.mark.parametrize("fraction", [None, 0.0, 0.1, 0.25, 0.49])
def test_equals_numpy_and_scipy_slice_by_slice(tmp_path, monkeypatch, cohort, fraction):
    monkeypatch.setattr(robust, "_VALUES_AT_ONCE", 64)
    deltas = torch.randn(cohort, 201, generator=torch.Generator().manual_seed(cohort))
    rule = {"name": "median" if fraction is None else "trimmed_mean", "fraction": fraction}
    statistic = robust.OrderStatistic(Job(task="any", rounds=1, server={"aggregate": rule}))
    statistic.open(tmp_path, tmp_path, 0, {})
    statistic.begin({"parameters": fedloom.Upload(201)})
    for size, delta in enumerate(deltas, 1):
        statistic.add({"parameters": delta}, Weight(size, 0))
    stacked = deltas.double().numpy()
    expected = np.median(stacked, 0) if fraction is None else scipy.stats.trim_mean(stacked, fraction)
    np.testing.assert_array_equal(statistic.finish(None)["parameters"], expected.astype(np.float32))


def test_the_median_of_a_run_ignores_a_shouting_client(train):
    run = train(PLAIN, rounds=1, algorithm=SHOUTING, server={"aggregate": "median"})
    model, x, clients = setting()
    deltas = [0.1 * gradient(model, x, data) * (1e30 if id == "c01" else 1) for id, data in clients.items()]
    assert_weights(run, x - torch.from_numpy(np.median(torch.stack(deltas).numpy(), 0)))


def test_the_master_bounds_each_clients_norm(train):
    run = train(PLAIN, rounds=1, algorithm=SHOUTING, server={"clip": 0.07})
    model, x, clients = setting()
    deltas = [0.1 * gradient(model, x, data) for data in clients.values()]
    assert min(d.norm() for d in deltas) < 0.07 < max(d.norm() for d in deltas)
    bounded = [d * (0.07 / d.norm() if d.norm() > 0.07 or i == 1 else 1) for i, d in enumerate(deltas)]
    assert_weights(run, x - mean(bounded, (5, 9, 3, 12)))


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
        ({"server": {"clip": 1}, "cluster": {"group_size": 2}}, "groups of one"),
        ({"server": {"clip": 1}, "client": {"state": "average"}}, "around server.clip"),
        ({"server": {"aggregate": {"name": "median", "fraction": 0.1}}}, "only trimmed_mean"),
        ({"server": {"aggregate": {"name": "trimmed_mean", "fraction": 0.5}}}, "less than 0.5"),
    ],
)
def test_a_combination_with_no_meaning_is_refused_before_the_run(train, tmp_path, changes, message):
    with pytest.raises(fedloom.InputError, match=message):
        train(PLAIN, **changes)
    assert not list(tmp_path.iterdir())
