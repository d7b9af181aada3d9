"""Several short pieces of work in one message."""

import pytest

from fedloom.master import session
from fedloom.master.pool import Member, Pool
from fedloom.master.roster import Site
from fedloom.master.work import Assignment, Broadcast, Delivery
from fedloom.protos import control_pb2 as pb
from fedloom.transport.channel import MemoryChannel
from support.jobs import FRAGILE, PLAIN, bits, merged, results


@pytest.fixture
def posted():
    """A pool with 32 groups, and its two workers."""
    pool, site = Pool(), Site("", ["a"], {})
    members = [Member(MemoryChannel.pair()[0], site=site) for _ in range(2)]
    for member in members:
        pool.connect(member)
    pool.post(Assignment(pb.Work.TRAIN, 1, site, Broadcast({}), index=index) for index in range(32))
    return pool, members


def bundles(pool, member, limit):
    left, sizes = 32, []
    while left:
        taken = pool.take(member, lambda _: limit)
        pool.deliver(member, [Delivery(assignment) for assignment in taken])
        assert [assignment.index for assignment in taken] == list(range(32 - left, 32 - left + len(taken)))
        left -= len(taken)
        sizes.append(len(taken))
    return sizes


@pytest.mark.parametrize(("limit", "sizes"), [(7, [7, 7, 5, 4, 3, 2, 1, 1, 1, 1]), (0, [1] * 32)])
def test_bundles_shrink_as_the_work_runs_out(posted, limit, sizes):
    pool, (member, _) = posted
    assert bundles(pool, member, limit) == sizes


def test_a_lost_workers_groups_go_out_singly_so_that_a_culprit_can_be_named(posted):
    pool, (lost, other) = posted
    pool.take(lost, lambda _: 3)
    lost.channel.close()
    assert bundles(pool, other, 99) == [1, 1, 1, 15, 7, 4, 2, 1]


@pytest.mark.parametrize("changes", [{}, {"compression": "int8"}, {"client": {"state": "average"}}])
def test_bundles_change_no_bit(train, monkeypatch, changes):
    job, sizes, deliver = merged(FRAGILE, {"cluster": {"workers": 0}} | changes), [], Pool.deliver
    monkeypatch.setattr(Pool, "deliver", lambda *given: sizes.append(len(given[-1])) or deliver(*given))
    monkeypatch.setattr(session, "_BUNDLE_SECONDS", 0)
    single = train(job).out
    assert set(sizes) == {1}
    monkeypatch.setattr(session, "_BUNDLE_SECONDS", 1e6)
    bundled = train(job).out
    assert max(sizes) > 1 and (bits(bundled), results(bundled)) == (bits(single), results(single))


def test_an_empty_client_does_not_lift_the_limit_on_bytes(train, monkeypatch):
    sizes, deliver = [], Pool.deliver
    monkeypatch.setattr(Pool, "deliver", lambda *given: sizes.append(len(given[-1])) or deliver(*given))
    monkeypatch.setattr(session, "_BUNDLE_SECONDS", 1e6)
    monkeypatch.setattr(session, "_BUNDLE_BYTES", 3 * 4 * 51)  # the model has 51 parameters
    train(PLAIN, task={"sizes": [0] + [2] * 19}, rounds=1, eval={"every": 0})
    assert sizes[:3] == [1, 3, 3]
