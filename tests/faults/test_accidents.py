"""Ordinary accidents: a site that never returns, a broken replica, a client that hangs, a folder that is deleted."""

import ctypes
import math
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fedloom
from fedloom.launch.load import load_program
from fedloom.launch.sweep.pool import PointPool
from fedloom.launch.worker import Placement, run_worker
from fedloom.system import processes
from support.faults import Rig
from support.gate import IMPORTABLE
from support.jobs import PLAIN, bits, lines, merged, results, write_job
from support.processes import free_address
from support.tasks import Plain

SILOS = {"task": {"clients": 2, "first": "{worker}"}, "clients_per_round": 1.0, "rounds": 5}


class Unlucky(Plain):
    """Its reads fail as the variable BROKEN says, and a client or the test data may hang."""

    def __init__(self, hangs: str = "", native: bool = False):
        super().__init__(sizes=(4,) * 30)
        self.hangs, self.native = hangs, native

    def wrap(self, name, data):
        task = self

        class Data(torch.utils.data.Dataset):
            def __len__(self):
                if os.environ.get("BROKEN") == "wholly":
                    raise OSError("Input/output error")
                return len(data)

            def __getitem__(self, index):
                if name in os.environ.get("BROKEN", "").split():
                    raise OSError("Input/output error")
                if name == task.hangs:
                    Path("hanging").touch()
                    if task.native:  # a lock that is taken twice, which no signal interrupts
                        mutex = ctypes.create_string_buffer(64)
                        for _ in range(2):
                            ctypes.CDLL(None).pthread_mutex_lock(mutex)
                    time.sleep(10_000)
                return data[index]

        return Data()

    def clients(self):
        return {name: self.wrap(name, data) for name, data in super().clients().items()}

    def test_data(self):
        return self.wrap("test", super().test_data()) if self.hangs == "test" else None


UNLUCKY = PLAIN | {"task": {"name": f"{__file__}:Unlucky"}}


@pytest.mark.parametrize("broken", ["wholly", " ".join(f"c{index:02}" for index in range(1, 30, 2))])
def test_a_broken_replica_costs_no_client(cli, train, tmp_path, monkeypatch, broken):
    job = merged(UNLUCKY, {"rounds": 4, "round": {"on_error": "skip"}, "cluster": {"group_size": 2}})
    path, address = write_job(tmp_path, job, cluster={"workers": 2}), free_address()
    master = cli.start("master", path, "--listen", address, env=IMPORTABLE)
    bad = cli.start("worker", path, "--master", address, env=IMPORTABLE | {"BROKEN": f"{broken}"})
    master.until("joined")
    cli("worker", path, "--master", address, env=IMPORTABLE | {"BROKEN": "c07"})
    assert f":{bad.pid} fails where others do not" in master.wait(0)
    assert master.output.count("fails where others do not") == 1
    assert [line["left_out"] for line in lines(tmp_path / "run")[1:]] == [{"c07": "raised"}] * 4
    monkeypatch.setenv("BROKEN", "c07")
    assert bits(tmp_path / "run") == bits(train(job).out)


@pytest.mark.parametrize("way", ["in one process", "launched", "apart"])
def test_a_client_that_hangs_is_left_out_alone_from_the_next_round_on(cli, tmp_path, way):
    job = merged(UNLUCKY, {"task": {"hangs": "c10"}, "rounds": 3, "round": {"timeout": 4}, "eval": {"every": 0}})
    path = write_job(tmp_path, job, cluster={"workers": int(way != "in one process"), "group_size": 4})
    if way == "apart":
        worker = cli.start("worker", path, "--master", address := free_address(), env=IMPORTABLE)
        cli("master", path, "--listen", address, env=IMPORTABLE)
        worker.wait(0)
    else:
        cli("run", path, env=IMPORTABLE)
    first, *later = (line["left_out"] for line in lines(tmp_path / "run"))
    assert len(first) == 22 and later == [{"c10": "no answer"}] * 2


