"""Ranks under the variables that torchrun and srun set, without the launchers themselves."""

import os
import signal

import pytest
from torch.distributed import TCPStore

from fedloom.errors import InputError
from fedloom.launch.commands import find_world
from support.gate import IMPORTABLE, Gate
from support.jobs import FRAGILE, PLAIN, bits, lines, write_job
from support.processes import free_address

STORE = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}


@pytest.fixture
def store():
    return TCPStore("127.0.0.1", 0, is_master=True)


def torchrun(rank, size, port, agent=True):
    ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    return STORE | {
        key: str(value) for key, value in (ranks | {"MASTER_PORT": port, "TORCHELASTIC_USE_AGENT_STORE": agent}).items()
    }


def srun(rank, size, folder, **more):
    variables = {"PROCID": rank, "STEP_NUM_TASKS": size, "STEP_NUM_NODES": 1, "JOB_ID": 7, "STEP_ID": 0} | more
    slurm = {f"SLURM_{key}": str(value) for key, value in variables.items()}
    return IMPORTABLE | slurm | {"FEDLOOM_NOTES": str(folder / "notes")}


def world_under(monkeypatch, variables):
    monkeypatch.setattr(os, "environ", variables)
    return find_world()


def test_workers_fill_each_nodes_gpus_from_the_first(monkeypatch):
    nodes = [STORE | {"RANK": str(rank), "LOCAL_RANK": str(rank % 3), "WORLD_SIZE": "6"} for rank in range(1, 6)]
    assert [world_under(monkeypatch, variables).local_index for variables in nodes] == [0, 1, 0, 1, 2]
    cyclic = [
        {"SLURM_PROCID": task, "SLURM_NODEID": task % 2, "SLURM_LOCALID": task // 2, "SLURM_STEP_NUM_TASKS": 5}
        for task in range(1, 5)
    ]
    worlds = [world_under(monkeypatch, {key: str(value) for key, value in task.items()}) for task in cyclic]
    assert [world.local_index for world in worlds] == [0, 0, 1, 1]


def test_which_variables_make_a_launch(monkeypatch, tmp_path):
    assert world_under(monkeypatch, {"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}) is None  # a batch script
    assert world_under(monkeypatch, srun(0, 1, tmp_path)) is None
    assert world_under(monkeypatch, {"RANK": "3"}) is None
    assert world_under(monkeypatch, srun(1, 2, tmp_path) | torchrun(5, 8, 1)).rank == 5
    with pytest.raises(InputError, match="WORLD_SIZE is 'many', not a whole number"):
        world_under(monkeypatch, torchrun(0, "many", 1))
    with pytest.raises(InputError, match="rank 2 of 2"):
        world_under(monkeypatch, torchrun(2, 2, 1))
    monkeypatch.setattr(os, "isatty", lambda _: True)
    assert world_under(monkeypatch, srun(0, 4, tmp_path, TASK_PID=1)) is None  # typed into `srun --pty bash`
    assert world_under(monkeypatch, srun(0, 4, tmp_path, TASK_PID=os.getpid())).size == 4


def test_a_world_of_one_trains_in_its_own_process(cli, tmp_path):
    gate = Gate(tmp_path)
    gate.hold_after(0)
    rank = cli.start("run", write_job(tmp_path, gate.job), env=IMPORTABLE | torchrun(0, 1, 1))
    assert list(rank.until(gate.held)) == [rank.pid]
    gate.open()
    rank.wait()


def test_without_an_agent_rank_0_holds_the_store_and_ranks_hold_their_own_data(cli, tmp_path):
    job, port = write_job(tmp_path, FRAGILE, task={"clients": 7, "first": "{worker}"}), free_address().split(":")[1]
    ranks = [cli.start("run", job, "cluster.workers=9", env=torchrun(rank, 3, port, False)) for rank in (2, 1, 0)]
    for rank in ranks:
        rank.wait()
    cli("run", job, "out=local")
    assert bits(tmp_path / "run") == bits(tmp_path / "local")


def test_a_given_token_is_not_stored_and_a_late_rank_learns_of_the_end(cli, store, tmp_path):
    job, token = write_job(tmp_path, PLAIN), {"FEDLOOM_TOKEN": "a given secret token"}
    master = cli.start("run", job, env=torchrun(0, 2, store.port) | token)
    master.until("listening on")
    assert b"port" in store.get("fedloom/master") and b"a given secret token" not in store.get("fedloom/master")
    cli("run", job, env=torchrun(1, 2, store.port) | token)
    master.wait()
    assert cli("run", job, env=torchrun(1, 2, store.port)) == ""


def test_a_worker_gives_up_with_torchruns_store(cli, tmp_path):
    output = cli("run", write_job(tmp_path, PLAIN), env=torchrun(1, 2, free_address().split(":")[1]), code=1)
    assert "has closed, so the launch is over" in output and "Traceback" not in output


def test_a_worker_that_cannot_start_ends_every_rank(cli, tmp_path):
    job = write_job(tmp_path, PLAIN)
    master, sound = (cli.start("run", job, env=srun(rank, 3, tmp_path)) for rank in (0, 1))
    cli("run", job, "cluster.device=cuda:99", env=srun(2, 3, tmp_path), code=2)
    assert "cannot start: cluster.device is cuda:99" in master.wait(2)
    sound.wait(None)
    assert sound.poll() in (1, 2)  # by whether it heard from the master itself or read its note


def test_a_rank_that_never_comes_ends_the_run(cli, tmp_path):
    job = write_job(tmp_path, PLAIN, cluster={"reconnect_timeout": 0.5})
    assert "only 0 of 1 workers have connected" in cli("run", job, env=srun(0, 2, tmp_path), code=1)
    assert "set FEDLOOM_NOTES to a folder" in cli("run", job, env=srun(1, 2, tmp_path / "elsewhere"), code=1)
    assert "cannot write in" in cli("run", job, env=srun(0, 2, job), code=2)


def test_a_requeued_job_ignores_overwrite_and_a_frozen_worker_ends_with_it(cli, tmp_path):
    gate = Gate(tmp_path)
    gate.hold_after(2)
    job = write_job(tmp_path, gate.job)

    def start(**more):
        return [cli.start("run", job, "--overwrite", env=srun(rank, 2, tmp_path, **more)) for rank in (0, 1)]

    master, worker = start()
    os.kill(min(master.until(gate.held)), signal.SIGSTOP)
    master.signal(signal.SIGUSR1)
    master.wait(75)
    gate.open()
    again, _ = start(RESTART_COUNT=1)
    assert "after round 2" in again.wait()
    another, _ = start(JOB_ID=8, RESTART_COUNT=1)
    assert "resuming" not in another.wait() and len(lines(tmp_path / "run")) == 5
    worker.wait(75)
