"""A real Slurm, with the commands of docs/machines.md."""

import json
import os
import re
import signal
import stat

import psutil

from support.gate import IMPORTABLE, Gate
from support.jobs import FRAGILE, bits, results, write_job
from support.pages import commands_on
from support.processes import wait_until

SRUN, PRINT, SUBMIT, REQUEUE = commands_on("machines.md#slurm")


def test_two_jobs_share_nodes_and_keep_their_tokens_private(lab, train, tmp_path):
    lab.start_slurm()
    home, jobs = tmp_path / "home", {}
    for seed, command in enumerate([SRUN, "srun --nodes 1 --nodelist node1 --ntasks 2 fedloom run job.yaml"]):
        folder = tmp_path / f"job{seed}"
        folder.mkdir()
        gate = Gate(folder)
        write_job(folder, gate.job, seed=seed)
        gate.hold_after(1)
        hidden = IMPORTABLE | {"HOME": str(home), "https_proxy": "http://127.0.0.1:9"}
        jobs[folder] = gate, lab.start(*lab.login, "bash", "-c", command, folder=folder, env=hidden)
        jobs[folder][1].until(gate.held)

    notes = list((home / ".fedloom").glob("*.master"))
    assert [stat.S_IMODE(path.stat().st_mode) for path in [home / ".fedloom", *notes]] == [0o700, 0o600, 0o600]
    tokens = {json.loads(note.read_text())["token"] for note in notes}
    assert [len(token) for token in tokens] == [64, 64]
    seen = [" ".join(psutil.Process(pid).cmdline()).encode() for gate, _ in jobs.values() for pid in gate.held()]
    for seed, (folder, (gate, srun)) in enumerate(jobs.items()):
        gate.open()
        assert f"for {(3, 1)[seed]} workers" in srun.wait()
        assert bits(folder / "run") == bits(train(FRAGILE, seed=seed, cluster={"workers": 0}).out)
    seen += [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(token.encode() in text for token in tokens for text in seen)


def test_a_batch_job_is_requeued_twice_and_outlives_a_task(lab, train, tmp_path):
    lab.start_slurm()
    folder = tmp_path / 'it\'s a "job" $(touch run) `%j`'
    folder.mkdir()
    gate, log = Gate(folder), folder / "slurm-1.out"
    write_job(folder, gate.job)
    variables = IMPORTABLE | {"HOME": str(tmp_path), "JOB_ID": "1"}

    def shell(command):
        return lab.start(*lab.login, "bash", "-c", command, folder=folder, env=variables).wait()

    def held(count):
        return wait_until(lambda: gate.held(count), lambda: f"{count} held workers:\n{log.read_text()}")

    shell(PRINT)
    assert "#SBATCH --gpus-per-node=4\n" in (folder / "job.sbatch").read_text()
    gate.hold_after(1)
    assert "Submitted batch job 1" in shell(SUBMIT)
    assert sorted(held(3).values()) == ["node1", "node2", "node3"]

    for stop, rounds in ((REQUEUE, 2), ("scontrol requeue 1", 3)):
        earlier = gate.held()
        shell(stop)
        wait_until(lambda old=earlier: not any(map(psutil.pid_exists, old)))
        gate.hold_after(rounds)
        wait_until(lambda done=rounds: len(results(folder / "run")) > done, log.read_text)
        gate.forget()
        workers = held(1)

    worker = psutil.Process(min(workers))
    assert worker.parent().environ()["SLURM_PROCID"] != "0"
    os.kill(worker.ppid(), signal.SIGKILL)
    gate.open()
    wait_until(lambda: not lab.slurm("squeue", "--noheader"), log.read_text)

    output = log.read_text()
    assert re.search(r"JobState=COMPLETED .* Restarts=2 .* ExitCode=0:0", lab.slurm("scontrol", "-o", "show", "job", 1))
    assert re.findall(r"resuming .* after round (\d)", output) == ["1", "2"], output
    assert "srun: Warning" not in output
    assert "stopped by SIGUSR1" in output and "stopped by SIGTERM" in output and "lost worker" in output
    alone = train(FRAGILE, cluster={"workers": 0})
    assert bits(folder / "run") == bits(alone.out)
    assert results(folder / "run") == results(alone.out)
