"""Workers that are slow, that crash, and that come and go."""

import signal

import pytest

from support.faults import Rig
from support.jobs import FRAGILE, lines


def test_a_killed_worker_is_noticed_without_waiting_for_a_heartbeat(cli, train):
    rig = Rig(cli, cluster={"heartbeat_timeout": 100_000, "loader_workers": 1})
    rig.plan("SIGKILL", "uploading", round=2)
    assert "while uploading in round 2" in rig.run().wait(0)
    rig.assert_undisturbed(train, cluster={"loader_workers": 0})


def test_a_client_that_holds_the_interpreter_lock_is_no_failure(cli):
    rig = Rig(cli, rounds=1)
    held = rig.plan("hold the lock", "training")
    assert "lost worker" not in rig.run().wait(0)
    assert rig.hits(held)


@pytest.mark.parametrize("phase, round", [("training", 1), ("evaluating", 2)])
def test_a_client_that_keeps_killing_its_worker_is_named(cli, train, phase, round):
    rig = Rig(cli, FRAGILE, clients_per_round=1.0)
    poison = rig.plan("SIGKILL", phase, round, client="c07", repeat=True)
    assert f"the client 'c07' killed its worker 4 times in round {round}" in rig.run().wait(1)
    rig.release(poison)
    rig.run().wait(0)
    rig.assert_undisturbed(train)


def test_a_model_that_kills_every_worker_on_arrival_ends_the_run(cli):
    rig = Rig(cli, cluster={"workers": 1})
    rig.plan("SIGKILL", "downloading", repeat=True)
    assert "lost 20 workers in round 0" in rig.run().wait(1)


def test_a_worker_that_never_gets_to_join_ends_the_run(cli):
    rig = Rig(cli, cluster={"workers": 1})
    rig.plan("SIGKILL", "loading", repeat=True)
    assert "worker 0 was killed by signal 9 before it could join" in rig.run().wait(1)


def test_a_client_that_raises_stops_the_run_unless_it_may_be_skipped(cli):
    rig = Rig(cli, clients_per_round=1.0)
    rig.plan("raise", "training", round=2, client="c03", repeat=True)
    said = rig.run().wait(1)
    assert "the client 'c03' in round 2" in said and "a planned error" in said
    assert "resuming" in rig.run("round.on_error=skip").wait(0)
    assert [line.get("left_out") for line in lines(rig.out)] == [None, None, *[{"c03": "raised"}] * 3]
    assert [line["clients"] for line in lines(rig.out)] == [0, 8, 7, 7, 7]


@pytest.mark.parametrize("transport", ["gloo", "grpc", "rpc"])
def test_workers_start_first_join_late_and_leave(cli, train, transport):
    rig = Rig(cli, cluster={"workers": 1, "transport": transport, "heartbeat_timeout": 30})
    pause = rig.plan("pause", "posting", round=2)
    early = rig.worker()
    early.until("waiting for the master")
    master = rig.master()
    master.until(lambda: rig.hits(pause))
    late = rig.worker()
    late.until("joined")
    early.signal(signal.SIGTERM)
    early.wait(0)
    rig.release(pause)
    assert f":{early.pid} left" in master.wait(0)
    assert "warning" not in master.output
    late.wait(0)
    rig.assert_undisturbed(train)


def test_a_worker_gives_up_on_a_master_that_stays_away(cli):
    rig = Rig(cli, cluster={"workers": 1, "reconnect_timeout": 1})
    rig.plan("SIGSTOP", "summing", round=2)
    rig.master().until("listening")
    assert f"no answer from the master at {rig.address} for 1 s" in rig.worker().wait(1)


def test_workers_exit_when_the_run_fails(cli):
    rig = Rig(cli)
    rig.plan("raise", "summing", round=2)
    master, *workers = rig.master(), rig.worker(), rig.worker()
    master.wait(1)
    for worker in workers:
        assert "the run has failed" in worker.wait(1)


def test_a_site_whose_worker_was_refused_is_not_waited_for(cli, train):
    rig = Rig(cli, cluster={"workers": 1})
    master = rig.master()
    assert "could not open" in rig.worker("task.first=1", env={"GLOO_SOCKET_IFNAME": "absent0"}).wait(2)
    rig.plan("raise", "loading")
    assert "a planned error" in rig.worker().wait(1)
    rig.worker().wait(0)
    assert master.wait(0).count("refused worker") == 2
    rig.assert_undisturbed(train)
