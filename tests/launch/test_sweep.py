"""`fedloom sweep`, with real processes."""

import csv
import os
import re
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

import fedloom
from fedloom.config.grid import Point
from fedloom.launch.slurm import array_script, is_sweep
from fedloom.launch.sweep.check import Pending
from fedloom.launch.sweep.pool import PointPool, _Running
from support.gate import IMPORTABLE
from support.jobs import FRAGILE, PLAIN, bits, lines, write_job
from support.processes import is_running, wait_until
from support.tasks import Plain

MOODY = PLAIN | {"task": {"name": f"{Path(__file__).parents[1] / 'support' / 'moody.py'}:Moody"}, "out": "sweep"}


def rows_in(folder):
    with (folder / "results.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_each_point_has_the_bits_of_a_run_alone_and_a_failure_stops_no_other(cli, tmp_path):
    job, imports = write_job(tmp_path, MOODY), tmp_path / "imports"
    arguments = ("sweep", job, "task.mood=raises,dies,calm", "seed=0,1")
    output = cli(*arguments, env=IMPORTABLE | {"MOODY_IMPORTS": str(imports)}, code=1)
    assert imports.read_text() == "imported\n"
    assert "4 of 6 points failed" in output and "RuntimeError: out of sorts" in output and "by signal 9" in output
    assert "| task.mood=dies | 0 of 2 | – | – |" in output and "[6/6]" in output

    rows = rows_in(tmp_path / "sweep")
    assert [(row["task.mood"], row["seed"], row["state"]) for row in rows] == [
        (mood, seed, "finished" if mood == "calm" else "failed") for mood in ("raises", "dies", "calm") for seed in "01"
    ]
    for row in rows[4:]:
        cli("run", job, f"seed={row['seed']}", "out=alone", "--overwrite", env=IMPORTABLE)
        assert bits(row["out"]) == bits(tmp_path / "alone")
        assert float(row["test.accuracy"]) == lines(tmp_path / "alone")[-1]["test"]["accuracy"]
    assert "out of sorts" in (tmp_path / "sweep" / "report.html").read_text()

    written = (Path(rows[-1]["out"]) / "model.safetensors").stat().st_mtime_ns
    assert "of which 2 had finished" in cli(*arguments, env=IMPORTABLE, code=1)
    assert (Path(rows[-1]["out"]) / "model.safetensors").stat().st_mtime_ns == written


def test_a_point_has_workers_only_if_the_sweep_or_its_data_asks_for_them(cli, train, tmp_path):
    job = write_job(tmp_path, FRAGILE, rounds=1, cluster={"workers": 2})
    assert "not on 2 workers" in cli("sweep", job, "out=one")
    cli("sweep", job, "cluster.workers=2", "out=asked")
    cli("sweep", job, "task.first={worker}", "out=sites")
    one, asked, sites = (tmp_path / name / "run" for name in ("one", "asked", "sites"))
    assert [" workers: 0" in (run / "job.yaml").read_text() for run in (one, asked, sites)] == [True, False, False]
    assert bits(one) == bits(asked) != bits(sites)


def test_every_point_is_checked_before_the_first_starts(cli, tmp_path):
    job = write_job(tmp_path, MOODY)
    for override, message in {
        "client.optimizer.lr=0.1,fast": "the point client.optimizer.lr=fast: client.optimizer.lr: should be a number",
        "task.data=job.yaml,nowhere": "nowhere does not exist",
        "clients_per_round=5,6": "the task has 5 clients",
    }.items():
        assert message in cli("sweep", job, override, env=IMPORTABLE, code=2)
    assert not (tmp_path / "sweep").exists()

    cli("sweep", job, "seed=1,2", env=IMPORTABLE)
    before = bits(tmp_path / "sweep" / "seed=1")
    changed = ("sweep", job, "seed=0,1", "client.batch_size=2")
    assert "client.batch_size was 100" in cli(*changed, env=IMPORTABLE, code=2)
    assert not (tmp_path / "sweep" / "seed=0").exists()
    listed = cli("sweep", job, "seed=0,1", "--check", env=IMPORTABLE)
    assert listed == f"0 {tmp_path}/sweep/seed=0\n1 {tmp_path}/sweep/seed=1 (finished)\n"
    cli(*changed, "--overwrite", env=IMPORTABLE)
    assert bits(tmp_path / "sweep" / "seed=1") != before
    cli(*changed, "rounds=3", env=IMPORTABLE)
    assert [row["round"] for row in rows_in(tmp_path / "sweep")] == ["3", "3"]
    assert "holds a single run" in cli("sweep", job, "out=sweep/seed=1", env=IMPORTABLE, code=2)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_sweep_that_was_killed_or_stopped_ends_with_the_same_tables(cli, tmp_path, number):
    gate = tmp_path / "gate"
    job = write_job(tmp_path, MOODY, task={"gate": str(gate)}, rounds=4, checkpoint={"every": 1})
    arguments = ("sweep", job, "client.optimizer.lr=0.1,0.2", "seed=0,1", "--parallel", "2")
    gate.touch()
    sweep = cli.start(*arguments, env=IMPORTABLE)
    sweep.until(lambda: len(list(tmp_path.glob("gate.*"))) == 2)
    points = [psutil.Process(int(mark.suffix[1:])) for mark in tmp_path.glob("gate.*")]
    assert "another sweep is running" in cli(*arguments, env=IMPORTABLE, code=2)
    sweep.signal(number)
    if number == signal.SIGTERM:
        logs = list(tmp_path.glob("sweep/*/log.txt"))
        wait_until(lambda: all("got SIGUSR1" in log.read_text() for log in logs))
        gate.unlink()
        assert "Run it again" in sweep.wait(75)
        assert [row["state"] for row in rows_in(tmp_path / "sweep")] == ["unfinished"] * 2 + ["not started"] * 2
    wait_until(lambda: not any(map(is_running, points)))
    gate.unlink(missing_ok=True)

    cli(*arguments, env=IMPORTABLE)
    cli(*arguments, "out=whole", env=IMPORTABLE)
    assert sum("resuming" in log.read_text() for log in tmp_path.glob("sweep/*/log.txt")) == 2
    for name in ("results.csv", "table.csv", "table.tex"):
        resumed, whole = ((tmp_path / folder / name).read_text() for folder in ("sweep", "whole"))
        assert resumed == whole.replace("/whole/", "/sweep/")


def test_points_start_when_cores_and_gpus_are_free(monkeypatch):
    monkeypatch.setattr("fedloom.launch.sweep.pool.usable_cores", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,7,9")

    def started(needs, parallel=None):
        pool, point = PointPool([], 3, parallel), Point(Path(), {}, {}, {}, {})
        for pending in (Pending(point, cores, gpus, None, {}, {}) for cores, gpus in needs):
            if (gpus := pool.room_for(pending)) is not None:
                pool._running.append(_Running(pending, gpus, None))
        return [[pool._gpus[gpu] for gpu in one.gpus] for one in pool._running]

    assert started([(1, 0)] * 6) == [[]] * 4
    assert started([(9, 0), (1, 0)]) == [[]]
    assert started([(1, 1), (1, 2), (1, 1), (1, 0)]) == [["4"], ["7", "9"], []]
    assert started([(2, 1)] * 6, parallel=5) == [["4"], ["7"], ["9"], ["4"], ["7"]]


def test_python_gets_the_results(train, tmp_path, capsys):
    job = PLAIN | {"task": Plain, "out": tmp_path / "sweep"}
    sweep = fedloom.sweep(job, {"seed": range(2), "client.optimizer.lr": [0.1]}, {"rounds": 3})
    assert "[2/2]" in capsys.readouterr().err
    alone, run = train(PLAIN, seed=1, rounds=3), sweep.runs["client.optimizer.lr=0.1_seed=1"]
    assert bits(run.out) == bits(alone.out) and run.model[0].weight.equal(alone.model[0].weight)
    assert (sweep.rows[1]["seed"], sweep.rows[1]["test.loss"]) == (1, alone.history[-1]["test"]["loss"])
    with pytest.raises(fedloom.InputError, match=r"unknown key 'task\.hiden'"):
        fedloom.sweep(job, {"task.hiden": [1]})

    class InANotebook(Plain):
        def loss(self, output, target):
            assert self.hidden == 6
            return super().loss(output, target)

    sweep = fedloom.sweep(job | {"task": InANotebook}, {"task.hidden": [5, 6]}, ["seed=1", "rounds=3"])
    assert "AssertionError" in sweep.failed["task.hidden=5"]
    assert bits(sweep.runs["task.hidden=6"].out) == bits(alone.out)


def test_slurm_tells_a_sweep_from_a_job_with_a_comma(tmp_path):
    job = write_job(tmp_path, PLAIN)
    assert is_sweep(job, ["seed=0,1"]) and is_sweep(job, ["algorithm=fedavg,fedprox"])
    assert not is_sweep(job, ["task.prompt=a,b", "out=a,b", "client.optimizer.betas=[0.9,0.99]"])
    assert is_sweep(write_job(tmp_path, PLAIN, grid={"seed": [0]}), [])
    with pytest.raises(fedloom.InputError, match="the point seed=x"):
        array_script(write_job(tmp_path, PLAIN), ["seed=0,x"], None, 0, None, None)


@pytest.mark.parametrize(
    ("body", "code", "requeued"),
    [
        ("exit 1", 1, False),
        ("trap 'exit 75' USR1; kill -USR1 $PPID; while :; do sleep 0.02; done", 75, True),
        ("trap 'exit 75' USR1; kill -TERM $PPID; while :; do sleep 0.02; done", 75, False),
        ("kill -USR1 $PPID; exec sleep 100", 138, True),
    ],
)
def test_an_array_task_requeues_only_itself_and_text_stays_text(tmp_path, monkeypatch, body, code, requeued):
    for name, text in (("python", f"printf '%s\\0' \"$@\" > arguments; {body}"), ("scontrol", 'echo "$@"')):
        (tmp_path / name).write_text(f"#!/bin/bash\n{text}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.executable", str(tmp_path / "python"))
    overrides = ["seed=0,1,2", "out=COMMAND `touch x` $HOME"]
    script = array_script(write_job(tmp_path, PLAIN), overrides, 2, 0, "30", None)
    assert re.findall("--(?:array|signal)=(.*)", script) == ["0-2%2", "B:USR1@180"]
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_ARRAY_JOB_ID": "5", "SLURM_ARRAY_TASK_ID": "2"}
    done = subprocess.run(["bash", "-c", script], env=variables, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (code, "requeue 5_2\n" * requeued)
    assert (tmp_path / "arguments").read_text().split("\0")[-5:] == [*overrides, "--point", "2", ""]


def test_a_job_array_runs_the_points_that_are_left(lab, cli, train, tmp_path):
    job = write_job(tmp_path, PLAIN, out="sweep")
    cli("sweep", job, "seed=0,1,2", "--point", "1")
    assert not (tmp_path / "sweep" / "results.csv").exists()
    (tmp_path / "array.sbatch").write_text(script := cli("slurm", job, "seed=0,1,2"))
    assert "#SBATCH --array=0,2\n" in script
    lab.start_slurm()
    lab.start(*lab.login, "sbatch", "--wait", "array.sbatch", folder=tmp_path).wait()
    rows = rows_in(tmp_path / "sweep")
    assert [row["state"] for row in rows] == ["finished"] * 3
    assert bits(rows[2]["out"]) == bits(train(PLAIN, seed=2).out)
