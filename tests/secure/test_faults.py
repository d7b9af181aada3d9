"""Sites and masters that die in the middle of a secure sum. Site 3 holds c09, c10 and c11."""

import itertools
import signal

import pytest

from support.faults import Rig
from support.jobs import bits, lines, merged, results
from support.processes import wait_until
from support.silos import HERE, SECURE

TASK = {"name": f"{HERE.with_name('troubled.py')}:Troubled"}
JOB = merged(SECURE, {"task": TASK, "algorithm": "scaffold", "client": {"state": "keep"}, "checkpoint": {"every": 5}})
STEPS = list(itertools.product(("scale", "delta", "validation"), ("signing", "masking", "opening")))
FOURTH = dict.fromkeys(("c09", "c10", "c11"), "no answer")


def start_sites(rig, count):
    return [rig.worker("--index", index) for index in range(count)]


def without_bytes(run):
    return [{key: value for key, value in line.items() if key != "bytes_up"} for line in results(run)]


def test_a_kill_at_any_step_changes_no_bit(cli):
    rig = Rig(cli, JOB, troubled=False, rounds=3, cluster={"transport": "grpc"})
    rig.run("out=calm").wait(0)
    for purpose, step in STEPS:
        rig.plan("SIGKILL", f"site-{purpose}-{step}", round=1, client="c03")
        rig.plan("SIGKILL", f"master-{purpose}-{step}", round=2)
    for phase in ("training", "committing", "checkpointing"):
        rig.plan("SIGKILL", phase, round=3, client="c03" if phase == "training" else None)
    master, sites = rig.master(), start_sites(rig, 3)
    while master.poll() != 0:
        wait_until(lambda: master.poll() is not None or sites[1].poll())  # noqa: B023
        if sites[1].poll():
            sites[1].wait(-signal.SIGKILL)
            sites[1] = rig.worker("--index", 1)
        elif master.poll():
            master.wait(-signal.SIGKILL)
            master = rig.master()
    assert len(rig.hits()) == 2 * len(STEPS) + 3
    assert bits(rig.out) == bits(cli.folder / "calm")
    assert without_bytes(rig.out) == without_bytes(cli.folder / "calm")


def test_a_replica_stands_by_and_takes_over(cli):
    rig = Rig(cli, JOB, troubled=False, rounds=3, cluster={"transport": "grpc"})
    rig.run("out=calm").wait(0)
    rig.plan("SIGKILL", "site-delta-masking", round=2, client="c03")
    master = rig.master("cluster.workers=4")
    start_sites(rig, 3), rig.worker("--index", 1)
    master.wait(0)
    assert len(rig.hits()) == 1 and bits(rig.out) == bits(cli.folder / "calm")


@pytest.fixture
def four(cli):
    return Rig(cli, JOB, troubled=False, cluster={"workers": 4}, round={"timeout": 6}, eval={"every": 0}, rounds=3)


def test_before_the_opening_a_time_limit_may_leave_a_site_out_and_no_resume_needs_it(four):
    four.plan("SIGKILL", "site-delta-masking", round=2, client="c09")
    four.plan("SIGKILL", "master-scale-signing", round=3)
    master, _ = four.master(), start_sites(four, 4)
    master.wait(-signal.SIGKILL)
    four.master().wait(0)
    assert [line.get("left_out") for line in lines(four.out)] == [None, FOURTH, FOURTH]
    assert [line["examples"] for line in lines(four.out)] == [82, 59, 59]


def test_in_the_opening_a_site_is_waited_for_even_by_the_next_master(four, cli):
    four.run("out=calm").wait(0)
    four.plan("SIGKILL", "site-delta-opening", round=2, client="c09")
    master, _ = four.master(), start_sites(four, 4)
    master.until("round 2 is waiting for a worker that holds 'c09'")
    master.kill()
    master = four.master()
    master.until("round 2 must wait for 'c09'")
    four.worker("--index", 3)
    master.wait(0)
    assert bits(four.out) == bits(cli.folder / "calm")
