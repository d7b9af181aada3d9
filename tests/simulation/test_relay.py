"""The relay in the seeded simulation: any fault keeps the bits, and without faults no link carries much."""

from collections import Counter

import pytest

from fedloom.master.relay import planner
from fedloom.master.relay.planner import RelayPlanner
from fedloom.master.relay.routes import Routes
from fedloom.master.relay.transfers import _Digests
from simulation.checks import Failure
from simulation.relay import simulate_relay

SEEDS = range(50)
EVENTS = {
    "model relayed",
    "sum relayed",
    "gets a subtree",
    "gather fails",
    "link cut under a model",
    "link cut under a sum",
    "worker lost while it relays a model",
    "worker lost while it relays a sum",
    "worker lost while it uploads a gathered sum",
    "worker lost at any time",
    "worker behind a firewall",
    "worker on a slow link",
    "model changed on its way",
    "update not finite",
    "round starts again",
    "master killed",
}


def test_schedules_with_every_kind_of_fault_pass():
    worlds = [simulate_relay(seed) for seed in SEEDS]
    assert EVENTS - sum((world.seen for world in worlds), Counter()).keys() == set()
    assert max(len(world._replicas) for world in worlds) == 256


def test_a_seed_repeats_its_schedule():
    for seed in (2, 3, 4):
        assert simulate_relay(seed).trace == simulate_relay(seed).trace


def busiest(world, what):
    """The most transfers that one worker's host has had in one direction, and the master's, in a round."""
    counts = {key[1:]: times / len(world.rounds) for key, times in world.crossings.items() if key[0] == what}
    masters = sum(times for (_, host), times in counts.items() if host is None)
    return max(times for (_, host), times in counts.items() if host), masters


@pytest.mark.parametrize(("shape", "per_host"), [((1, 5), 1), ((12, 1), 1), ((1, 256), 1), ((4, 16), 8)])
def test_a_link_carries_one_model_and_at_most_two_sums_for_any_number_of_workers(shape, per_host):
    world = simulate_relay(0, shape=shape, per_host=per_host, trust="launch", calm=True)
    assert busiest(world, "model") == (1, 1)
    assert busiest(world, "sum") == (2, 1)


def test_two_hosts_of_eight_workers_cross_the_network_once_each_way():
    world = simulate_relay(0, shape=(1, 16), per_host=8, trust="site", calm=True)
    assert busiest(world, "model") == busiest(world, "sum") == (1, 1)


@pytest.mark.parametrize(("trust", "sums"), [("site", 4), ("nearly", 4), ("launch", 1), ("everyone", 1)])
def test_sites_add_up_together_only_in_one_launch_or_if_every_job_says_so(trust, sums):
    world = simulate_relay(0, shape=(4, 2), per_host=1, trust=trust, calm=True)
    assert busiest(world, "model") == (1, 1)
    assert busiest(world, "sum")[1] == sums


def forget_all_sums(relay, gather):
    relay._gathers.remove(gather)
    relay._requests[gather.request].unplanned += gather.branch.held
    for one in gather.branch.held:
        one.worker = type(one.worker)(one.worker.channel)


PLANTED = {
    "wrong weight": (planner, "subtree_weight", lambda weights: weights[0], "other bits"),
    "no circles": (Routes, "circle", lambda routes, worker: 0, "through another site"),
    "no digest": (_Digests, "of", lambda digests, key, tensors: b"", "other bits"),
    "all train again": (RelayPlanner, "_give_up", forget_all_sums, "a group trains again"),
}


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_is_found(monkeypatch, name):
    owner, attribute, faulty, symptom = PLANTED[name]
    monkeypatch.setattr(owner, attribute, faulty)
    with pytest.raises(Failure, match=symptom):
        for seed in SEEDS:
            simulate_relay(seed)
