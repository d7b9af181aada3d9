"""`client.compile`."""

import pytest
import torch
from torch import nn

from fedloom.config.job import ClientSettings
from fedloom.errors import InputError
from fedloom.worker.trainers import capture
from support.gate import DEVICE_TASKS, IMPORTABLE
from support.jobs import PLAIN, bits, lines, merged, write_job


@pytest.mark.parametrize(
    ("device", "graphs"), [("cpu", False), *(pytest.param("cuda", on, marks=pytest.mark.gpu) for on in (False, True))]
)
def test_full_batches_are_compiled_and_give_the_same_bits_on_any_workers(cli, train, tmp_path, device, graphs):
    client = {"batch_size": 4, "compile": True, "cuda_graphs": graphs}
    job = merged(PLAIN, {"task": {"name": f"{DEVICE_TASKS}:Traced"}, "client": client, "cluster": {"device": device}})
    alone = train(job)
    cli("run", write_job(tmp_path, job), "cluster.workers=2", env=IMPORTABLE)
    assert bits(tmp_path / "run") == bits(alone.out)
    last = lines(tmp_path / "run")[-1]
    assert last["train"]["compiled"] == pytest.approx(24 / 29)  # clients of 5, 9, 3 and 12
    assert last["test"]["compiled"] == 0 and last["test"]["loss"] < alone.history[0]["test"]["loss"]


def test_too_many_shapes_are_refused_since_late_ones_would_run_uncompiled(monkeypatch):
    class Passing(nn.Module):
        def forward(self, x):
            return x.view(-1)

    monkeypatch.setattr(capture, "_MAX_SHAPES", 2)
    compiled = capture.Compiled(Passing(), ClientSettings(batch_size=1))
    for width in (2, 3):
        assert len(compiled.run(lambda model, width=width: model(torch.ones(1, width)), 1)) == width
    with pytest.raises(InputError, match=r"client\.deterministic: false"):
        compiled.run(lambda model: model(torch.ones(1, 4)), 1)


def test_that_refusal_ends_a_run_that_skips_other_errors(train, monkeypatch):
    monkeypatch.setattr(capture, "_MAX_SHAPES", 0)
    with pytest.raises(InputError, match=r"client\.deterministic: false"):
        train(PLAIN, client={"batch_size": 4, "compile": True}, round={"on_error": "skip"})


def test_a_host_with_no_compiler_is_told_the_cure(cli, tmp_path):
    job = write_job(tmp_path, merged(PLAIN, {"client": {"batch_size": 4, "compile": True}}))
    bare = {"CXX": str(tmp_path / "missing"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "kernels")}
    said = cli("run", job, env=IMPORTABLE | bare, cold=True, code=2)  # torch reads CXX when it is imported
    assert "such as g++" in said and "Traceback" not in said
