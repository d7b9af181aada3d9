from pathlib import Path

import pytest
import torch

from support.jobs import lines, weights, write_job


@pytest.fixture
def run(cli, warm_transformers):
    """`run(job, out, *overrides)` is `fedloom run` with one worker. Gives the output."""

    def run_job(job, out, *overrides, code=0):
        return cli("run", job, f"out={out}", "cluster.workers=1", "cluster.device=cpu", *overrides, code=code)

    return run_job


@pytest.fixture
def assert_alike(tmp_path):
    """Two run folders hold the same model and metrics, but for rounding."""

    def check(one, other, tolerance=2e-6):
        one, other = tmp_path / one, tmp_path / other
        torch.testing.assert_close(weights(other), weights(one), rtol=0, atol=tolerance)
        for expected, found in zip(lines(one), lines(other), strict=True):
            if found["round"] == 1:  # it starts at the reference model, where rounding decides which reward is higher
                for line in (expected, found):
                    line["train"].pop("reward_accuracy", None)
            for key in ("clients", "examples", "bytes_up", "train", "test", "validation"):
                assert found.get(key) == pytest.approx(expected.get(key), abs=10 * tolerance), (key, found["round"])

    return check


@pytest.fixture
def odd_job(tmp_path):
    """`odd_job("Task", **sections)` writes a job for a class in tasks.py. Batches hold 4, 2 or 1 examples."""

    def write(name="Odd", **changes):
        job = {
            "task": {"name": f"{Path(__file__).with_name('tasks.py')}:{name}"},
            "rounds": 2,
            "client": {"optimizer": {"name": "sgd", "lr": 0.3}, "batch_size": 4},
            "eval": {"every": 1, "batch_size": 4},
            "cluster": {"workers": 1, "device": "cpu", "group_size": 2},
        }
        return write_job(tmp_path, job, **changes)

    return write
