"""The code of docs/from-flower.md as it is written, against Flower's own FedAvg and a ClientApp."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from support.jobs import lines
from support.pages import ROOT, blocks_on, commands_on

HERE = Path(__file__).parent
PACKAGES = ROOT / "build" / "flower"
PAGE = "from-flower.md"
ONLY_LOOPBACK = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def write_pictures(folder):
    """Noisy pictures whose colour tells their class. A client gets at most one batch, so no shuffle matters."""
    draw = np.random.default_rng(0)
    colours = draw.integers(0, 200, (10, 3))
    folder.mkdir()
    for split, count in {"train": 385, "test": 50}.items():
        labels = draw.integers(0, 10, count).tolist()
        pixels = [colours[label] + draw.integers(0, 56, (32, 32, 3)) for label in labels]
        pictures = [Image.fromarray(one.astype(np.uint8)) for one in pixels]
        datasets.Dataset.from_dict({"img": pictures, "label": labels}).to_parquet(folder / f"{split}.parquet")


@pytest.mark.skipif(not PACKAGES.is_dir(), reason="needs Flower's packages, which .ci/flower installs")
def test_the_guides_job_trains_the_model_that_flower_trains(tmp_path):
    if not shutil.which("unshare") or subprocess.run([*ONLY_LOOPBACK, "true"], check=False).returncode:
        pytest.skip("needs a network namespace")
    [task, methods], [job], [commands] = blocks_on(PAGE, "python"), blocks_on(PAGE, "yaml"), commands_on(PAGE)
    (tmp_path / "quickstart.py").write_text(f"{task}\n\n{textwrap.indent(methods, '    ')}")
    (tmp_path / "job.yaml").write_text(job)
    shutil.copytree(HERE / "pytorchexample", tmp_path / "pytorchexample")
    shutil.copy(HERE / "both.py", tmp_path)
    write_pictures(tmp_path / "pictures")

    _, program, *arguments = shlex.split(commands.splitlines()[-1])
    assert program == "fedloom"
    quiet = {"FLWR_TELEMETRY_ENABLED": "0", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}
    folders = {"PYTHONPATH": str(PACKAGES), "HF_HOME": str(tmp_path / "hub"), "FLWR_HOME": str(tmp_path / "flwr")}
    command = [*ONLY_LOOPBACK, sys.executable, "both.py", *arguments]
    subprocess.run(command, cwd=tmp_path, env=os.environ | quiet | folders, check=True)

    first, *_, last = history = lines(tmp_path / "runs" / "quickstart")
    assert (len(history), last["clients"], last["examples"]) == (4, 10, 305)
    assert last["test"]["loss"] < first["test"]["loss"] and "accuracy" in last["validation"]
    ours, flowers = load_file(tmp_path / "ours" / "model.safetensors"), load_file(tmp_path / "flower.safetensors")
    torch.testing.assert_close(ours, flowers, rtol=0, atol=1e-6)
    loss = json.loads((tmp_path / "flower.json").read_text())["loss"]
    assert lines(tmp_path / "ours")[-1]["validation"]["loss"] == pytest.approx(loss, rel=1e-5)
