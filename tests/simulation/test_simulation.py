"""A few hundred schedules pass, they hold every kind of fault, and they find faults that are planted in the engine."""

import itertools
from collections import Counter

import pytest

from fedloom.aggregation import reducer
from fedloom.aggregation.secure_sums import SecureSums
from fedloom.aggregation.staging import Staged
from fedloom.aggregation.sums import TreeSum
from fedloom.aggregation.work import Sum
from fedloom.master.dispatcher import Dispatcher
from simulation.checks import Failure, simulate
from simulation.scenario import Scenario

SEEDS = range(300)
SECURE_STEPS = [" ".join(step) for step in itertools.product(("scale", "delta"), ("keys", "uploads", "seeds"))]
STEPS_WITH_SHARES = ("keys", "shares", "uploads", "confirmations", "seeds")
SECURE_STEPS += ["scale shares", "scale confirmations"]
EVENTS = {
    "gets a batch",
    "gets a subtree",
    "upload waits on disk",
    "client raises",
    "worker raises",
    "update not finite",
    "worker joins late",
    "worker slow",
    "worker lost at any time",
    "delivers after being taken back",
    "round counts without late work",
    "site left out between the two sums",
    "request withdrawn",
    "round starts again",
    "stops with an error that is due",
    "checkpoint lost",
    "validation counts",
    "master killed",
    *(f"master killed at {step}" for step in SECURE_STEPS),
    *(f"worker lost while it sends {what}" for what in ["results", *SECURE_STEPS]),
}


def test_schedules_with_every_kind_of_fault_pass():
    seen = Counter()
    for seed in SEEDS:
        seen += simulate(seed).seen
    assert EVENTS - seen.keys() == set()


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("purpose", ["validation", "scale", "delta"])
def test_a_site_that_dies_at_any_step_leaves_the_run_going_and_counts_once_it_has_uploaded(purpose, when):
    """`simulate` holds each sum to that of the clients that count. Some seeds have a time limit, and some none."""
    for at, step in enumerate(STEPS_WITH_SHARES):
        moment = f"{when} it sends {purpose} {step}"
        world = simulate(at + len(purpose + when), death=moment)
        assert world.seen[f"site dies {moment}"] and world.dead
        has_uploaded = purpose == "delta" and at + (when == "after") > STEPS_WITH_SHARES.index("uploads")
        missing = [[work.site for work in round.total.missing] for round in world.rounds]
        assert missing == [[] if has_uploaded else [world.dead]] + [[world.dead]] * (len(missing) - 1), moment
        assert all(round.delta is not None for round in world.rounds)
        assert not world.seen["stops with an error that is due"]


def test_a_round_that_falls_short_between_its_two_sums_is_skipped_and_the_run_goes_on():
    world = simulate(343)
    assert world.seen["round falls short between its two sums"]
    assert world.rounds[0].delta is None
    assert world.rounds[-1].delta is not None


def test_a_seed_repeats_its_schedule():
    for seed in range(10):
        assert simulate(seed).trace == simulate(seed).trace


def lose_the_work_of_a_lost_worker(dispatcher, worker, crashed):
    dispatcher._replicas.pop(worker, None)


def keep_what_is_taken_back(dispatcher, worker, results, deliver=Dispatcher.deliver):
    if worker in dispatcher.workers:
        deliver(dispatcher, worker, results)


def count_the_figures_twice(total, result, add_result=Sum.add_result):
    if result.is_summed:
        total.totals.add(result.totals)
    add_result(total, result)


def add_subtrees_from_left_to_right(tree, uploads, leaves, staging, begin=TreeSum.__init__):
    """Where a worker adds up a subtree, its groups are paired otherwise than at the master."""
    if not isinstance(leaves, range):
        begin(tree, uploads, leaves, staging)
        return
    places = [2**leaf - 1 for leaf in leaves]
    begin(tree, uploads, places, staging)
    add = tree.add
    unused = list(places)
    tree.add = lambda subtree, update: add(subtree._replace(first=unused.pop(0)) if unused else subtree, update)


#: What is replaced and by what, the reducer whose schedules are run, and the symptom.
PLANTED = {
    "lost work": (Dispatcher, "remove", lose_the_work_of_a_lost_worker, "mean", "hangs"),
    "late result": (Dispatcher, "deliver", keep_what_is_taken_back, "mean", "leaks"),
    "states of a round given up": (Sum, "drop_states", lambda total: None, "mean", "a state file leaks"),
    "counted twice": (Sum, "add_result", count_the_figures_twice, "mean", "the metrics are not those"),
    "other pairs": (TreeSum, "__init__", add_subtrees_from_left_to_right, "mean", "other bits"),
    "wrong weight": (reducer, "subtree_weight", lambda weights: max(weights, key=lambda one: one.size), "mean", "bits"),
    "unchecked update": (Staged, "is_finite", lambda staged: True, "median", "other bits"),
    "no record": (SecureSums, "_recall", lambda sums, purpose: None, "secure", "has had to refuse"),
}


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_is_found(monkeypatch, name):
    owner, attribute, faulty, its_reducer, symptom = PLANTED[name]
    monkeypatch.setattr(owner, attribute, faulty)
    with pytest.raises(Failure, match=symptom):
        for seed in SEEDS:
            if Scenario(seed).reducer == its_reducer:
                simulate(seed)
