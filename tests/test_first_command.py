"""What a newcomer sees on a machine that fedloom does not support as it is."""

import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
OLD_PYTHON = '#!/bin/sh\n[ "$1" = --version ] && echo "Python 3.9.6" && exit 0\nexit 1\n'


@pytest.fixture
def make(tmp_path):
    """Runs make in a folder where `python3`, and that of an earlier `.venv`, are too old."""
    shutil.copy(ROOT / "Makefile", tmp_path)
    shutil.copy(ROOT / "setup.cfg", tmp_path)
    for name in ("bin/python3", ".venv/bin/python", ".venv/bin/pip"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(OLD_PYTHON)
        (tmp_path / name).chmod(0o755)
    for tool in ("make", "find", "touch"):
        (tmp_path / "bin" / tool).symlink_to(shutil.which(tool))

    def run(*arguments, **variables):
        environment = {"PATH": str(tmp_path / "bin")} | variables
        return subprocess.run(["make", *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run


def test_an_old_python_is_named_with_the_cure(make):
    done = make("demo")
    assert done.returncode
    assert "needs Python 3.11 or later, and python3 is Python 3.9.6" in done.stderr
    assert "brew install" in done.stderr


def test_a_newer_python_is_found_and_replaces_the_old_environment(make, tmp_path):
    (tmp_path / "bin" / "python3.12").symlink_to(Path(sys.executable).resolve())
    done = make(".venv/examples.installed", "EDITABLE=:")
    assert done.returncode == 0, done.stderr
    version = subprocess.check_output([tmp_path / ".venv/bin/python", "--version"], text=True)
    assert version.split()[1] == sys.version.split()[0]


def test_windows_is_told_to_use_wsl(make):
    assert "wsl --install" in make("demo", OS="Windows_NT").stderr
    program = "import sys; sys.platform = 'win32'; import fedloom.launch.cli"
    done = subprocess.run([sys.executable, "-P", "-c", program], capture_output=True, text=True)
    assert done.returncode == 1
    assert "wsl --install" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("category", [DeprecationWarning, FutureWarning])
def test_a_deprecated_call_of_ours_fails_its_test(category):
    with pytest.raises(category):
        warnings.warn_explicit("going away", category, "flat.py", 1, module="fedloom.model.flat")
