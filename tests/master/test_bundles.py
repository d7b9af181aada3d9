"""Several short pieces of work in one message."""

import pytest

from fedloom.aggregation.work import Request, Result, Version, Work
from fedloom.master import dispatcher as module
from fedloom.master.cancel import Cancel
from fedloom.master.dispatcher import Dispatcher
from fedloom.master.membership import Worker
from fedloom.master.store.sites import Site
from fedloom.protos import control_pb2 as pb
from fedloom.transport.channel import MemoryChannel
from support.jobs import FRAGILE, PLAIN, bits, merged, results


class Replicas:
    """Two workers of one site that have shown their pace. The second is busy for good, and 32 groups wait."""

    def __init__(self, dispatcher, limit):
        self.dispatcher, self.site, self.limit = dispatcher, Site("", ["a"], {}), limit
        self.first, self.second = (Worker(MemoryChannel.pair()[0], site=self.site) for _ in range(2))
        self.orders = {worker: dispatcher.connect(worker) for worker in (self.first, self.second)}
        for worker in self.orders:
            dispatcher.admit(worker)
        self.post(2)
        self.warm_up = {worker: orders.get() for worker, orders in self.orders.items()}
        self.post(32)

    def post(self, count):
        work = [Work(pb.Work.TRAIN, 1, self.site, Version({}), shard=index) for index in range(count)]
        self.dispatcher.post(Request(work), count)

    def exchange(self, worker, bundle):
        seconds = {"training": len(bundle) * module._BUNDLE_SECONDS / (self.limit + 0.5)}
        self.dispatcher.deliver(worker, [Result(worker, work, seconds=seconds) for work in bundle])
        return self.orders[worker].get()

    def bundles(self, worker):
        bundle, left, sizes = self.warm_up[worker], 32, []
        while left:
            bundle = self.exchange(worker, bundle)
            assert [work.shard for work in bundle] == list(range(32 - left, 32 - left + len(bundle)))
            left -= len(bundle)
            sizes.append(len(bundle))
        return sizes


@pytest.fixture
def dispatcher():
    with Dispatcher(Cancel(), lambda pid: None) as dispatcher:
        yield dispatcher


@pytest.mark.parametrize(("limit", "sizes"), [(7, [7, 7, 5, 4, 3, 2, 1, 1, 1, 1]), (0, [1] * 32)])
def test_bundles_shrink_as_the_work_runs_out(dispatcher, limit, sizes):
    replicas = Replicas(dispatcher, limit)
    assert replicas.bundles(replicas.first) == sizes


def test_a_lost_workers_groups_go_out_singly_so_that_a_culprit_can_be_named(dispatcher):
    replicas = Replicas(dispatcher, 3)
    assert len(replicas.exchange(replicas.first, replicas.warm_up[replicas.first])) == 3
    replicas.first.channel.close()
    replicas.limit = 99
    assert replicas.bundles(replicas.second) == [1, 1, 1, 15, 7, 4, 2, 1]


@pytest.mark.parametrize("changes", [{}, {"compression": "int8"}, {"client": {"state": "average"}}])
def test_bundles_change_no_bit(train, monkeypatch, changes):
    job, sizes, deliver = merged(FRAGILE, {"cluster": {"workers": 0}} | changes), [], Dispatcher.deliver
    monkeypatch.setattr(Dispatcher, "deliver", lambda *given: sizes.append(len(given[-1])) or deliver(*given))
    monkeypatch.setattr(module, "_BUNDLE_SECONDS", 0)
    single = train(job).out
    assert set(sizes) == {1}
    monkeypatch.setattr(module, "_BUNDLE_SECONDS", 1e6)
    bundled = train(job).out
    assert max(sizes) > 1 and (bits(bundled), results(bundled)) == (bits(single), results(single))


def test_an_empty_client_does_not_lift_the_limit_on_bytes(train, monkeypatch):
    sizes, deliver = [], Dispatcher.deliver
    monkeypatch.setattr(Dispatcher, "deliver", lambda *given: sizes.append(len(given[-1])) or deliver(*given))
    monkeypatch.setattr(module, "_BUNDLE_SECONDS", 1e6)
    monkeypatch.setattr(module, "_BUNDLE_BYTES", 3 * 4 * 51)  # the model has 51 parameters
    train(PLAIN, task={"sizes": [0] + [2] * 19}, rounds=1, eval={"every": 0}, cluster={"group_size": 1})
    assert sizes[:3] == [1, 3, 3]
