"""What can be checked of the files in docker/ with no engine, and what no test machine can run."""

import configparser
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.docker import Project, run
from support.pages import ROOT

FOLDER = ROOT / "docker"


def test_the_dockerfile_passes_hadolint():
    run(Path(sys.executable).with_name("hadolint"), FOLDER / "Dockerfile")


def test_every_source_folder_reaches_the_image():
    allowed = {line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")}
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    assert set(re.findall(r"= (\w+)", setup["options"]["package_dir"])) <= allowed


def test_compose_builds_on_the_dockerfiles_own_defaults(compose, tmp_path):
    project = Project(tmp_path, None)
    project.environment = {key: value for key, value in project.environment.items() if not key.startswith("FEDLOOM_")}
    arguments = project.services("compose.yaml")["prepare"]["build"]["args"]
    assert arguments["BASE"] == "python:3.12-slim" and arguments["TORCH_INDEX"].endswith("/cpu")
    for name, value in arguments.items():
        assert f"\nARG {name}={value}\n" in (FOLDER / "Dockerfile").read_text()


def test_only_the_workers_get_gpus_and_one_image_serves_all(compose, tmp_path):
    project = Project(tmp_path, None)
    project.environment.pop("FEDLOOM_TORCH_INDEX", None)
    services = project.services("compose.yaml", "compose.gpu.yaml")
    assert services["worker"]["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert "deploy" not in services["master"] and "ports" not in services["master"]
    [build] = (service["build"] for service in services.values() if "build" in service)
    assert build["args"]["TORCH_INDEX"].endswith("/cu130")
    assert len({service["image"] for service in services.values()}) == 1


@pytest.mark.parametrize(("version", "code"), [("2.11.0a0+abc123.nv26.2", 0), ("2.10.0", 1)])
def test_a_bases_own_build_of_torch_is_kept_unless_it_is_too_old(tmp_path, version, code):
    for name, number in (("torch", version), ("torchvision", "0.26.0a0+abc123")):
        (tmp_path / f"{name}.dist-info").mkdir()
        (tmp_path / f"{name}.dist-info" / "METADATA").write_text(f"Name: {name}\nVersion: {number}\n")
    script = [sys.executable, "-S", FOLDER / "install_torch.py", "file:///nowhere", tmp_path / "pins"]
    said = run(*script, env={"PYTHONPATH": str(tmp_path)}, code=code)
    if code:
        assert "BASE has torch 2.10.0, and fedloom needs 2.11 or later" in said
    else:
        assert (tmp_path / "pins").read_text().split() == [f"torch=={version}", "torchvision==0.26.0a0+abc123"]
        others = run(sys.executable, FOLDER / "requirements.py", "dp", "torch", "torchvision", cwd=ROOT)
        assert "dp-accounting" in others and "torch" not in others


@pytest.mark.parametrize(("role", "folder"), [("site", "site's"), ("coordinator", "federation's")])
def test_the_systemd_unit_is_sound(tmp_path, role, folder):
    if not shutil.which("systemd-analyze"):
        pytest.skip("needs systemd-analyze on the path")
    unit = (FOLDER / f"fedloom-{role}.service").read_text().replace("#Load", "Load").replace("#Env", "Env")
    unit = unit.replace("/opt/fedloom/bin", str(Path(sys.executable).parent))
    (tmp_path / "own.service").write_text(unit)
    checked = subprocess.run(
        ["systemd-analyze", "verify", "./own.service"], cwd=tmp_path, capture_output=True, text=True
    )
    assert checked.returncode == 0 and "own.service" not in checked.stderr, checked.stderr
    command = re.sub(r"/var/lib/\S+", str(tmp_path), re.search("(?m)^ExecStart=(.*)", unit)[1]).split()
    assert f"is not a {folder} folder" in subprocess.run(command, capture_output=True, text=True).stderr


def test_the_coordinator_publishes_only_its_own_port(compose, tmp_path):
    project = Project(tmp_path, None)
    project.environment |= {"FEDERATION": str(tmp_path), "PORT": "7000"}
    [service] = project.services("compose.coordinator.yaml").values()
    assert [(port["published"], port["target"]) for port in service["ports"]] == [("7000", 7000)]
