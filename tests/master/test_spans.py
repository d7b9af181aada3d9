"""A few uploads for each worker, with the same bits wherever a span is split."""

import random

import numpy as np
import pytest
import torch

import fedloom
from fedloom.aggregation import mean
from fedloom.aggregation.work import Request, Result, Version, Work
from fedloom.algorithm import Upload
from fedloom.master import staging
from fedloom.master.cancel import Cancel
from fedloom.master.dispatcher import Dispatcher
from fedloom.master.membership import Worker
from fedloom.master.spans import span_sizes
from fedloom.master.store.sites import Site
from fedloom.protos import control_pb2 as pb
from fedloom.transport.channel import MemoryChannel
from support.faults import Rig
from support.jobs import FRAGILE, PLAIN, bits, lines, merged, results, weights

ONE_ROUND = {"rounds": 1, "eval": {"every": 0}}
MANY = merged(FRAGILE, ONE_ROUND | {"task": {"clients": 40}, "clients_per_round": 36, "cluster": {"group_size": None}})
MODEL_BYTES = 4 * 51  # of PLAIN


def learned(run):
    return bits(run), [line | {"bytes_up": None} for line in results(run)]


def test_spans_shrink_evenly_and_hold_every_group():
    assert span_sizes(32) == [7, 6, 5, 5, 3, 3, 2, 1]
    assert span_sizes(8) == [1] * 8
    for groups in range(1, 100):
        for spans in (1, 2, 3, 8):
            sizes = span_sizes(groups, spans)
            assert (sum(sizes), len(sizes)) == (groups, min(groups, spans)) and min(sizes) > 0


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("share", [0.3, 0.5, 0.9, 1.0])
def test_a_merge_rounds_each_operation_on_its_own(monkeypatch, device, share):
    monkeypatch.setattr(mean, "_CACHED", 100)
    ours, theirs = np.random.default_rng(0).normal(size=(2, 1003)).astype(np.float32)
    start, factor = (ours, share) if share < 0.5 else (theirs, share - 1)
    total = torch.tensor(ours, device=device)
    mean.merge(Upload(1003), total, torch.tensor(theirs, device=device), share)
    assert total.tolist() == (start + np.float32(factor) * (theirs - ours)).tolist()
    np.testing.assert_allclose(total.cpu(), ours * (1 - share) + theirs * share, atol=1e-6)


def hand_out(paces, groups=32):
    """Play a round on workers that take so many seconds a group. Gives its bundles' sizes, and its seconds."""
    site, work = Site("", ["a"], {}), []
    for size in span_sizes(groups):
        name = object()
        for at in range(size):
            place = {"span": name, "before": at, "after": size - at - 1, "mergeable": True}
            work.append(Work(pb.Work.TRAIN, 1, site, Version({}), upload_bytes=1 << 30, **place))
    dispatcher = Dispatcher(Cancel(), lambda pid: None)

    def settle():  # in the place of its thread
        while not dispatcher._events.empty():
            dispatcher._events.get()()
        dispatcher._hand_out()

    workers = {Worker(MemoryChannel.pair()[0], site=site): pace for pace in paces}
    orders = {worker: dispatcher.connect(worker) for worker in workers}
    for worker in workers:
        dispatcher.admit(worker)
    settle()
    for worker, pace in workers.items():
        dispatcher._connected[worker].pace[pb.Work.TRAIN] = pace
    dispatcher.post(Request(work), groups)
    busy, now, sizes = {}, 0, []
    while True:
        settle()
        for worker in (worker for worker in workers if not orders[worker].empty()):
            sizes.append(len(bundle := orders[worker].get()))
            busy[worker] = now + len(bundle) * workers[worker], bundle
        if not busy:
            assert sum(sizes) == groups
            return sizes, now
        now, bundle = busy.pop(worker := min(busy, key=lambda worker: busy[worker][0]))
        seconds = {"training": len(bundle) * workers[worker]}
        dispatcher.deliver(worker, [Result(worker, one, seconds=seconds) for one in bundle])


