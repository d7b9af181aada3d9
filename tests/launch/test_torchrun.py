"""Real torchrun, with the commands of docs/machines.md."""

import os
import signal

import psutil
import pytest

from support.gate import IMPORTABLE, Gate
from support.jobs import FRAGILE, bits, results, write_job
from support.lab import NODES
from support.pages import commands_on
from support.processes import is_running, wait_until

STANDALONE, STATIC, C10D, WORKERS = commands_on("machines.md#torchrun")


@pytest.fixture
def gate(tmp_path):
    gate = Gate(tmp_path)
    write_job(tmp_path, gate.job, checkpoint={"every": 1}, cluster={"workers": 7})
    gate.hold_after(2)
    return gate


def rank_zero(agents):
    ranks = [rank for agent in agents for rank in psutil.Process(agent.pid).children()]
    return next(rank for rank in ranks if rank.environ().get("RANK") == "0")


def test_one_node_outlives_a_worker_and_stops_on_ctrl_c(lab, cli, gate, train, tmp_path):
    agent = lab.start(*lab.on("node1"), "bash", "-c", f"exec {STANDALONE}", env=IMPORTABLE)
    os.kill(min(agent.until(lambda: gate.held(2))), signal.SIGKILL)
    agent.until(lambda: gate.held(3))  # its replacement is at work
    everyone = agent.descendants()
    agent.signal(signal.SIGINT)
    output = agent.wait(None)
    assert "listening on 127.0.0.1:" in output and "for 2 workers" in output
    assert "stopped by SIGINT" in output and "forcefully exiting" not in output
    wait_until(lambda: not any(map(is_running, everyone)))

    gate.open()
    assert "after round 2" in cli("run", "job.yaml", "cluster.workers=0", env=IMPORTABLE)
    assert bits(tmp_path / "run") == bits(train(FRAGILE, cluster={"workers": 0}).out)


@pytest.mark.parametrize("command", [STATIC, C10D], ids=["static", "c10d"])
def test_three_nodes_outlive_a_worker_and_resume_after_the_master(lab, gate, train, tmp_path, command):
    def start(number, node):
        hidden = [tmp_path / "run" / "checkpoints"] if number and command == STATIC else []
        variables = IMPORTABLE | {"NODE_RANK": str(number), "RANKS": "1"}
        return lab.start(*lab.on(node, hide=hidden), "bash", "-c", f"exec {command} --overwrite", env=variables)

    agents = [start(number, node) for number, node in enumerate(NODES)]
    held = agents[0].until(lambda: gate.held(2))
    master = rank_zero(agents)
    assert len(set(held.values())) == 2
    os.kill(min(held), signal.SIGKILL)
    agents[0].until(lambda: gate.held(3))
    assert is_running(master)

    master.kill()
    gate.open()
    output = "".join(agent.wait() for agent in agents)
    assert output.count("resuming") == 1 and "lost worker" in output
    alone = train(FRAGILE, cluster={"workers": 0})
    assert bits(tmp_path / "run") == bits(alone.out)
    assert results(tmp_path / "run") == results(alone.out)


def test_each_rank_of_a_standalone_worker_has_its_own_index(lab, cli, train, tmp_path):
    job, token = (
        write_job(tmp_path, FRAGILE, task={"clients": 7, "first": "{worker}"}),
        {"FEDLOOM_TOKEN": "a secret for the lab"},
    )
    master = cli.start("master", job, "--listen", "0.0.0.0:50051", prefix=lab.on("head"), env=token)
    lab.start(*lab.on("node1"), "bash", "-c", WORKERS, env=token).wait()
    assert master.wait().count("joined with 7 clients") == 2
    cli("run", job, "out=local")
    assert bits(tmp_path / "run") == bits(tmp_path / "local")
