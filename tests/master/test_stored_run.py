"""`stored_run/run` was left by fedloom 0.1 after round 3, and every later version must resume it.

Never write it again. A new checkpoint format gets a stored run of its own beside this one.
"""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fedloom
from support.jobs import lines, weights

STORED = Path(__file__).with_name("stored_run")


@pytest.mark.parametrize("after", [3, 2])
def test_a_run_of_the_first_version_resumes(tmp_path, caplog, after):
    folder = shutil.copytree(STORED, tmp_path / "moved")
    if after == 2:
        shutil.rmtree(folder / "run" / "checkpoints" / "round-000003")
    fedloom.run(folder / "job.yaml", {"rounds": 6})

    assert f"after round {after}" in caplog.text
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == []
    assert lines(folder / "run")[: after + 1] == lines(STORED / "run")[: after + 1]
    assert [line["round"] for line in lines(folder / "run")] == list(range(7))
    # Another CPU or torch build rounds differently.
    expected = load_file(STORED / "after-round-6.safetensors")
    torch.testing.assert_close(weights(folder / "run"), expected, rtol=1e-4, atol=1e-5)