def test_a_first_client_that_hangs_does_not_block_the_run(cli, tmp_path):
    job = merged(UNLUCKY, {"task": {"hangs": "c00"}, "rounds": 1, "round": {"timeout": 3}, "eval": {"every": 0}})
    assert "round 1 starts again with 'c00' last" in cli("run", write_job(tmp_path, job), env=IMPORTABLE)
    assert [line["left_out"] for line in lines(tmp_path / "run")] == [{"c00": "no answer"}]


def stored_variates(out):
    homes = (out / "checkpoints" / "clients").glob("*/*")
    newest = (max(home.iterdir(), key=lambda file: int(file.name.partition("-")[0])) for home in homes)
    return [(int(path.name.partition("-")[0]), load_file(path)["algorithm/variate"]) for path in newest]


@pytest.mark.parametrize("live", [True, False])
def test_a_retired_site_leaves_at_a_recorded_round(cli, live):
    rig = Rig(cli, **SILOS, checkpoint={"every": 1 if live else 2, "keep": 9})
    rig.plan("SIGKILL", "training", round=3, client="c02")
    master, _ = rig.master(), [rig.worker("--index", index) for index in range(2)]
    master.until("round 3 is waiting for a worker that holds 'c02', 'c03'")
    assert "no site of the run holds" in cli("retire", rig.out, "nobody", code=2)
    if not live:
        master.kill()
    assert "without the site of 'c02', 'c03'" in cli("retire", rig.out, "c03")
    assert "only site" in cli("retire", rig.out, "c00", code=2)
    assert "is retired from round 3 on" in (master if live else rig.master()).wait(0)
    counts = [(line["clients"], line.get("retired_clients")) for line in lines(rig.out)[1:]]
    assert counts == [(4, None), (4, None), (2, 2), (2, None), (2, None)]
    # SCAFFOLD's sum no longer has the variates of the clients that left.
    total = load_file(rig.out / "checkpoints" / "round-000005" / "state.safetensors")["state/variates"]
    torch.testing.assert_close(total, sum(variate for round, variate in stored_variates(rig.out) if round == 5))

    before = bits(rig.out), results(rig.out)
    for round in (3, 4, 5):
        shutil.rmtree(rig.out / "checkpoints" / f"round-00000{round}", ignore_errors=True)
    assert "stays out, since its site has been retired" in rig.run("rounds=5", "round.timeout=1000").wait(0)
    assert (bits(rig.out), results(rig.out)) == before


def test_a_site_that_leaves_before_it_has_entered_is_never_waited_for(cli):
    rig = Rig(cli, **SILOS, eval={"every": 0}, cluster={"workers": 1})
    pause = rig.plan("pause", "posting", round=2)
    master, _ = rig.master(), rig.worker()
    master.until(lambda: rig.hits(pause))
    stranger = rig.worker("--index", 7)
    master.until(f":{stranger.pid} joined")
    stranger.signal(signal.SIGTERM)
    master.until(f":{stranger.pid} left")
    rig.release(pause)
    master.wait(0)
    assert [line["clients"] for line in lines(rig.out)] == [2] * 5


@pytest.mark.parametrize("phase", ["posting", "recording", "checkpointing"])
def test_a_master_whose_folder_is_deleted_leaves_its_successor_alone(cli, train, phase):
    rig = Rig(cli, cluster={"workers": 0})
    pause = rig.plan("pause", phase, round=2)
    first = rig.run("seed=1")
    first.until(lambda: rig.hits(pause))
    if phase == "checkpointing":  # training goes on until the next checkpoint is due
        first.until(lambda: len(lines(rig.out)) == 4)
    else:  # the writer of checkpoints goes on
        first.until((rig.out / "checkpoints" / "round-000001").exists)
    # It goes in one step, since the master never stops rewriting its status file.
    rig.out.rename(cli.folder / "deleted")
    shutil.rmtree(cli.folder / "deleted", ignore_errors=True)
    rig.run().wait(0)
    files = {path: path.read_bytes() for path in rig.out.rglob("*") if path.is_file() and path.name != "metrics.jsonl"}
    rig.release(pause)
    assert "was deleted, moved or taken by another master" in first.wait(1)
    assert files == {path: path.read_bytes() for path in files}
    if phase != "recording":  # this pause lies between the master's check and its write
        rig.assert_undisturbed(train)


