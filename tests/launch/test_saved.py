import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import fedloom
from fedloom.errors import InputError
from fedloom.launch.evaluate import evaluate
from fedloom.launch.export import export

TASK = """
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedloom


def points(seed):
    x = torch.randn(20, 2, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, (x[:, 0] > 0).long())


class Noted(nn.Sequential):
    def get_extra_state(self):
        return {"note": "no tensor"}


class Signs(fedloom.Task):
    frozen_base = True

    def __init__(self, test: int | None = 7, validation: bool = True, scale: float = 1):
        self.test, self.validation, self.scale = test, validation, scale

    def model(self):
        model = Noted(*(nn.Linear(2, 2) for _ in range(3)))
        model[0].requires_grad_(False).weight.copy_(self.scale * torch.eye(2))
        model[2].weight = model[1].weight
        return model

    def clients(self):
        return {1: points(1), 2: points(2)}

    def test_data(self):
        return points(self.test) if self.test else None

    def validation_data(self, client):
        return points(10 * client) if self.validation else None

    def start(self, model):
        self.first = model[1].weight.detach().clone()

    def metrics(self):
        return {"moved": lambda output, target, model: (model[1].weight - self.first).norm()}
"""


@pytest.fixture
def run(tmp_path):
    """A run that started from another."""
    (tmp_path / "signs.py").write_text(TASK)
    job = {"task": f"{tmp_path}/signs.py:Signs", "rounds": 2, "cluster": {"workers": 0, "device": "cpu"}}
    fedloom.run(job, {"out": str(tmp_path / "earlier")})
    fedloom.run(job, {"out": str(tmp_path / "run"), "init": str(tmp_path / "earlier")})
    return tmp_path / "run"


def last_line(run):
    return json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])


def test_eval_gives_the_runs_own_metrics(run):
    assert evaluate(run, []) == evaluate(run / "model.safetensors", []) == {"test": last_line(run)["test"]}
    assert evaluate(run, ["task.test=8"])["test"]["loss"] != last_line(run)["test"]["loss"]


def test_eval_does_not_need_the_run_that_it_started_from(run):
    shutil.rmtree(run.with_name("earlier"))
    assert evaluate(run, [])["test"]["moved"] == last_line(run)["test"]["moved"] > 0


def test_a_run_without_its_checkpoints_falls_back_on_init(run):
    shutil.rmtree(run / "checkpoints")
    assert evaluate(run, [])["test"] == last_line(run)["test"]


def test_another_frozen_base_is_refused_unless_it_was_asked_for(run, tmp_path):
    assert evaluate(run, ["task.scale=2"])["test"]["loss"] != last_line(run)["test"]["loss"]
    (tmp_path / "signs.py").write_text(TASK.replace("torch.eye(2)", "torch.ones(2, 2)"))
    with pytest.raises(InputError, match=r"not the one that the run trained on: '0\.weight'"):
        export(run, tmp_path / "out", merge=False)


def test_without_test_data_eval_takes_the_clients_own(run):
    scores = evaluate(run, ["task.test=null", "eval.per_client=true"])
    assert scores["validation"] == last_line(run)["validation"]
    assert list(scores["per_client"]) == ["1", "2"]
    with pytest.raises(InputError, match="no test data and no validation data"):
        evaluate(run, ["task.test=null", "task.validation=false"])


def test_export_writes_the_whole_state_dict(run, tmp_path):
    export(run, tmp_path / "new" / "out", merge=False)
    assert [file.name for file in (tmp_path / "new" / "out").iterdir()] == ["model.safetensors"]
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(3)))
    model.load_state_dict(load_file(tmp_path / "new" / "out" / "model.safetensors"))
    assert torch.equal(model[0].weight, torch.eye(2))
    assert torch.equal(model[2].weight, load_file(run / "model.safetensors")["1.weight"])


def test_mistakes_are_named_and_overwrite_nothing(run, tmp_path):
    before = (run / "model.safetensors").read_bytes()
    for taken in (run, run / "model.safetensors"):
        with pytest.raises(InputError, match="is in use"):
            export(run, taken, merge=False)
    with pytest.raises(InputError, match="cannot be written"):
        export(run, run / "model.safetensors" / "out", merge=False)
    assert (run / "model.safetensors").read_bytes() == before
    with pytest.raises(InputError, match="is not a run"):
        evaluate(tmp_path, [])
    (run / "model.safetensors").unlink()
    with pytest.raises(InputError, match="Name a finished run"):
        evaluate(run, [])
