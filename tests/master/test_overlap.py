"""Workers train the next round while the master evaluates."""

import math
import signal

import pytest

import fedloom
from fedloom.aggregation import staging
from fedloom.errors import FedloomError, StoppedError
from fedloom.master.cancel import Cancel
from fedloom.master.sites import Sites
from support.gate import DEVICE_TASKS, IMPORTABLE
from support.jobs import PLAIN, bits, lines, merged, results, write_job
from support.processes import free_address

JOB = merged(PLAIN, {"rounds": 3, "eval": {"every": 1}})


def overlapping(folder, **keys):
    return {"name": f"{DEVICE_TASKS}:Overlapping", "folder": str(folder), **keys}


def test_an_evaluation_that_waits_for_the_next_round_changes_nothing(cli, train, tmp_path):
    cli("run", write_job(tmp_path, JOB, task=overlapping(tmp_path), cluster={"workers": 2}), env=IMPORTABLE)
    alone = train(JOB).out
    assert (bits(tmp_path / "run"), results(tmp_path / "run")) == (bits(alone), results(alone))


def test_a_round_begun_before_the_stop_neither_counts_nor_fails_the_run(cli, train, tmp_path):
    stop, address = {"metric": "test.loss", "target": 100.0}, free_address()
    job = write_job(tmp_path, JOB, task=overlapping(tmp_path, raises=True), cluster={"workers": 1}, stop=stop)
    worker = cli.start("worker", job, "--master", address, env=IMPORTABLE)
    cli("master", job, "--listen", address, env=IMPORTABLE)
    worker.wait(0)
    assert [line["round"] for line in lines(tmp_path / "run")] == [0]
    assert bits(tmp_path / "run") == bits(train(JOB, rounds=0).out)


def test_an_error_in_the_next_round_comes_after_the_evaluations_line(cli, tmp_path):
    job = write_job(tmp_path, JOB, task=overlapping(tmp_path, raises=True), cluster={"workers": 1})
    assert "a planned error" in cli.start("run", job, env=IMPORTABLE).wait(1)
    assert [sorted(line["test"]) for line in lines(tmp_path / "run")] == [["accuracy", "loss"]]


def test_a_stop_is_heard_after_the_next_round_has_failed():
    cancel = Cancel()
    cancel.set(FedloomError("a client raised"))
    cancel.check_stop()
    cancel.set(StoppedError("stopped"))
    with pytest.raises(StoppedError):
        cancel.check_stop()


def test_a_worker_that_is_lost_during_an_evaluation_counts_in_the_round_that_it_trains(cli, tmp_path):
    (tmp_path / "hold").touch()
    job, address = write_job(tmp_path, JOB, task=overlapping(tmp_path), cluster={"workers": 1}), free_address()
    master = cli.start("master", job, "--listen", address, env=IMPORTABLE)
    worker = cli.start("worker", job, "--master", address, env=IMPORTABLE)
    master.until((tmp_path / "training").exists)
    worker.signal(signal.SIGKILL)
    master.until(lambda: "lost worker" in master.output)
    (tmp_path / "hold").unlink()
    cli("worker", job, "--master", address, env=IMPORTABLE)
    master.wait(0)
    assert [line["round"] for line in lines(tmp_path / "run") if "lost_workers" in line] == [1]


class PicksOnce(fedloom.Algorithm):
    asked = False

    def select(self, server, count):
        asked, self.asked = self.asked, True
        assert asked, "a passing error"
        return server.sample(count)


def test_an_error_in_planning_the_next_round_is_not_lost(cli, tmp_path):
    job = write_job(tmp_path, JOB, algorithm=f"{__file__}:PicksOnce", cluster={"workers": 1})
    assert "a passing error" in cli.start("run", job, env=IMPORTABLE).wait(1)
    assert [line["round"] for line in lines(tmp_path / "run")] == [0]


@pytest.mark.parametrize(("room", "early"), [(0, 2), (3 * 4 * 51, 3)])
def test_only_groups_that_can_wait_in_memory_go_out_early(train, monkeypatch, room, early):
    allowances, start = [], Sites.start

    def note(sites, request, allowance=math.inf, timed=False):
        allowances.append(allowance)
        start(sites, request, allowance, timed)

    monkeypatch.setattr(Sites, "start", note)
    monkeypatch.setattr(staging, "_SMALL_BYTES", room)  # the model has 51 parameters
    train(JOB, rounds=1, cluster={"workers": 2})
    assert allowances == [early, math.inf]
