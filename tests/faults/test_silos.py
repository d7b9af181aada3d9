"""Sites whose clients nobody else holds. Site 0 has c00 and c01, site 1 has c02 and c03."""

import signal

import pytest

from support.faults import Rig
from support.jobs import bits, lines

SILOS = {"task": {"clients": 2, "first": "{worker}"}, "clients_per_round": 1.0, "rounds": 5}
SECOND_SITE = {"c02": "no answer", "c03": "no answer"}
TIMEOUT = 6


def start_sites(rig, count=2):
    return [rig.worker("--index", index) for index in range(count)]


def left_out(rig):
    return [line.get("left_out") for line in lines(rig.out)[1:]]


@pytest.mark.parametrize("transport", ["gloo", "grpc"])
def test_a_round_waits_for_a_lost_site_and_says_so(cli, transport):
    rig = Rig(cli, **SILOS, cluster={"transport": transport})
    rig.run("out=alone").wait(0)
    rig.plan("SIGKILL", "training", round=2, client="c02")
    master, _ = rig.master(), start_sites(rig)
    master.until("round 2 is waiting for a worker that holds 'c02', 'c03'")
    assert "waiting for 'c02', 'c03'" in cli("status", "--master", rig.address)
    rig.worker("--index", 1)
    master.wait(0)
    assert bits(rig.out) == bits(cli.folder / "alone")


def test_a_lost_site_costs_one_timeout_even_across_a_restart_and_may_return(cli):
    rig = Rig(cli, **SILOS, round={"timeout": TIMEOUT, "min_clients": 2})
    rig.plan("SIGKILL", "training", round=2, client="c02")
    rig.plan("SIGTERM", "posting", round=3)
    master, _ = rig.master(), start_sites(rig)
    assert "round 2 closed without 'c02', 'c03'" in master.wait(75)

    pause = rig.plan("pause", "posting", round=5)
    master = rig.master("round.timeout=100000")
    master.until(lambda: rig.hits(pause))
    returned = rig.worker("--index", 1)
    master.until(f":{returned.pid} joined")
    rig.release(pause)
    master.wait(0)
    assert left_out(rig) == [None, SECOND_SITE, SECOND_SITE, SECOND_SITE, None]
    assert [line["clients"] for line in lines(rig.out)] == [0, 4, 2, 2, 2, 4]


@pytest.mark.parametrize("transport", ["gloo", "grpc"])
def test_a_stragglers_late_answer_never_counts(cli, transport):
    rig = Rig(cli, **SILOS, round={"timeout": TIMEOUT}, eval={"every": 0}, cluster={"transport": transport})
    slow = rig.plan("pause", "uploading", round=2)
    pause = rig.plan("pause", "posting", round=3)
    master, _ = rig.master(), start_sites(rig)
    master.until(lambda: rig.hits(pause))
    rig.release(slow)
    master.until(lambda: master.output.count("joined") == 3)
    rig.release(pause)
    master.wait(0)
    assert [line["clients"] for line in lines(rig.out)] == [4, 2, 4, 4, 4]


def test_fedloom_run_replaces_a_worker_that_is_stuck(cli):
    rig = Rig(cli, **SILOS, round={"timeout": TIMEOUT}, eval={"every": 0})
    rig.plan("pause", "training", round=2, client="c02")
    pause = rig.plan("pause", "posting", round=4)
    run = rig.run()
    run.until("worker 1 joined")
    rig.release(pause)
    run.wait(0)
    assert (lines(rig.out)[1]["left_out"], lines(rig.out)[-1]["clients"]) == (SECOND_SITE, 4)


def test_below_the_minimum_the_run_checkpoints_and_fails(cli):
    rig = Rig(cli, **SILOS, round={"timeout": TIMEOUT, "min_clients": 3}, checkpoint={"every": 100})
    rig.run("out=alone").wait(0)
    rig.plan("SIGKILL", "training", round=3, client="c02")
    master, (survivor, lost) = rig.master(), start_sites(rig)
    said = master.wait(1)
    assert "round 3 has answers from 2 of its 4 clients" in said and "Missing: 'c02', 'c03'" in said
    survivor.wait(1)
    lost.wait(-signal.SIGKILL)
    assert "after round 2" in rig.run().wait(0)
    assert bits(rig.out) == bits(cli.folder / "alone")


def test_a_new_site_enters_at_a_round_that_a_crash_does_not_move(cli):
    rig = Rig(cli, **SILOS, checkpoint={"every": 2}, eval={"every": 0}, cluster={"workers": 1})
    pause = rig.plan("pause", "posting", round=3)
    rig.plan("SIGKILL", "summing", round=4)
    master, _ = rig.master(), start_sites(rig, 1)
    master.until(lambda: rig.hits(pause))
    newcomer = rig.worker("--index", 1)
    master.until(f":{newcomer.pid} joined")
    rig.release(pause)
    master.wait(-signal.SIGKILL)
    assert "after round 2" in rig.master().wait(0)
    assert [(line["clients"], line.get("new_clients")) for line in lines(rig.out)] == [
        *[(2, None)] * 3,
        (4, 2),
        (4, None),
    ]
