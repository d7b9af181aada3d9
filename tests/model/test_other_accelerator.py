"""Varied jobs on an accelerator that fedloom does not name. It keeps CUDA's rules of devices, and lacks float64."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support.jobs import lines, weights
from support.standin import JOBS, SAME_AS_CPU


@pytest.fixture
def standin():
    if not os.environ.get("FEDLOOM_STANDIN"):
        pytest.skip("set FEDLOOM_STANDIN to the folder of a stand-in accelerator")
    return Path(os.environ["FEDLOOM_STANDIN"]).resolve()


def compile_back_end(source, library):
    home = Path(torch.__file__).parent
    flags = ["-std=c++20", "-O0", "-shared", "-fPIC", f"-I{home}/include", f"-L{home}/lib", f"-Wl,-rpath,{home}/lib"]
    subprocess.run(["g++", source, *flags, "-lc10", "-ltorch_cpu", "-o", library], check=True)


def test_varied_jobs_run_on_it_and_give_the_cpus_model(standin, tmp_path):
    """It is one test, so that the back end is compiled once however the tests are dealt out."""
    compile_back_end(standin / "fake.cpp", tmp_path / "libfake.so")
    variables = {
        "STANDIN_LIB": str(tmp_path / "libfake.so"),
        "FAKE_NO_DOUBLE": "1",
        "PYTHONPATH": os.pathsep.join([str(standin), str(Path(__file__).parents[1])]),
    }
    command = [sys.executable, "-P", "-m", "support.standin", tmp_path]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]
    errors = [f"{path.parent.name}/{path.stem}: {path.read_text()[-1500:]}" for path in tmp_path.glob("*/*.error")]
    assert not errors, "\n".join(errors)
    assert done.stderr.count("on fake:0") == len(JOBS)
    for name in JOBS:
        assert lines(tmp_path / "fake" / name)[-1]["round"] > 0
    for name in SAME_AS_CPU:
        ours, cpus = (weights(tmp_path / device / name) for device in ("fake", "cpu"))
        torch.testing.assert_close(ours, cpus, atol=1e-4, rtol=0, msg=lambda text, name=name: f"{name}: {text}")
