"""A master and workers in containers that share no disk."""

import json
import time

import pytest

from support.docker import BUILD_PATIENCE, allow_rounds, docker, let_anyone_read, write_held_job
from support.jobs import bits, lines, write_job
from support.pages import commands_on

pytestmark = [pytest.mark.docker, pytest.mark.timeout(BUILD_PATIENCE)]

DEMO, OWN_JOB, ALONE, *_ = commands_on("docker.md")


def test_the_demo_gives_the_local_bits_and_a_second_start_ends(project):
    project.shell(DEMO)
    project.container("master").wait()

    volume = project.volume("alone")
    project.shell(ALONE.replace("fedloom-runs", volume).replace(" fedloom ", f" --network none {project.image} "))
    reader = project.start(options=["--entrypoint=true", "--volume", f"{volume}:/app/runs"])
    assert bits(project.folder / "digits") == bits(reader.copy("/app/runs/digits", project.folder / "alone"))

    project.compose("up")
    for ended in (project.container("master"), project.container("worker", 1), project.container("worker", 2)):
        ended.wait()
        assert ended.inspect()["RestartCount"] == 0


def test_a_private_run_keeps_its_bits_through_every_fault(project, tmp_path):
    folder = tmp_path / "my-job"
    changes = {"privacy": {"clip": 1.0, "noise": 0.1, "delta": 1e-3}, "cluster": {"heartbeat_timeout": 10}}
    write_held_job(folder, algorithm={"name": "held.py:Held", "gate": "gate"}, **changes)
    project.environment |= {"JOB_DIR": str(folder)}
    own_job = ["--file=compose.yaml", "--file=compose.job.yaml"]
    master = project.container("master")
    first, second, third = (project.container("worker", number) for number in (1, 2, 3))

    allow_rounds(folder, 0)
    project.compose(*own_job, "up", "--detach")
    master.until_figures(round=0, workers=2)
    master.until(lambda: master.inspect()["State"]["Health"]["Status"] == "healthy", "a passed health check")
    master.execute("cp", "-R", "runs/job", "runs/alone")  # a copy has the same secret

    # One worker is killed, and the other meets its container's limit.
    allow_rounds(folder, 1)
    master.until_figures(round=1, workers=2)
    docker("update", "--memory=1g", "--memory-swap=1g", second.name)
    began = int(time.time())
    second.restarts_after("touch", "/tmp/greed")
    span = [f"--since={began}", f"--until={int(time.time()) + 1}"]
    assert docker("events", *span, "--filter=event=oom", f"--filter=container={second.name}").strip()
    first.crash()
    allow_rounds(folder, 2)
    master.until_figures(round=2, workers=2)

    # The master is killed, and a third worker comes.
    master.crash()
    project.compose(*own_job, "up", "--detach", "--no-recreate", "--scale=worker=3")
    allow_rounds(folder, 3)
    master.until_figures(round=3, workers=3)

    # That one is cut off for a round.
    network = f"{project.name}_default"
    docker("network", "disconnect", network, third.name)
    allow_rounds(folder, 4)
    master.until_figures(round=4, workers=2)
    docker("network", "connect", network, third.name)
    master.until_figures(round=4, workers=3)

    # Only the volumes are left, and the manual's commands resume from them.
    project.compose(*own_job, "down")
    allow_rounds(folder, 6)
    project.shell(OWN_JOB.replace("~/my-job", str(folder)))
    run = project.folder / "job"
    assert [line["round"] for line in lines(run)] == [1, 2, 3, 4, 5, 6]
    assert not [path for path in run.rglob("*") if path.name in ("secret", "ledger")]
    kept = master.copy("/app/state/privacy", tmp_path / "kept") / (run / "privacy" / "id").read_text()
    assert (kept / "secret").stat().st_size and (kept / "ledger").stat().st_size

    overrides = ["cluster.workers=0", "out=runs/alone"]
    alone = project.start("run", "/job/job.yaml", *overrides, options=["--volumes-from", master.name])
    alone.wait()
    assert bits(run) == bits(alone.copy("/app/runs/alone", tmp_path / "alone"))


def test_workers_keep_their_secrets_in_a_volume_and_end_with_a_master_that_fails(project, tmp_path):
    """The worker starts as it would on one GPU."""
    folder = tmp_path / "my-job"
    folder.mkdir()
    task = {"name": "digits", "partition": {"name": "iid", "clients": 2}}
    privacy = {"unit": "example", "clip": 1.0, "noise": 1.0, "delta": 1e-5}
    client = {"steps": 2, "batch_size": 32, "state_at": "site"}
    write_job(folder, {"task": task, "rounds": 1, "privacy": privacy, "client": client, "cluster": {"workers": 1}})
    let_anyone_read(folder)
    on_gpus = project.services("compose.yaml", "compose.gpu.yaml")["worker"]["entrypoint"]
    worker = {"entrypoint": ["1" if word == "gpu" else word for word in on_gpus], "deploy": {"replicas": 1}}
    services = {"master": {"restart": "no"}, "worker": worker | {"restart": "no"}}
    (project.folder / "one.yaml").write_text(json.dumps({"services": services}))
    project.environment |= {"JOB_DIR": str(folder), "COMPOSE_FILE": "compose.yaml:compose.job.yaml:one.yaml"}
    master, worker = project.container("master"), project.container("worker")

    for rounds in (1, 2):
        project.environment["OVERRIDES"] = f"rounds={rounds}"
        project.compose("up", "--force-recreate")
        master.wait()
        worker.wait()
    _, first, second = (line["epsilon"] for line in lines(master.copy("/app/runs/job", tmp_path / "run")))
    assert 0 < first < second
    assert list(worker.copy("/app/state", tmp_path / "at-workers").rglob("secret"))
    assert not list(master.copy("/app/state", tmp_path / "at-master").rglob("secret"))

    project.environment["OVERRIDES"] = "seed=1"
    project.compose("up")
    assert "seed was 0 and is now 1" in master.wait(2)
    assert "the master has failed" in worker.wait(1)


def test_torchrun_across_containers(project, tmp_path, held_bits):
    job = write_held_job(tmp_path / "job")
    network = project.network()
    nodes = []
    for rank in (0, 1):
        name = f"node{rank + 1}"
        options = ["--entrypoint=torchrun", f"--hostname={name}", f"--network-alias={name}"]
        options += [f"--volume={job.parent}:/job:ro"]
        launch = ["--nnodes=2", f"--node-rank={rank}", "--master-addr=node1", "--master-port=29500"]
        command = ["-m", "fedloom", "run", "/job/job.yaml", "out=runs/job"]
        nodes.append(project.start(*launch, *command, options=options, network=network))
    for node in nodes:
        node.wait()
    assert bits(nodes[0].copy("/app/runs/job", tmp_path / "run")) == held_bits
