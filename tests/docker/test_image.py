"""What the image holds, and how fedloom behaves within a container's limits."""

import re
import shutil

import pytest

from support.docker import BUILD_PATIENCE, docker, let_anyone_read, write_held_job
from support.jobs import bits, write_job
from support.pages import ROOT

pytestmark = [pytest.mark.docker, pytest.mark.timeout(BUILD_PATIENCE)]

CROWDED = '''
import fcntl
import multiprocessing
from pathlib import Path

import torch
from tasks import Plain


class Alone(Plain):
    """It fails if another process trains it at the same time."""

    def loss(self, output, target):
        if not hasattr(self, "lock"):
            self.lock = open("/tmp/alone", "w")
            fcntl.lockf(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return super().loss(output, target)


class Large(Plain):
    """Each example has 4 MiB. The first worker that trains it takes 2 GiB."""

    def clients(self):
        return {"only": [(torch.randn(2**20), index % 3) for index in range(8)]}

    def test_data(self):
        return None

    def forward(self, model, batch):
        if multiprocessing.parent_process() and not Path("/tmp/tried").exists():
            Path("/tmp/tried").touch()
            torch.ones(2**29)
        return model(batch[0][:, :4]), batch[1]
'''


@pytest.fixture
def crowded(tmp_path):
    """The option that mounts CROWDED, and a job that names it."""
    folder = write_held_job(tmp_path / "job").parent
    (folder / "crowded.py").write_text(CROWDED)
    write_job(folder, {"task": "crowded.py:Large", "rounds": 2, "client": {"batch_size": 4}, "out": "/app/runs/job"})
    let_anyone_read(folder)
    return f"--volume={folder}:/job:ro"


def packages_in(image):
    listing = docker(
        "run", "--rm", "--network=none", "--entrypoint=python3", image, "-m", "pip", "list", "--format=freeze"
    )
    return dict(line.lower().replace("_", "-").split("==") for line in listing.splitlines() if "==" in line)


def test_the_image_keeps_the_bases_torch_and_adds_the_extras_but_no_cuda(base, image):
    before, after = packages_in(base), packages_in(image)
    assert after["torch"] == before.get("torch", after["torch"])
    assert {"dp-accounting", "python-calamine", "pyarrow", "scikit-learn"} <= after.keys()
    assert not [name for name in after.keys() - before.keys() if re.match("nvidia|cuda|triton", name)]


def test_a_missing_extra_is_named_as_a_build_argument(project):
    said = project.start("run", "examples/digits.yaml", "log.trackers=wandb").wait(2)
    assert re.search(r"build the image again, with --build-arg EXTRAS=dp,\S+,wandb", said)


def test_a_change_to_the_source_downloads_nothing(project, tmp_path):
    context = tmp_path / "context"
    names = ["LICENSE", "README.md", "pyproject.toml", "setup.cfg", ".dockerignore", "docker"]
    names += ["examples", "launch", "master", "protos", "src", "worker"]
    context.mkdir()
    for name in names:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, context / name, ignore=shutil.ignore_patterns("data", "runs", "__pycache__"))
        else:
            shutil.copy(ROOT / name, context)
    (context / "launch" / "added.py").write_text("print('it is new')\n")
    (context / "launch" / "added.py").chmod(0o600)
    build = project.folder / "image.yaml"
    build.write_text(build.read_text().replace(str(ROOT), str(context)))
    said = project.compose("--progress=plain", "build")
    assert "Successfully installed fedloom" in said and "Downloading" not in said
    assert "it is new" in project.start("-m", "fedloom.launch.added", options=["--entrypoint=python3"]).wait()


def test_a_sweep_obeys_the_cpu_quota_as_a_user_with_no_home(project, crowded, tmp_path):
    """FedKSeed compiles its kernel into the cache."""
    options = [crowded, "--cpus=1", "--user=12345", "--env=HOME=/nowhere"]
    overrides = ["task.name=/job/crowded.py:Alone", "algorithm=fedkseed", "client.steps=20", "cluster.workers=0"]
    sweep = project.start("sweep", "/job/job.yaml", *overrides, "rounds=5", "seed=0,1", options=options)
    counting = "from fedloom.system.limits import usable_cores; print(usable_cores())"
    assert project.start("-c", counting, options=["--cpus=1", "--entrypoint=python3"]).wait().strip() == "1"
    sweep.wait()
    assert list(sweep.copy("/tmp/fedloom-cache-12345", tmp_path / "cache").glob("kernels/*.so"))


def test_a_small_shared_memory_and_a_kill_for_memory_change_no_bit(project, crowded, tmp_path):
    plain = project.start("run", "/job/job.yaml", "cluster.workers=0", options=[crowded])
    options = [crowded, "--shm-size=8m", "--memory=1500m", "--memory-swap=1500m"]
    limited = project.start("run", "/job/job.yaml", "cluster.workers=1", "cluster.loader_workers=2", options=options)
    said = limited.wait()
    assert "worker 0 was killed for lack of memory (the limit is 1,500 MiB)" in said
    assert "/dev/shm is too small" in said
    plain.wait()
    assert bits(limited.copy("/app/runs/job", tmp_path / "limited")) == bits(
        plain.copy("/app/runs/job", tmp_path / "plain")
    )