def test_an_interrupted_overwrite_does_not_advise_to_overwrite_again(cli):
    rig = Rig(cli, cluster={"workers": 0})
    rig.plan("SIGINT", "posting", round=3)
    said = rig.run("--overwrite").wait(75)
    assert "To resume, leave out --overwrite" in said and "same command" not in said


@pytest.mark.parametrize(
    ("hangs", "workers", "native", "name"),
    [
        ("c03", 0, False, "SIGINT"),
        ("test", 0, False, "SIGTERM"),
        ("test", 1, False, "SIGINT"),
        ("test", 1, True, "SIGTERM"),
    ],
)
def test_the_first_signal_is_acknowledged_and_the_second_obeyed(cli, tmp_path, hangs, workers, native, name):
    job = write_job(tmp_path, UNLUCKY, task={"hangs": hangs, "native": native}, cluster={"workers": workers})
    run = cli.start("run", job, env=IMPORTABLE)
    run.until((tmp_path / "hanging").exists)
    run.signal(getattr(signal, name))
    run.until(f"got {name}, so stopping at the next safe point")
    run.signal(getattr(signal, name))
    said = run.wait(75)
    assert "stopping at once" in said and "Traceback" not in said


def test_a_storm_of_signals_shows_no_traceback(cli, tmp_path):
    run = cli.start("run", write_job(tmp_path, PLAIN, rounds=10**6, cluster={"workers": 3}))
    run.until(lambda: len(lines(tmp_path / "run")) > 2)
    while run.poll() is None:
        try:
            os.killpg(run.pid, signal.SIGTERM)
        except ProcessLookupError:
            break
    assert "Traceback" not in run.wait(None)
    rounds = len(lines(tmp_path / "run")) + 1
    assert fedloom.run(tmp_path / "job.yaml", {"rounds": rounds, "cluster.workers": 0}).summary["rounds"] == rounds


def test_a_handler_that_raises_lets_echoes_pass_but_not_a_later_signal(monkeypatch):
    monkeypatch.setattr(processes, "_stopping_since", -math.inf)
    monkeypatch.setattr(processes, "ECHO_SECONDS", 3600)
    taken = []
    handle = processes.unless_echo(taken.append)
    handle(signal.SIGTERM)
    handle(signal.SIGINT)
    monkeypatch.setattr(processes, "ECHO_SECONDS", 0)
    handle(signal.SIGUSR1)
    assert taken == [signal.SIGTERM, signal.SIGUSR1]


def stop_a_worker(tmp_path):
    program = load_program(write_job(tmp_path, PLAIN))
    assert not run_worker(program, Placement(), lambda: signal.raise_signal(signal.SIGTERM))


def stop_a_sweep(tmp_path):
    pool = PointPool([], 0, None)
    pool._count_signal(signal.SIGTERM)
    assert not list(pool.run())


@pytest.mark.parametrize("stop", [stop_a_worker, stop_a_sweep])
def test_an_echo_passes_once_the_part_that_took_the_signal_has_ended(monkeypatch, tmp_path, stop):
    monkeypatch.setattr(processes, "_stopping_since", -math.inf)
    monkeypatch.setattr(processes, "ECHO_SECONDS", 3600)
    monkeypatch.setattr("fedloom.launch.worker.reuse_large_blocks", lambda: None)  # it would last for later tests
    taken = []
    with processes.handling([signal.SIGTERM], processes.unless_echo(taken.append)):
        stop(tmp_path)
        signal.raise_signal(signal.SIGTERM)
    assert not taken
