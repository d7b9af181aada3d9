import hashlib
import os
from contextlib import closing

import pytest
from filelock import FileLock

from support.docker import BUILD_PATIENCE, Project, docker, succeeds, write_held_job
from support.jobs import bits
from support.pages import ROOT


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """`once(name, make)` gives a folder that `make` has filled, in whichever of pytest-xdist's processes came first."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own

    def once(name, make):
        with FileLock(shared / f"{name}.lock"):
            if not (shared / name).exists():
                draft = tmp_path_factory.mktemp(name)
                make(draft)
                draft.rename(shared / name)
        return shared / name

    return once


@pytest.fixture(scope="session")
def compose():
    if not succeeds("docker", "compose", "version"):
        pytest.skip("needs Docker, with version 2 or later of Compose as `docker compose`")


@pytest.fixture(scope="session")
def base(compose):
    if not succeeds("docker", "info"):
        pytest.skip("needs a Docker engine")
    name = os.environ.get("FEDLOOM_BASE") or "python:3.12-slim"
    if not succeeds("docker", "image", "inspect", name):
        pytest.skip(f"needs a base image: run `docker pull {name}`, or name another in FEDLOOM_BASE")
    return name


@pytest.fixture(scope="session")
def image(base, once):
    """Built from this clone, as compose builds it. It stays, so that the next build finds its layers."""
    name = f"fedloom-test:{hashlib.sha256(bytes(ROOT)).hexdigest()[:8]}"

    def build(folder):
        earlier = docker("image", "ls", "--quiet", name).strip()
        with closing(Project(folder, None)) as project:
            project.compose("build", timeout=BUILD_PATIENCE)
            docker("tag", project.image, name)
        if earlier and earlier != docker("image", "ls", "--quiet", name).strip():
            docker("image", "rm", earlier, code=None)

    once("image", build)
    return name


@pytest.fixture
def project(image, tmp_path):
    with closing(Project(tmp_path, image)) as project:
        yield project


@pytest.fixture(scope="session")
def held_bits(image, once):
    """The model of the job HELD, trained in one process. The image's torch may differ from the tests' own."""

    def train(folder):
        job = write_held_job(folder / "job")
        with closing(Project(folder, image)) as project:
            overrides = ["cluster.workers=0", "out=runs/job"]
            alone = project.start("run", "/job/job.yaml", *overrides, options=["--volume", f"{job.parent}:/job:ro"])
            alone.wait()
            alone.copy("/app/runs/job", folder / "run")

    return bits(once("held", train) / "run")
