from pathlib import Path

import numpy as np
import pytest
import scipy.optimize
import torch

import fedloom
from fedloom.aggregation import deltas as on_disk
from support.jobs import FRAGILE, PLAIN, bits
from support.reference import ODD, assert_weights, gradient, setting
from support.sums import reduced

SHOUTING = f"{Path(__file__).parents[1]}/support/own_algorithms.py:Shouting"


def krum(deltas, bad=0, keep=1):
    x = deltas.double().numpy()
    scores = [sum(sorted(((x - one) ** 2).sum(1))[1 : len(x) - bad - 1]) for one in x]
    return x[np.argsort(scores, kind="stable")[:keep]].mean(0)


def geometric_median(deltas):
    """Where the unit vectors towards the deltas cancel."""
    x = deltas.double().numpy()
    return scipy.optimize.fsolve(lambda z: sum((one - z) / np.linalg.norm(one - z) for one in x), np.median(x, 0) * 0.9)


def rule(bad, keep=1):
    return {"name": "krum", "bad_clients": bad, "keep": keep}


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def combine(tmp_path, monkeypatch):
    """Takes clients' uploads through a job's transforms and reducer, in many blocks."""
    monkeypatch.setattr(on_disk, "_VALUES_AT_ONCE", 64)
    monkeypatch.setattr("fedloom.aggregation.reducers.krum._DISTANCES_AT_ONCE", 30)

    def combine(aggregate, parameters, repeats=None, clip=None, compression=None, **others):
        server = {"aggregate": aggregate, "clip": clip}
        return reduced(tmp_path, {"parameters": parameters, **others}, repeats, server=server, compression=compression)

    return combine


def close(found, expected, error=1e-4):
    np.testing.assert_allclose(found, expected, atol=error, rtol=0)


@pytest.mark.parametrize(("cohort", "bad", "keep"), [(3, 0, 1), (5, 1, 1), (11, 4, 1), (11, 2, 9), (12, 3, 4)])
def test_both_equal_their_definitions_beside_huge_deltas(combine, cohort, bad, keep):
    deltas = noise(cohort, 41)
    deltas[:bad] *= 1e37
    close(combine(rule(bad, keep), deltas)["parameters"], krum(deltas, bad, keep), 1e-6)
    close(combine("geometric_median", deltas)["parameters"], geometric_median(deltas))


@pytest.mark.parametrize(
    ("points", "median"),
    [
        ([[3, 4]], [3, 4]),
        ([[0, 0], [2, 4]], [1, 2]),
        ([[1, 1], [1, 1], [9, 5]], [1, 1]),
        ([[0, 0], [1, 0.1], [-1, 0.1]], [0, 0]),  # An angle of over 120° is the median itself.
        ([[0, 0], [1, 0], [0, 1]], [(3 - 3**0.5) / 6] * 2),  # The steps start on a delta, which is not the median.
    ],
)
def test_known_geometric_medians(combine, points, median):
    close(combine("geometric_median", torch.tensor(points, dtype=torch.float32))["parameters"], median)


@pytest.mark.parametrize(
    ("aggregate", "reference"), [(rule(1, 2), lambda x: krum(x, 1, 2)), ("geometric_median", geometric_median)]
)
def test_with_clipping_compression_repeats_and_buffers(combine, aggregate, reference):
    deltas = noise(7, 20)
    clipped = deltas * (4 / deltas.norm(dim=1, keepdim=True)).clamp(max=1)
    close(combine(aggregate, deltas, clip=4)["parameters"], reference(clipped))
    rounded = combine(aggregate, deltas, compression="int8")["parameters"]
    assert 1e-3 < np.abs(rounded.numpy() - reference(deltas)).max() < deltas.abs().max() / 127
    close(combine(aggregate, deltas, [1] * 6 + [2])["parameters"], reference(deltas[[*range(7), 6]]))

    buffers = noise(7, 30).double() * 1e3
    buffers[2] = 1e100
    found = combine(aggregate, deltas[:, :8], rest=deltas[:, 8:], buffers=buffers, counters=torch.arange(7)[:, None])
    close(torch.cat([found["parameters"], found["rest"]]), reference(deltas))
    close(found["buffers"], reference(buffers), 0.1)
    assert found["counters"] == 3


def test_krum_gives_no_update_when_clients_are_missing(combine, caplog):
    deltas = noise(6, 9)
    assert combine(rule(1, 6), deltas) is None
    assert combine(rule(2), deltas[:2]) is None
    assert caplog.messages == [f"krum needs 7 clients, and only {count} count in round 1" for count in (6, 2)]


def test_a_run_keeps_its_model_when_too_few_count_for_krum(train):
    task = {"name": f"{ODD}:Odd", "broken": ["c00", "c02"]}
    run = train(PLAIN, task=task, algorithm=SHOUTING, server={"aggregate": rule(0)})
    assert bits(run.out) == bits(train(PLAIN, task=task, rounds=0).out)
    assert [line["updated"] for line in run.history[1:]] == [False, False]


def test_krum_refuses_later_cohorts_that_can_never_suffice(train):
    with pytest.raises(fedloom.InputError, match="needs a cohort of 5, and has 4"):
        train(PLAIN, fork=f"{train(PLAIN).out}@2", rounds=3, server={"aggregate": rule(1)})


@pytest.mark.parametrize(("aggregate", "reference"), [(rule(0), krum), ("geometric_median", geometric_median)])
def test_a_run_ignores_a_shouting_client(train, aggregate, reference):
    run = train(PLAIN, rounds=1, algorithm=SHOUTING, server={"aggregate": aggregate})
    model, x, clients = setting()
    deltas = [0.1 * gradient(model, x, data) * (1e30 if id == "c01" else 1) for id, data in clients.items()]
    assert_weights(run, x - torch.from_numpy(reference(torch.stack(deltas))).float())


def test_the_same_bits_from_worker_processes(train):
    """The order of the rows decides the last bits of the sums."""
    job = {"server": {"aggregate": "geometric_median", "clip": 1}, "compression": "int8"}
    alone, apart = (train(FRAGILE, **job, cluster={"workers": workers, "group_size": 1}) for workers in (0, 2))
    assert bits(apart.out) == bits(alone.out)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"server": {"aggregate": "krum"}}, "needs the number of bad clients"),
        ({"server": {"aggregate": {"name": "geometric_median", "keep": 2}}}, "only krum"),
        ({"server": {"aggregate": rule(1)}}, "needs a cohort of 5, and has 4"),
        ({"server": {"aggregate": rule(0, 4)}, "clients_per_round": 3}, "needs a cohort of 4, and has 3"),
        ({"server": {"aggregate": rule(0, 2)}, "clients_per_round": 2}, "needs a cohort of 3, and has 2"),
        ({"server": {"aggregate": "geometric_median"}, "algorithm": "scaffold"}, "past any bound or median"),
        ({"server": {"aggregate": rule(0)}, "privacy": {"clip": 1, "noise": 1, "delta": 1e-5}}, "aggregate"),
    ],
)
def test_refusals(train, changes, message):
    with pytest.raises(fedloom.InputError, match=message):
        train(PLAIN, **changes)
