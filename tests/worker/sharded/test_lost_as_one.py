"""The ranks start, fail and end as one worker."""

import os
import signal
import sys

import psutil
import pytest

from support.jobs import bits
from support.processes import free_address, is_running

FSDP = ("cluster.parallel=fsdp", "cluster.ranks=2")


def waiting_rank(process, folder):
    process.until((folder / "waiting").exists)
    return psutil.Process(int((folder / "waiting").read_text()))


@pytest.fixture
def calm(run, odd_job, tmp_path):
    """The model of a run in which nothing happens."""
    run(odd_job(rounds=1, eval={"every": 0}), "calm", *FSDP)
    return bits(tmp_path / "calm")


@pytest.fixture
def job(odd_job, calm):
    return odd_job("Troubled", task={"trouble": "wait"}, rounds=1, eval={"every": 0})


@pytest.mark.parametrize("lost", [0, 1])
def test_losing_a_rank_loses_the_worker_and_the_run_goes_on(cli, job, calm, tmp_path, lost):
    running = cli.start("run", job, *FSDP)
    last = waiting_rank(running, tmp_path)
    ranks = [last.parent(), last]
    ranks[lost].kill()
    assert running.wait().count("lost worker") == 1
    assert not any(map(is_running, ranks))
    assert bits(tmp_path / "run") == calm


def test_spawned_ranks_leave_together_on_a_signal(cli, odd_job, tmp_path):
    job, address = odd_job("Troubled", task={"trouble": "wait"}), free_address()
    master = cli.start("master", job, "--listen", address)
    no_gpu = {"CUDA_VISIBLE_DEVICES": ""}
    worker = cli.start("worker", job, "--master", address, *FSDP, "cluster.device=auto", env=no_gpu)
    last = waiting_rank(worker, tmp_path)
    os.killpg(worker.pid, signal.SIGTERM)
    os.unlink(tmp_path / "waiting")
    assert "error" not in worker.wait()
    assert not is_running(last)
    master.until("waiting for a worker")


def test_torchruns_ranks_are_one_worker_and_outlive_the_master(cli, job, calm, tmp_path):
    address = free_address()
    master = cli.start("master", job, "--listen", address)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, "--no-python"]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", free_address().partition(":")[2], "--"]
    worker = cli.start("worker", job, "--master", address, "cluster.parallel=fsdp", prefix=torchrun)
    waiting_rank(worker, tmp_path)
    master.kill()
    os.unlink(tmp_path / "waiting")
    cli("master", job, "--listen", address)
    assert worker.wait().count("joined as") == 2
    assert bits(tmp_path / "run") == calm


def test_an_error_in_the_last_rank_reaches_the_master(run, odd_job):
    output = run(odd_job("Troubled", task={"trouble": "error"}), "run", FSDP[0], "cluster.ranks=3", code=1)
    assert "rank 2: the client 'c0' in round 1 failed" in output
    assert "KeyError: 'a broken example'" in output


def test_ranks_that_train_different_layers_are_told_so(run, odd_job):
    assert "path depends on its data" in run(odd_job("Troubled", task={"trouble": "path"}), "run", *FSDP, code=2)
