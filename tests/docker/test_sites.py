"""The trial federation, and a site's own compose file."""

import json
import os

import pyarrow as pa
import pytest
from pyarrow import parquet

from support.docker import BUILD_PATIENCE, let_anyone_read
from support.jobs import bits, lines, write_job
from support.pages import commands_on

pytestmark = [pytest.mark.docker, pytest.mark.timeout(BUILD_PATIENCE)]

_, _, _, TRIAL, INIT, JOIN = commands_on("docker.md#docker")


def test_one_command_enrols_three_sites_that_train_a_model(project, tmp_path):
    *commands, down = TRIAL.splitlines()
    said = project.shell("\n".join(commands))
    project.container("coordinator").wait()
    assert "csv, fedavg, on tumours" in said
    last = lines(project.folder / "tumours")[-1]
    assert (last["round"], last["clients"]) == (20, 3) and last["validation"]["accuracy"] > 0.9

    for name in ("north", "south", "west"):
        site = project.container(name)
        [run] = site.copy("/app/runs/site/runs", tmp_path / name).iterdir()
        assert bits(run) == bits(project.folder / "tumours")
        found = site.inspect()
        assert list(found["NetworkSettings"]["Networks"]) == [f"{project.name}_{name}"]
        assert [mount["Name"] for mount in found["Mounts"]] == [f"{project.name}_{name}"]
    project.shell(down)
    project.compose("--file=compose.federation.yaml", "run", "--rm", "enrol")  # a second start finds them enrolled


@pytest.fixture
def as_root(project, tmp_path):
    """Runs shell commands in the folder `site`, which belongs to the site's user during the test."""
    (tmp_path / "site").mkdir()

    def as_root(commands):
        options = ["--user=0", "--entrypoint=sh", f"--volume={tmp_path / 'site'}:/site", "--workdir=/site"]
        return project.start("-ec", commands, options=options).wait()

    as_root("chown 10001 .")
    yield as_root
    project.compose("--file=compose.site.yaml", "down")
    as_root(f"chown -R {os.getuid()} .")


def test_a_site_serves_a_job_from_its_compose_file(project, as_root, tmp_path):
    data, jobs = tmp_path / "data", tmp_path / "jobs"
    data.mkdir()
    jobs.mkdir()
    parquet.write_table(pa.table({"x": range(40), "ill": [x // 20 for x in range(40)]}), data / "heart.parquet")
    task = {"name": "csv", "data": "site:heart", "features": ["x"], "target": "ill", "classes": [0, 1]}
    write_job(jobs, {"task": task, "rounds": 2, "out": "/app/runs/job"})
    let_anyone_read(data)
    let_anyone_read(jobs)
    project.environment |= {"SITE": str(tmp_path / "site"), "DATA": str(data)}

    project.shell(INIT)
    as_root("echo '{data: {heart: /data/heart.parquet}, policy: {approve: builtin}}' > site.yaml")
    own = [f"--volume={project.volume('coordinator')}:/app/runs", f"--volume={jobs}:/job:ro"]
    enrol = "fedloom federation init runs/fed --address head:50051\n"
    enrol += "fedloom federation add runs/fed /site/request.pem --out /site/va.invite"
    project.start("-ec", enrol, options=[*own, "--entrypoint=sh", f"--volume={tmp_path / 'site'}:/site"]).wait()
    project.shell(JOIN)

    site = project.container("site")
    site.until(lambda: "serving as the site va" in site.output, "its start")
    site.execute(*site.inspect()["Config"]["Healthcheck"]["Test"][1:])
    site.crash()
    options = [*own, "--network-alias=head"]
    command = ["master", "/job/job.yaml", "--federation=runs/fed", "--metrics=127.0.0.1:9090"]
    master = project.start(*command, options=options, network=f"{project.name}_default")
    assert "serving http://127.0.0.1:9090/metrics" in master.wait()
    run = master.copy("/app/runs/job", tmp_path / "run")
    [at_site] = site.copy("/site/runs", tmp_path / "at-site").iterdir()
    assert lines(run)[-1]["examples"] == 40 and bits(at_site) == bits(run)

    assert not site.inspect()["HostConfig"]["PortBindings"]
    for path in ("/data/new", "/app/runs/new"):
        assert "Read-only file system" in site.execute("touch", path, code=1)


def test_a_coordinator_serves_from_its_compose_file(project, as_root, tmp_path):
    project.environment |= {"FEDERATION": str(tmp_path / "site"), "SITE": str(tmp_path), "DATA": str(tmp_path)}
    (tmp_path / "unpublished.yaml").write_text("services: {coordinator: {ports: !reset []}}")
    files = ["--file=compose.coordinator.yaml", f"--file={tmp_path / 'unpublished.yaml'}"]
    project.compose(*files, "run", "--rm", "coordinator", "federation", "init", "/federation", "--address=head:50051")
    project.compose(*files, "up", "--detach")
    coordinator = project.container("coordinator")
    coordinator.until(lambda: "serving the federation" in coordinator.output, "its start")
    coordinator.execute(*coordinator.inspect()["Config"]["Healthcheck"]["Test"][1:])
    assert {json.loads(line)["level"] for line in coordinator.output.splitlines()} == {"info"}
    project.compose(*files, "down", "--volumes")
