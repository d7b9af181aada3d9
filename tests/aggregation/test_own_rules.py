import shutil
from dataclasses import replace

import pytest
import torch

import fedloom
from fedloom.aggregators import Krum, TrimmedMean
from fedloom.config.jobfile import load_job
from fedloom.federation.offer import Offer, make_offer
from support.jobs import FRAGILE, PLAIN, bits, merged, write_job
from support.reference import assert_weights, flat, gradient, setting

CENTRED = """
import torch

import fedloom


class CentredClip(fedloom.Aggregator):
    def __init__(self, radius: float = 1.0):
        self.radius = radius

    def combine(self, deltas, server):
        centre = self.state.get("centre", 0)
        offsets = deltas.matrix() - centre
        self.state["centre"] = centre + offsets.renorm(2, 0, self.radius).mean(0)
        server.log["drawn"] = torch.rand(())
        return self.state["centre"]
"""


@pytest.fixture
def centred(tmp_path):
    (tmp_path / "mine.py").write_text(CENTRED)
    return {"aggregate": {"name": f"{tmp_path}/mine.py:CentredClip", "radius": 0.02}}


def test_a_rule_with_state_equals_a_plain_loop(train, centred):
    model, x, clients = setting()
    centre = 0
    for _ in range(3):
        offsets = [0.1 * gradient(model, x, data) - centre for data in clients.values()]
        centre = centre + sum(one * min(1, 0.02 / one.norm()) for one in offsets) / 4
        x = x - centre
    assert_weights(train(PLAIN, rounds=3, server=centred), x)


def test_it_resumes_in_a_moved_folder_with_workers_to_the_same_bits(train, centred, tmp_path, cli):
    whole = train(FRAGILE, server=centred, cluster={"workers": 0})
    first = tmp_path / "first"
    first.mkdir()
    shutil.copy(tmp_path / "mine.py", first)
    job = merged(FRAGILE, {"server": {"aggregate": {"name": "mine.py:CentredClip"}}})
    fedloom.run(write_job(first, job), {"rounds": 2, "cluster.workers": 0, "server.aggregate.radius": 0.02})
    moved = first.rename(tmp_path / "moved")
    output = cli("run", moved / "job.yaml", "cluster.workers=2", "server.aggregate.radius=0.02")
    assert bits(moved / "run") == bits(whole.out) and "no effect" not in output


def test_a_notebooks_subclass_of_krum_gets_its_keys_and_its_record(train):
    class Furthest(Krum):
        def scores(self, deltas):
            return -super().scores(deltas)

    run = train(PLAIN, rounds=1, server={"aggregate": {"name": Furthest, "bad_clients": 0}})
    model, x, clients = setting()
    deltas = torch.stack([0.1 * gradient(model, x, data) for data in clients.values()])
    furthest = torch.cdist(deltas, deltas).square().sort().values[:, 1:3].sum(1).argmax()
    assert run.history[-1]["kept"] == [list(clients)[furthest]]
    assert_weights(run, x - deltas[furthest])


class Unreduced(fedloom.Aggregator):
    def combine(self, deltas, server):
        return deltas.matrix()


class Infinite(fedloom.Aggregator):
    def combine(self, deltas, server):
        return deltas.median() / 0


class Shrunk(fedloom.Aggregator):
    def __init__(self, fraction: float, keep: float):
        self.factor = fraction * keep

    def combine(self, deltas, server):
        return self.factor * deltas.median()


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_rule_may_use_the_names_of_the_built_in_rules_keys_in_its_own_sense(train):
    run = train(PLAIN, server={"aggregate": {"name": Shrunk, "fraction": 0.8, "keep": 0.5}})
    expected = train(PLAIN, server={"aggregate": "median", "optimizer": {"name": "sgd", "lr": 0.4}})
    assert_weights(run, flat(expected.model))


@pytest.mark.parametrize(
    ("rule", "said"),
    [
        (Unreduced, r"combine\(\) gave the shape \[4, 51\]"),
        (Infinite, "not finite"),
        ({"name": Infinite, "radius": 1}, "unknown key 'server.aggregate.radius'"),
        ({"name": "median", "radius": 1}, "unknown key 'radius'"),
        ({"name": TrimmedMean, "fraction": 0.5}, "less than 0.5"),
        ({"name": Krum, "bad_clients": 0, "keep": 0}, "server.aggregate.keep"),
        ("medain", "Did you mean 'median'"),
        ("missing.py:Mine", "does not exist"),
    ],
)
def test_a_mistake_is_named(train, rule, said):
    with pytest.raises(fedloom.InputError, match=said):
        train(PLAIN, server={"aggregate": rule})


def test_a_site_imports_no_rule_that_an_offer_names():
    offer = make_offer(load_job({"task": "digits", "rounds": 1}).job)
    with pytest.raises(fedloom.InputError, match="not built in"):
        Offer.read(replace(offer, settings=offer.settings | {"server": {"aggregate": "this:Rule"}}).content)
