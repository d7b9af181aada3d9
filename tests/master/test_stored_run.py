"""Each stored run was left after round 3 in one checkpoint format, and every later version must resume it.

Never write one again. A new format gets a stored run of its own.
"""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fedloom
from support.jobs import lines, weights

FORMATS = {1: Path(__file__).with_name("stored_run"), 2: Path(__file__).with_name("stored_run_2")}


@pytest.mark.parametrize("after", [3, 2])
@pytest.mark.parametrize("format", FORMATS)
def test_a_stored_run_resumes(tmp_path, caplog, format, after):
    stored = FORMATS[format]
    folder = shutil.copytree(stored, tmp_path / "moved")
    if after == 2:
        shutil.rmtree(folder / "run" / "checkpoints" / "round-000003")
    fedloom.run(folder / "job.yaml", {"rounds": 6})

    assert f"after round {after}" in caplog.text
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == []
    assert lines(folder / "run")[: after + 1] == lines(stored / "run")[: after + 1]
    assert [line["round"] for line in lines(folder / "run")] == list(range(7))
    # Another CPU or torch build rounds differently.
    expected = load_file(stored / "after-round-6.safetensors")
    torch.testing.assert_close(weights(folder / "run"), expected, rtol=1e-4, atol=1e-5)
