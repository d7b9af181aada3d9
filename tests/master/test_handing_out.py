"""How much work the dispatcher gives a worker at once: subtrees, and short pieces that share a message."""

import pytest

from fedloom.aggregation.tree import cut, subtrees_from
from fedloom.aggregation.work import Request, Result, Work
from fedloom.master import batching
from fedloom.master.dispatcher import Dispatcher
from fedloom.master.membership import RemoteWorker
from fedloom.master.sites import Sites
from fedloom.protos import control_pb2 as pb
from fedloom.site import Site
from fedloom.transport.channel import MemoryChannel
from support.jobs import FRAGILE, PLAIN, bits, merged, results


class Replicas:
    """Workers of one site, each of which has shown that it takes so many seconds for a group."""

    def __init__(self, paces):
        self.site, self.dispatcher = Site("", ["a"], {}), Dispatcher()
        self.paces = {RemoteWorker(MemoryChannel.pair()[0], site=self.site): pace for pace in paces}
        for worker in self.paces:
            self.dispatcher.admit(worker)
        self.start(len(paces))
        for worker, batch in self.assigned().items():
            self.deliver(worker, batch)

    def start(self, count, summable=False, **options):
        groups = cut({self.site: [f"{n:02}" for n in range(count)]}, 1)
        subtrees = [[len(one) for one in own if summable] for own in subtrees_from(groups, ())]
        size = 1 << 30 if summable else 0
        work = [
            Work(pb.Work.TRAIN, 1, self.site, clients=group.clients, upload_bytes=size, subtrees=own)
            for group, own in zip(groups, subtrees, strict=True)
        ]
        self.dispatcher.start(request := Request(work), **options)
        return request

    def assigned(self):
        return {action.worker: action.batch for action in self.dispatcher.advance(0)}

    def deliver(self, worker, batch):
        seconds = {"training": len(batch.work) * self.paces[worker]}
        self.dispatcher.deliver(worker, [Result(work, seconds=seconds) for work in batch.work])

    def play(self):
        """Gives the batches' sizes, and the seconds until the last has come back."""
        busy, now, sizes = {}, 0, []
        while True:
            for worker, batch in self.assigned().items():
                sizes.append(len(batch.work))
                busy[worker] = now + len(batch.work) * self.paces[worker], batch
            if not busy:
                return sizes, now
            worker = min(busy, key=lambda worker: busy[worker][0])
            now, batch = busy.pop(worker)
            self.deliver(worker, batch)


def subtrees(paces, groups=32):
    replicas = Replicas(paces)
    replicas.start(groups, summable=True)
    sizes, seconds = replicas.play()
    assert sum(sizes) == groups
    return sizes, seconds


def test_one_or_two_workers_upload_eight_sums_at_most():
    for groups in range(1, 33):
        assert len(subtrees([1], groups)[0]) <= 8 and len(subtrees([1, 1], groups)[0]) <= 8


@pytest.mark.parametrize(
    ("paces", "uploads", "seconds"),
    [([1] * 2, 8, 16), ([1] * 4, 16, 8), ([1] * 8, 24, 4), ([1] * 32, 32, 1), ([20, 1], 16, 40)],
)
def test_subtrees_shrink_to_keep_the_balance(paces, uploads, seconds):
    sizes, took = subtrees(paces)
    assert len(sizes) <= uploads and took <= seconds


def test_a_lost_worker_costs_a_minute_at_most():
    assert max(subtrees([20])[0]) == 2


def pace_for(limit):
    return batching._BATCH_SECONDS / (limit + 0.5)


@pytest.mark.parametrize(("limit", "sizes"), [(7, [7, 1, 6, 5, 4, 3, 2, 1, 1, 1, 1]), (0, [1] * 32)])
def test_batches_shrink_as_the_work_runs_out(limit, sizes):
    replicas = Replicas([pace_for(limit), 1000])
    replicas.start(32)
    assert replicas.play()[0] == sizes


def test_a_lost_workers_groups_go_out_singly_so_that_a_culprit_can_be_named():
    replicas = Replicas([pace_for(3), pace_for(99)])
    replicas.start(32)
    (lost, held), (other, batch) = replicas.assigned().items()
    assert (len(held.work), len(batch.work), batch.names_clients) == (3, 8, False)
    replicas.dispatcher.remove(lost, crashed=True)
    for work in held.work:
        replicas.deliver(other, batch)
        batch = replicas.assigned()[other]
        assert (batch.work, batch.names_clients) == ([work], True)
    replicas.deliver(other, batch)
    assert replicas.play()[0] == [11, 5, 3, 1, 1]


@pytest.mark.parametrize(("summable", "early"), [(False, [3]), (True, [8, 8, 8])])
def test_an_allowance_limits_the_uploads_until_it_is_lifted(summable, early):
    replicas = Replicas([0.01])
    request = replicas.start(32, summable, allowance=3)
    assert replicas.play()[0] == early
    replicas.dispatcher.start(request)
    assert sum(replicas.play()[0]) == 32 - sum(early)


@pytest.fixture
def sizes(monkeypatch):
    """Of the batches that a run delivers."""
    found, deliver = [], Sites.deliver
    monkeypatch.setattr(Sites, "deliver", lambda *given: found.append(len(given[-1])) or deliver(*given))
    return found


@pytest.mark.parametrize("changes", [{}, {"compression": "int8"}, {"client": {"state": "average"}}])
def test_batches_change_no_bit(train, monkeypatch, sizes, changes):
    job = merged(FRAGILE, {"cluster": {"workers": 0}} | changes)
    monkeypatch.setattr(batching, "_BATCH_SECONDS", 0)
    single = train(job).out
    assert set(sizes) == {1}
    monkeypatch.setattr(batching, "_BATCH_SECONDS", 1e6)
    batched = train(job).out
    assert max(sizes) > 1 and (bits(batched), results(batched)) == (bits(single), results(single))


def test_an_empty_client_does_not_lift_the_limit_on_bytes(train, monkeypatch, sizes):
    monkeypatch.setattr(batching, "_BATCH_SECONDS", 1e6)
    monkeypatch.setattr(batching, "_BATCH_BYTES", 3 * 4 * 51)  # the model has 51 parameters
    job = PLAIN | {"client": {"lockstep": False}}
    train(job, task={"sizes": [0] + [2] * 19}, rounds=1, eval={"every": 0}, server={"clip": 1})
    assert sizes[:3] == [1, 3, 3]
