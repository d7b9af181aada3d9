"""The package, installed as users install it. Its dependencies come from the environment of the tests."""

import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from support.jobs import lines

ROOT = Path(__file__).parents[1]
NOT_SOURCE = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "benchmarks", "build", "runs", "tests")


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def data_files():
    """Pages, styles, templates and the like, by their places in the package."""
    homes = {ROOT / "src" / "fedloom": ROOT / "src" / "fedloom"}
    homes |= {ROOT / folder: ROOT for folder in ("launch", "master", "protos", "worker")}
    return [
        path.relative_to(home)
        for folder, home in homes.items()
        for path in folder.rglob("[!.]*")
        if path.is_file() and path.suffix != ".py" and "__pycache__" not in path.parts
    ]


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_it_installs_and_works_from_an_empty_folder(tmp_path, way):
    source, home, folder = (
        shutil.copytree(ROOT, tmp_path / "source", ignore=NOT_SOURCE),
        tmp_path / "env",
        tmp_path / "empty",
    )
    if way == "wheel":
        call(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source)
        [package] = tmp_path.glob("*.whl")
    else:
        for command in ("init", "add .", "-c user.name=test -c user.email=test@example.org commit -m test"):
            call("git", *command.split(), cwd=source)
        package = f"git+file://{source}"
    venv.create(home, symlinks=True)
    [packages] = home.glob("lib/*/site-packages")
    # A path in a .pth file brings the dependencies, but not the editable fedloom that lies among them.
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    python = home / "bin" / "python"
    call(python, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--ignore-installed", package)
    shutil.rmtree(source)

    folder.mkdir()
    options = {"cwd": folder, "env": {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}}
    assert call(python, "-c", "import fedloom; print(fedloom.__file__)", **options).startswith(str(packages))
    assert not (packages / "master").exists()
    assert [name for name in data_files() if not (packages / "fedloom" / name).is_file()] == []
    command = home / "bin" / "fedloom"
    call(command, "init", **options)
    call(command, "run", "job.yaml", "rounds=2", "out=run", **options)
    assert lines(folder / "run")[-1]["round"] == 2
    assert "finished" in call(python, "-m", "fedloom", "status", "run", **options)
    call(command, "report", "run", **options)
    call(command, "export", "run", "exported", **options)
    assert list(folder.rglob("*.html")) and list((folder / "exported").iterdir())