def test_two_workers_split_no_span():
    for groups in range(1, 33):
        assert hand_out([1, 1.5], groups)[0] == span_sizes(groups)


@pytest.mark.parametrize(
    ("paces", "uploads", "seconds"),
    [([1] * 2, 8, 16), ([1] * 4, 16, 8), ([1] * 8, 24, 4), ([1] * 32, 32, 1), ([20, 1], 16, 40)],
)
def test_spans_are_split_to_keep_the_balance(paces, uploads, seconds):
    sizes, took = hand_out(paces)
    assert len(sizes) <= uploads and took <= seconds


def test_a_lost_worker_costs_a_minute_at_most():
    assert max(hand_out([20])[0]) == 3


@pytest.mark.parametrize(
    "changes",
    [
        {"algorithm": "scaffold", "rounds": 2},
        {"client": {"state": "average"}, "server": {"weighting": {"name": "softmax", "metric": "loss"}}},
        {"task": {"name": PLAIN["task"]["name"], "sizes": [0, 0, 3, 0, 5, 2, 1, 4] * 4}, "clients_per_round": 32},
    ],
)
def test_no_bit_depends_on_where_a_span_is_split(train, monkeypatch, changes):
    job = merged(MANY, {"cluster": {"workers": 0}}) | ({"task": {}} if "task" in changes else {})
    whole = train(job := merged(job, changes))
    draw = random.Random(0).randint
    monkeypatch.setattr(Dispatcher, "_merge_limit", lambda *_: draw(1, 4))
    monkeypatch.setattr(staging.Staging, "take", on_disk_unless_due)
    monkeypatch.setattr(staging, "CHUNK_BYTES", 104)
    split = train(job)
    assert split.history[-1]["bytes_up"] > whole.history[-1]["bytes_up"]
    assert learned(split.out) == learned(whole.out)


def on_disk_unless_due(self, size, due):
    return torch.empty(size, dtype=torch.uint8) if due else None


def test_the_sum_is_the_weighted_mean_and_a_time_limit_changes_no_bit(train):
    job = merged(PLAIN, ONE_ROUND | {"task": {"sizes": [1 + at % 7 for at in range(40)]}})
    spans, timed, plain = train(job), train(job, round={"timeout": 1000}), train(job, cluster={"group_size": 1})
    assert [run.history[-1]["bytes_up"] / MODEL_BYTES for run in (spans, timed, plain)] == [8, 32, 40]
    assert bits(timed.out) == bits(spans.out)
    torch.testing.assert_close(weights(spans.out), weights(plain.out), rtol=0, atol=1e-7)


class Huge(fedloom.Algorithm):
    def uploads(self):
        return super().uploads() | {"huge": Upload(1, "sum")}

    def upload(self, client):
        return super().upload(client) | {"huge": torch.tensor([3e38])}


def test_a_worker_is_not_refused_for_a_span_that_overflows(train, caplog):
    job = merged(PLAIN, ONE_ROUND | {"task": {"sizes": [2] * 12}})
    assert bits(train(job, algorithm=Huge).out) == bits(train(job).out)
    assert "refused worker" not in caplog.text


def test_two_workers_upload_eight_models_and_a_crash_changes_no_bit(cli, train):
    job = merged(MANY, {"task": {"clients": 100}, "clients_per_round": 100, "rounds": 2, "cluster": {"workers": 2}})
    rig = Rig(cli, job, cluster={"heartbeat_timeout": 60})
    rig.plan("SIGKILL", "training", round=2, client="c10")
    assert "lost worker" in rig.run().wait(0)
    first = lines(rig.out)[0]
    assert first["bytes_up"] == 8 * first["client_bytes_up"] / 100
    assert learned(rig.out) == learned(train(job, cluster={"workers": 0}).out)
