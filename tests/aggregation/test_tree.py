"""The fixed tree: a few uploads for each worker, with the same bits whoever adds up which subtree."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fedloom
from fedloom.aggregation import staging, sums
from fedloom.aggregation.staging import Staged, Staging
from fedloom.aggregation.sums import TreeSum, Update, Weight
from fedloom.aggregation.tree import Subtree, cut, number_leaves, subtrees_from, width_for
from fedloom.algorithm import Upload
from fedloom.master import batching
from support.faults import Rig
from support.jobs import FRAGILE, PLAIN, bits, lines, merged, results, weights

ONE_ROUND = {"rounds": 1, "eval": {"every": 0}}
MANY = merged(FRAGILE, ONE_ROUND | {"task": {"clients": 40}, "clients_per_round": 36, "cluster": {"group_size": None}})
MODEL_BYTES = 4 * 51  # of PLAIN
UPLOADS = {"delta": Upload(7)}


def learned(run):
    return bits(run), [line | {"bytes_up": None} for line in results(run)]


def test_groups():
    ids = [f"{n:03}" for n in range(100)]
    assert [len(group.clients) for group in cut({"a": ids[:10]})] == [1] * 10
    assert [len(group.clients) for group in cut({"a": ids})] == [4] * 4 + [3] * 28
    groups = cut({"a": ids[:5], "b": ids[5:7], "c": []}, 3)
    assert [group[:2] for group in groups] == [("a", ids[:3]), ("b", ids[5:7]), ("a", ids[3:5])]


def test_each_site_fills_a_subtree_of_its_own():
    assert number_leaves("abcaba") == [0, 4, 8, 1, 5, 2]


def test_a_subtree_has_a_quarter_of_the_round_at_most_and_no_client_that_is_set_apart():
    def sizes(clients, apart=()):
        groups = cut({"a": [f"{n:02}" for n in range(clients)]}, 1, dict.fromkeys(apart, 0))
        return [[len(subtree) for subtree in subtrees] for subtrees in subtrees_from(groups, apart)]

    assert sizes(8) == [[]] * 8
    assert sizes(11) == [[4, 2], [], [2], [], [4, 2], [], [2], [], [3, 2], [], []]
    assert sizes(11, apart=["00"])[8:] == [[2], [], []]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("cached", [100, 10_000])
@pytest.mark.parametrize("share", [0.3, 0.5, 0.9, 1.0])
def test_combining_rounds_each_operation_on_its_own(monkeypatch, device, cached, share):
    monkeypatch.setattr(sums, "_CACHED", cached)
    left, right = np.random.default_rng(0).normal(size=(2, 1003)).astype(np.float32)
    start, factor = (left, share) if share < 0.5 else (right, share - 1)
    for target in (0, 1):
        both = [torch.tensor(side, device=device) for side in (left, right)]
        sums.combine(Upload(1003), *both, share, out=both[target])
        assert both[target].tolist() == (start + np.float32(factor) * (right - left)).tolist()
        np.testing.assert_allclose(both[target].cpu(), left * (1 - share) + right * share, atol=1e-6)


def by_halves(leaves, first, width):
    """The tree's definition, in NumPy. Gives a mean and its weight, or None."""
    if width == 1:
        return leaves.get(first)
    left, right = (by_halves(leaves, start, width // 2) for start in (first, first + width // 2))
    if left is None or right is None:
        return left or right
    share = right[1] / (left[1] + right[1])
    start, factor = (left[0], share) if share < 0.5 else (right[0], share - 1)
    return start + np.float32(factor) * (right[0] - left[0]), left[1] + right[1]


@given(st.lists(st.sampled_from("abc"), min_size=1, max_size=40), st.randoms(use_true_random=False))
def test_any_subtrees_in_any_order_and_place_give_the_bits_of_the_definition(sites, draw):
    numbers = number_leaves(sites)
    values = np.random.default_rng(len(sites)).normal(size=(max(numbers) + 1, 7)).astype(np.float32)
    leaves = {number: (values[number], draw.randint(1, 99)) for number in numbers if draw.random() < 0.8}
    root = Subtree(0, width_for(max(numbers) + 1))

    def split(subtree):
        if subtree.width == 1 or draw.random() < 0.2:
            return [subtree]
        half = subtree.width // 2
        return split(Subtree(subtree.first, half)) + split(Subtree(subtree.first + half, half))

    parts = [part for part in split(root) if any(part.first <= number < sum(part) for number in numbers)]
    draw.shuffle(parts)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(staging, "_SMALL_BYTES", 0)
        patch.setattr(staging, "CHUNK_BYTES", 12)
        place = Staging()
        tree = TreeSum(UPLOADS, numbers, place)
        for part in parts:
            if found := by_halves(leaves, *part):
                tensors = {"delta": torch.tensor(found[0])}
                staged = place.copy(tensors) if draw.random() < 0.5 else Staged.borrow(tensors)
                tree.add(part, Update(staged, Weight(found[1], 0)))
                assert place._memory_in_use <= 2 * staged.size
            elif draw.random() < 0.5:  # or else a time limit has left it out
                tree.add(part, None)
        total = tree.finish()
    assert place._memory_in_use == place._disk_in_use == 0
    if not leaves:
        assert total == {}
        return
    assert total["delta"].tolist() == by_halves(leaves, *root)[0].tolist()
    deltas, sizes = zip(*leaves.values(), strict=True)
    np.testing.assert_allclose(total["delta"], np.average(deltas, 0, sizes), atol=1e-5)


@pytest.mark.parametrize(
    "changes",
    [
        {"algorithm": "scaffold", "rounds": 2},
        {"client": {"state": "average"}, "server": {"weighting": {"name": "softmax", "metric": "loss"}}},
        {
            "task": {"name": PLAIN["task"]["name"], "sizes": [0, 0, 3, 0, 5, 2, 1, 4] * 4},
            "clients_per_round": 32,
            "client": {"lockstep": False},
        },
        {"compression": {"name": "int8", "error_feedback": True}, "rounds": 2},
        {"compression": "int8", "cluster": {"group_size": 2}},
        {"client": {"lockstep": True}, "cluster": {"group_size": 3}},
    ],
)
def test_no_bit_depends_on_who_adds_up_which_subtree_or_on_where_it_waits(train, monkeypatch, changes):
    job = merged(MANY, {"cluster": {"workers": 0}}) | ({"task": {}} if "task" in changes else {})
    whole = train(job := merged(job, changes))
    draw = random.Random(0)
    monkeypatch.setattr(batching, "subtree_size", lambda first, load: draw.choice([1, 1, *first.subtrees]))
    monkeypatch.setattr(staging, "_SMALL_BYTES", 0)
    monkeypatch.setattr(staging, "CHUNK_BYTES", 104)
    split = train(job)
    assert split.history[-1]["bytes_up"] > whole.history[-1]["bytes_up"]
    assert learned(split.out) == learned(whole.out)


def test_the_sum_is_the_weighted_mean_and_a_time_limit_changes_no_bit(train):
    job = merged(PLAIN, ONE_ROUND | {"task": {"sizes": [1 + at % 7 for at in range(40)]}})
    tree, timed = train(job), train(job, round={"timeout": 1000})
    one_group = train(job, cluster={"group_size": 40})
    assert [run.history[-1]["bytes_up"] / MODEL_BYTES for run in (tree, timed, one_group)] == [4, 32, 1]
    assert bits(timed.out) == bits(tree.out)
    torch.testing.assert_close(weights(tree.out), weights(one_group.out), rtol=0, atol=1e-7)


def test_under_a_bound_or_a_robust_rule_the_master_gets_every_delta(train):
    job = merged(PLAIN, ONE_ROUND | {"task": {"sizes": [2] * 40}})
    for server in ({"clip": 1}, {"aggregate": "median"}):
        runs = [train(job, server=server, cluster={"group_size": size}) for size in (None, 8)]
        assert [run.history[-1]["bytes_up"] for run in runs] == [40 * MODEL_BYTES] * 2
        assert bits(runs[0].out) == bits(runs[1].out)


class Huge(fedloom.Algorithm):
    def uploads(self):
        return super().uploads() | {"huge": Upload(1, "sum")}

    def upload(self, client):
        return super().upload(client) | {"huge": torch.tensor([3e38])}


def test_a_worker_is_not_refused_for_a_subtree_that_overflows(train, caplog):
    job = merged(PLAIN, ONE_ROUND | {"task": {"sizes": [2] * 12}})
    assert bits(train(job, algorithm=Huge).out) == bits(train(job).out)
    assert "refused worker" not in caplog.text


def test_two_workers_upload_seven_models_and_a_crash_changes_no_bit(cli, train):
    job = merged(MANY, {"task": {"clients": 100}, "clients_per_round": 100, "rounds": 2, "cluster": {"workers": 2}})
    rig = Rig(cli, job, cluster={"heartbeat_timeout": 60})
    rig.plan("SIGKILL", "training", round=2, client="c10")
    assert "lost worker" in rig.run().wait(0)
    first = lines(rig.out)[0]
    assert first["bytes_up"] == 7 * first["client_bytes_up"] / 100
    assert learned(rig.out) == learned(train(job, cluster={"workers": 0}).out)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("share", [0.1, 0.5, 2 / 3])
def test_a_cpu_combines_in_slices_to_the_bits_of_three_whole_operations(dtype, share, monkeypatch):
    monkeypatch.setattr(sums, "_CACHED", 64)
    left, right = torch.randn(2, 1001, generator=torch.Generator().manual_seed(0), dtype=dtype)
    limits = torch.finfo(dtype)
    left[:2] = torch.tensor([limits.max, limits.tiny], dtype=dtype)
    right[:2] = torch.tensor([limits.min, 0], dtype=dtype)
    start, factor = (left, share) if share < 0.5 else (right, share - 1)
    expected = start + (right - left) * torch.tensor(factor, dtype=dtype)
    sums.combine(Upload(1001), left, right, share, out=left)
    assert torch.equal(left, expected)
