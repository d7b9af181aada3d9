"""The Docker files and the commands of docs/docker.md, as far as they go without a Docker engine."""

import configparser
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import fedloom
from support.jobs import bits
from support.lab import NODES
from support.pages import ROOT, commands_on
from support.processes import wait_until

TOKEN, UP, COPY, UP_ON_GPUS = commands_on("docker.md")
DOCKERFILE = ROOT / "docker" / "Dockerfile"


def allowed():
    return [line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")]


def copy(source, target):
    if source.is_dir():
        shutil.copytree(source, target, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, target)


def instructions():
    lines = DOCKERFILE.read_text().replace("\\\n", " ").splitlines()
    return [line.split(" ", 1) for line in lines if line and not line.startswith("#")]


@pytest.fixture
def resolve(tmp_path):
    """Gives the project as Compose would see it for a command of the page, run in a copy of docker/."""
    if not shutil.which("docker-compose"):
        pytest.skip("needs docker-compose on the path")
    folder = tmp_path / "docker"
    shutil.copytree(ROOT / "docker", folder, ignore=shutil.ignore_patterns(".env"))
    environment = {key: value for key, value in os.environ.items() if key != "FEDLOOM_TOKEN"}

    def config(command):
        files = shlex.split(re.match(r"docker compose((?: -f \S+)*) ", command)[1])
        arguments = ["docker-compose", *files, "config", "--format", "json"]
        return subprocess.run(arguments, cwd=folder, env=environment, capture_output=True, text=True)

    assert "put a secret in docker/.env" in config(UP).stderr
    subprocess.run(["bash", "-c", TOKEN], cwd=folder, check=True)
    return lambda command: json.loads(config(command).stdout)["services"]


def test_the_dockerfile_passes_hadolint_and_ends_as_a_plain_user():
    subprocess.run([Path(sys.executable).with_name("hadolint"), DOCKERFILE], check=True)
    assert dict(instructions())["USER"] == "10001"


def test_the_last_stage_installs_the_compilers_and_headers_that_jobs_need():
    if not Path("/etc/debian_version").exists() or not shutil.which("g++"):
        pytest.skip("needs Debian with g++, to look up its packages")

    def words(*command):
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()

    last_stage = DOCKERFILE.read_text().rpartition("\nFROM ")[2]
    named = [word for word in re.search(r"apt-get install ([^&]+)", last_stage)[1].split() if word[0] != "-"]
    optional = [f"--no-{kind}" for kind in ("recommends", "suggests", "conflicts", "breaks", "replaces", "enhances")]
    brought = set(words("apt-cache", "depends", "--recurse", "--installed", *optional, *named))
    # The package gcc also makes the link cc. Python's own headers are in the base image.
    for file in ("/usr/bin/gcc", "/usr/bin/g++", "/usr/include/stdint.h", *words("g++", "-print-file-name=libgomp.so")):
        assert words("dpkg", "--search", file)[0].split(":")[0] in brought, file


def test_every_source_folder_reaches_the_image():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    assert set(re.findall(r"= (\w+)", setup["options"]["package_dir"])) <= set(allowed())


def test_only_the_workers_get_gpus_and_only_the_master_the_volume(resolve):
    master, worker = map(resolve(UP_ON_GPUS).get, ("master", "worker"))
    assert worker["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert worker["build"]["args"]["TORCH_INDEX"].endswith("/cu130")
    assert "deploy" not in master and "ports" not in master and "volumes" not in worker
    assert len(master["environment"]["FEDLOOM_TOKEN"]) == 64


def test_a_site_publishes_no_port_and_cannot_write_to_its_data(resolve, tmp_path):
    (tmp_path / "docker" / ".env").write_text("SITE=/srv/site\nDATA=/srv/data\n")
    [site] = resolve("docker compose -f compose.site.yaml up").values()
    assert "ports" not in site and site["command"] == ["site", "serve", "/site"]
    assert {one["target"]: one.get("read_only", False) for one in site["volumes"]} == {"/site": False, "/data": True}


def test_the_systemd_unit_is_sound(tmp_path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("needs systemd-analyze on the path")
    unit = (
        (ROOT / "docker" / "fedloom-site.service")
        .read_text()
        .replace("/opt/fedloom/bin", str(Path(sys.executable).parent))
    )
    (tmp_path / "site.service").write_text(unit)
    checked = subprocess.run(
        ["systemd-analyze", "verify", "./site.service"], cwd=tmp_path, capture_output=True, text=True
    )
    assert checked.returncode == 0 and "site.service" not in checked.stderr, checked.stderr
    *command, _ = re.search("(?m)^ExecStart=(.*)", unit)[1].split()
    assert "is not a site's folder" in subprocess.run([*command, tmp_path], capture_output=True, text=True).stderr


def lend_torch(folder):
    """Link torch, torchvision and what they need into `folder`, to save a download of gigabytes."""
    folder.mkdir()
    waiting, seen = [("torch", ""), ("torchvision", "")], set()
    while waiting:
        name, extra = found = waiting.pop()
        if found in seen:
            continue
        seen.add(found)
        package = metadata.distribution(name)
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (folder / top).exists():
                (folder / top).symlink_to(package.locate_file(top))
        for needed in map(Requirement, package.requires or ()):
            if not needed.marker or needed.marker.evaluate({"extra": extra}):
                waiting += [(needed.name, more) for more in ("", *needed.extras)]


def replay(tmp_path):
    """Follow the Dockerfile with /app in `tmp_path`. Gives that folder, the image's PATH and its entry point."""
    context, app = tmp_path / "context", tmp_path / "app"
    for path in (found for pattern in allowed() for found in ROOT.glob(pattern)):
        copy(path, context / path.relative_to(ROOT))
    lend_torch(tmp_path / "torch")
    site = Path(sysconfig.get_path("purelib", "venv", {"base": app / "venv"}))
    site.mkdir(parents=True)
    (site / "lent.pth").write_text(str(tmp_path / "torch"))
    (tmp_path / "base").mkdir()
    (tmp_path / "base" / "python").symlink_to(Path(sys.executable).resolve())

    for kind, text in instructions():
        text = text.replace("/app", str(app))
        if kind == "FROM":
            variables = {"PATH": f"{tmp_path / 'base'}:/usr/bin:/bin"}
        elif kind in ("ENV", "ARG"):
            variables |= dict(word.replace("$PATH", variables["PATH"]).split("=", 1) for word in text.split())
        elif kind == "WORKDIR":
            (folder := Path(text)).mkdir(parents=True, exist_ok=True)
        elif kind == "COPY":
            *sources, target = (word for word in text.split() if not word.startswith("--from"))
            for source in (context / source for source in sources):
                if source != folder / target:
                    copy(source, folder / target / (source.name if source.is_file() else ""))
        elif kind == "RUN" and not text.startswith(("useradd", "apt-get")):
            environment = os.environ | variables | {"PYTHONPATH": "", "PIP_COMPILE": "false"}
            subprocess.run(["sh", "-c", text], cwd=folder, env=environment, check=True)
    shutil.rmtree(app / "source")  # the last stage lacks it
    return app, variables["PATH"], json.loads(dict(instructions())["ENTRYPOINT"])


def test_the_services_train_the_demo_to_the_same_bits(lab, resolve, tmp_path):
    app, path, entry = replay(tmp_path)
    master, worker = map(resolve(UP).get, ("master", "worker"))
    volume, address = app / Path(master["volumes"][0]["target"]).relative_to("/app"), lab.hosts("addr", "head")

    def start(host, service, command):
        variables = [f"{key}={value}" for key, value in service["environment"].items()]
        command = [word.replace("master:", f"{address}:") for word in command]  # as Docker's DNS would
        place = lab.on(host, hide=[] if service is master else [volume])
        return lab.start(*place, "env", "-i", f"PATH={path}", f"HOME={tmp_path}", *variables, *command, folder=app)

    check = master["healthcheck"]["test"][1:]
    start("head", master, check).wait(1)
    running = start("head", master, entry + master["command"])
    running.until("listening on")
    start("head", master, check).wait(0)
    count = int(re.search(r"--scale worker=(\d+)", UP)[1])
    here = {"torchrun": ["python", "-m", "torch.distributed.run"], "gpu": ["1"]}  # the lent torch has no scripts
    on_gpus = [part for word in resolve(UP_ON_GPUS)["worker"]["entrypoint"] for part in here.get(word, [word])]
    workers = [start(NODES[0], worker, on_gpus + worker["command"])]
    workers[0].until("joined as")
    workers += [start(NODES[number % 3], worker, entry + worker["command"]) for number in range(1, count)]
    running.wait()
    # On a busy machine the demo can end before the last workers have started.
    wait_until(lambda: sum(worker.poll() == 0 for worker in workers) >= 2, "the workers' exits")
    workers[0].wait()

    run = app / Path(re.search(r"master:(\S+)", COPY)[1]).relative_to("/app")
    assert run.is_relative_to(volume)
    local = fedloom.run(ROOT / "examples" / "digits.yaml", {"out": tmp_path / "local", "cluster.workers": 0})
    assert bits(run) == bits(local.out)
