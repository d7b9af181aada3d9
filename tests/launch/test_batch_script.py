"""The batch script, with stand-ins for Slurm's commands."""

import os
import re
import subprocess
import sys

import pytest

from fedloom.errors import InputError
from fedloom.launch.slurm import batch_script
from support.jobs import PLAIN, write_job


@pytest.fixture
def script(tmp_path):
    job = write_job(tmp_path, PLAIN, cluster={"workers": 2})
    return lambda *overrides, nodes=3, gpus=0, time=None, partition=None: batch_script(
        job, list(overrides), nodes, gpus, time, partition
    )


def option(name, text):
    return re.search(rf"--{name}=(\S+)", text)[1]


@pytest.mark.parametrize(
    ("overrides", "nodes", "gpus", "tasks", "per_node", "cpus"),
    [
        ("", 3, 0, 4, 2, 1),
        ("cluster.workers=8 cluster.threads=2 cluster.loader_workers=1", 2, 0, 9, 5, 3),
        ("", 2, 4, 9, 5, 1),
        ("cluster.parallel=fsdp cluster.ranks=2", 2, 4, 5, 3, 2),
        ("cluster.parallel=fsdp", 2, 4, 3, 2, 4),
    ],
)
def test_each_worker_and_the_master_get_a_task(script, overrides, nodes, gpus, tasks, per_node, cpus):
    text = script(*overrides.split(), nodes=nodes, gpus=gpus)
    assert [int(option(name, text)) for name in ("nodes", "ntasks", "ntasks-per-node")] == [nodes, tasks, per_node]
    assert re.findall(r"--cpus-per-task=(\d+)", text) == [str(cpus)] * 2
    assert re.findall(r"--gpus-per-node=(\d+)", text) == [str(gpus)] * bool(gpus)


@pytest.mark.parametrize(
    ("time", "seconds"),
    [(None, 120), ("0", 120), ("1", 10), ("30", 180), ("5:30", 33), ("1:00:00", 360), ("0-1", 360), ("2-0:5", 600)],
)
def test_the_warning_comes_a_tenth_of_the_limit_ahead(script, time, seconds):
    assert option("signal", script(time=time)) == f"B:USR1@{seconds}"


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        ("", {"time": "4h"}, "is not a time"),
        ("", {"time": "5\n"}, "is not a time"),
        ("", {"partition": "gpu\necho"}, "is not a partition's name"),
        ("cluster.parallel=fsdp cluster.ranks=3", {"gpus": 4}, "a multiple"),
        ("cluster.worker=2", {}, "workers"),
    ],
)
def test_bad_input_is_refused_before_it_waits_in_a_queue(script, overrides, options, message):
    with pytest.raises(InputError, match=message):
        script(*overrides.split(), **options)


@pytest.mark.parametrize(
    ("srun", "code", "requeued"),
    [
        ('echo 0 > "$FEDLOOM_NOTES/step.exit"; exit 137', 0, False),  # a worker's task was killed
        ('echo 2 > "$FEDLOOM_NOTES/step.exit"', 2, False),
        ("exit 0", 1, False),  # the master's node was lost
        ('echo 75 > "$FEDLOOM_NOTES/step.exit"', 75, True),  # the grace time of a preemption
        ("kill -USR1 $PPID; exec sleep 100", 75, True),  # warned before the master had started
        ('kill -TERM $PPID; echo 75 > "$FEDLOOM_NOTES/step.exit"', 75, False),  # scancel
    ],
)
def test_the_master_decides_how_the_job_ends_and_text_stays_text(tmp_path, monkeypatch, srun, code, requeued):
    folder = tmp_path / "a 'b' \"c\" $(touch x) \\1\n# d"
    folder.mkdir()
    monkeypatch.chdir(folder)
    job, override = write_job(folder, PLAIN, name="my job;.yaml"), "out=USR1@120 `touch x` $HOME"
    for name, body in (("srun", f"printf '%s\\0' \"$@\" > arguments; {srun}"), ("scontrol", 'echo "$@"')):
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    text = batch_script(job, [override], 1, 0, None, None)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HOME": str(folder), "SLURM_JOB_ID": "5"}
    done = subprocess.run(["bash", "-c", text], cwd=tmp_path, env=variables, capture_output=True, text=True)

    assert (done.returncode, done.stdout) == (code, "requeue 5\n" * requeued)
    assert (folder / "arguments").read_text().split("\0")[-4:] == ["run", str(job), override, ""]
    assert sorted(path.name for path in folder.iterdir()) == ["arguments", job.name]
    assert option("job-name", text) == "my_job_"


def test_the_command_needs_no_torch_and_says_when_there_is_no_sbatch(tmp_path):
    program = "import sys; sys.modules['torch'] = None; from fedloom.launch.cli import main; main()"
    command = [sys.executable, "-P", "-c", program, "slurm", write_job(tmp_path, PLAIN), "--nodes", "2", "--submit"]
    done = subprocess.run(command, env=os.environ | {"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == 2 and "cannot run sbatch" in done.stderr
