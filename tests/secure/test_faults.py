"""Sites and masters that die in the middle of a secure sum. Site 3 holds c09, c10 and c11."""

import itertools
import signal

import pytest
import torch

from fedloom.report.run import RunReader
from fedloom.report.status_file import folder_status
from fedloom.report.wording import status_text
from support.faults import Rig
from support.jobs import bits, lines, merged, results, weights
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
    master.until(lambda: folder_status(RunReader(four.out))["waiting_for"])
    said = status_text(folder_status(RunReader(four.out)))
    assert "waiting for 'c09'" in said and "fedloom retire" in said and "round.min_sites" in said
    master.kill()
    master = four.master()
    master.until("round 2 must wait for 'c09'")
    four.worker("--index", 3)
    master.wait(0)
    assert bits(four.out) == bits(cli.folder / "calm")


#: In full batches, since BatchNorm on a batch of two or three blows up differences in the last bits.
SGD = {"optimizer": {"name": "sgd", "lr": 0.1}, "batch_size": 100}


@pytest.fixture
def three_of_four(cli):
    """With no time limit."""
    job = merged(SECURE, {"task": TASK, "client": SGD, "server": {"optimizer": "sgd"}, "round": {"min_sites": 3}})
    return Rig(cli, job, troubled=False, cluster={"workers": 4, "heartbeat_timeout": 5})


def assert_same_model(ours, theirs):
    for name, tensor in weights(theirs).items():
        if tensor.is_floating_point():  # integer buffers take a mean where a plain run takes a maximum
            torch.testing.assert_close(weights(ours)[name], tensor, rtol=0, atol=1e-6, msg=name)


def test_with_min_sites_a_site_that_dies_at_its_upload_leaves_the_sum_of_the_others(three_of_four, cli):
    rig = three_of_four
    rig.run("out=plain", "server.aggregate=mean", "round.min_sites=null", "cluster.workers=3").wait(0)
    rig.plan("SIGKILL", "site-delta-masking", round=1, client="c09")
    master, _ = rig.master(), start_sites(rig, 4)
    master.wait(0)
    assert [line.get("left_out") for line in lines(rig.out)] == [None, FOURTH, FOURTH]
    assert "do their work again" not in master.output
    assert_same_model(rig.out, cli.folder / "plain")


def test_with_min_sites_the_next_master_finishes_a_sum_with_a_site_that_never_returns(three_of_four, cli):
    rig, stateful = three_of_four, ("algorithm=scaffold", "eval.every=0")
    rig.run("out=calm", *stateful).wait(0)
    rig.plan("SIGKILL", "site-delta-confirming", round=2, client="c09")
    rig.plan("SIGKILL", "master-delta-opening", round=2)
    master, _ = rig.master(*stateful), [rig.worker("--index", index, *stateful) for index in range(4)]
    master.wait(-signal.SIGKILL)
    rig.master(*stateful).wait(0)
    assert bits(rig.out) == bits(cli.folder / "calm")
    assert lines(rig.out)[-1]["examples"] == 82 and "left_out" not in lines(rig.out)[-1]


def distance(ours, theirs):
    """In the first layer, which a round moves by about 0.04."""
    return (weights(ours)["0.weight"] - weights(theirs)["0.weight"]).norm()


def replay_in_the_open(rig):
    """The same arrivals with no masks, where the master discounts each client's own delta."""
    plain = ("server.aggregate=mean", "round.min_sites=null", "simulate=null")
    rig.run("out=plain", "asynchronous.buffer=9", "rounds=4", f"asynchronous.replay={rig.out}", *plain).wait(0)
    return rig.out.with_name("plain")


def test_buffered_rounds_on_a_simulated_clock_give_what_they_do_without_masks(three_of_four):
    rig = three_of_four
    run = rig.run("asynchronous.buffer=9", "rounds=4", "simulate.seconds.sigma=0.3")
    run.wait(0)
    assert [line["clients"] for line in lines(rig.out)[1:]] == [9] * 4
    assert max(line["staleness"]["max"] for line in lines(rig.out)[1:]) > 0
    assert "do their work again" not in run.output  # each evaluation has left the late site's update alone
    assert_same_model(rig.out, replay_in_the_open(rig))


def test_sums_in_eight_bits_go_on_without_a_site_that_dies_between_a_rounds_two_sums(three_of_four, cli):
    rig, overrides = three_of_four, ("compression=int8", "eval.every=0")
    rig.run("out=plain", "server.aggregate=mean", "round.min_sites=null", "cluster.workers=3").wait(0)
    rig.plan("SIGKILL", "site-delta-masking", round=1, client="c09")
    master, _ = rig.master(*overrides), [rig.worker("--index", index, *overrides) for index in range(4)]
    master.wait(0)
    assert [line.get("left_out") for line in lines(rig.out)] == [FOURTH, FOURTH]
    assert 1e-5 < distance(rig.out, cli.folder / "plain") < 0.002


def test_buffered_sums_in_eight_bits_discount_a_late_site_and_its_feedback(three_of_four):
    rig = three_of_four
    compression = "compression={name: int8, error_feedback: true}"
    rig.run("asynchronous.buffer=9", "rounds=4", "simulate.seconds.sigma=0.3", compression).wait(0)
    assert max(line["staleness"]["max"] for line in lines(rig.out)[1:]) > 0
    assert 1e-5 < distance(rig.out, replay_in_the_open(rig)) < 0.002


def test_buffered_rounds_in_real_time_wait_neither_for_a_slow_site_nor_for_a_dead_one(three_of_four):
    rig = three_of_four
    slow = rig.plan("pause", "training", round=1, client="c09")
    rig.plan("SIGKILL", "training", round=3, client="c00")
    master, _ = rig.master("asynchronous.buffer=9", "rounds=4", "eval.every=0"), start_sites(rig, 4)
    master.until(lambda: len(rig.hits()) == 2)
    rig.release(slow)
    master.wait(0)
    assert [line["staleness"]["max"] for line in lines(rig.out)] == [0, 0, 2, 0]
    assert_same_model(rig.out, replay_in_the_open(rig))
