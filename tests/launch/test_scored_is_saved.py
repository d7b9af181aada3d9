"""The model that is saved, exported or started from is the one that the run scored."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import TensorDataset

import fedloom
from fedloom.launch.check import check_job
from fedloom.launch.evaluate import evaluate
from fedloom.launch.export import export
from fedloom.model.devices import torch_settings_restored
from support.jobs import PLAIN, merged, weights, write_job
from support.tasks import Plain, make_data


@pytest.fixture(autouse=True)
def settings_restored():
    with torch_settings_restored():
        yield


class Validating(Plain):
    def validation_data(self, client):
        return TensorDataset(*make_data(50 + int(client[1:]), 6))


class OnABase(Plain):
    frozen_base = True

    def model(self):
        model = super().model()
        model[0].requires_grad_(False)
        model.register_buffer("shift", torch.zeros(6))
        model.settings = {"mask": torch.zeros(6)}
        model[0].register_forward_hook(lambda _, inputs, output: output + model.shift)
        return model


class Shifting(fedloom.Algorithm):
    """Its broadcast holds more than the weights. That is zero until round 2 has ended."""

    def broadcast(self, server):
        return super().broadcast(server) | {"shift": torch.tensor(0.25 * max(0, server.round - 2))}


class IntoFrozen(Shifting):
    def load(self, model, message):
        super().load(model, message)
        if message["shift"]:
            model.module[0].bias.data.fill_(message["shift"])


class IntoAttribute(Shifting):
    def load(self, model, message):
        super().load(model, message)
        model.module.temperature = float(message["shift"])


class IntoPlainTensor(Shifting):
    def load(self, model, message):
        super().load(model, message)
        model.module.settings["mask"].fill_(message["shift"])


class Adding(Shifting):
    def load(self, model, message):
        model.load({"parameters": message["parameters"]})
        model.module.shift += message["shift"]


class IntoBuffer(Shifting):
    def load(self, model, message):
        super().load(model, message)
        model.module.shift.fill_(message["shift"])


@pytest.mark.parametrize("where", ["master", "workers"])
@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        (IntoFrozen, r"changed the frozen '0\.bias'"),
        (IntoAttribute, "plain attribute 'temperature'"),
        (IntoPlainTensor, "plain attribute 'settings'"),
        (Adding, "another 'shift' when it is called again"),
    ],
)
def test_a_load_that_no_model_file_could_follow_is_refused(train, tmp_path, algorithm, message, where):
    with pytest.raises(fedloom.InputError, match=message):
        train(PLAIN, task={"name": OnABase}, algorithm=algorithm, eval={"where": where}, rounds=50, out=tmp_path / "a")
    assert len((tmp_path / "a" / "metrics.jsonl").read_text().splitlines()) <= 3  # of 51


def test_a_load_into_a_buffer_is_saved_as_it_was_scored(train):
    run = train(PLAIN, task={"name": OnABase}, algorithm=IntoBuffer, rounds=3)
    assert weights(run.out)["shift"].tolist() == [0.5] * 6
    assert evaluate(run.out, [])["test"] == run.history[-1]["test"]


class Starting(OnABase):
    def start(self, model):
        model[0].bias.mul_(2)


def test_a_start_that_changes_frozen_weights_is_refused(train):
    with pytest.raises(fedloom.InputError, match=r"start\(\) changed the frozen '0\.bias'"):
        train(PLAIN, task={"name": Starting})


class Switched(Validating):
    def model(self):
        model = super().model()
        model.own = False
        return model


class Switching(fedloom.Algorithm):
    def load(self, model, message):
        super().load(model, message)
        model.module.own = False

    def personalize(self, model, state):
        model.module.own = True


def test_a_load_may_undo_what_personalize_set_but_no_export_can_hold_that(train, tmp_path):
    run = train(PLAIN, task={"name": Switched}, algorithm=Switching)
    with pytest.raises(fedloom.InputError, match=r"personalize\(\) changes 'own'"):
        export(run.out, tmp_path / "own", False, "c01")


class Remembering(Shifting):
    """What `load` takes from the broadcast, `personalize` uses."""

    shift = 0.0

    def load(self, model, message):
        super().load(model, message)
        self.shift = float(message["shift"])

    def personalize(self, model, state):
        model.module[2].bias.data[0] += 4 * self.shift


def test_a_clients_model_is_made_from_its_rounds_broadcast(train, tmp_path):
    job = merged(PLAIN, {"task": {"name": Validating}, "eval": {"every": 1}, "rounds": 5})
    run = train(job, algorithm=Remembering, stop={"metric": "personal.loss"})
    best = run.summary["best"]["round"]
    assert 0 < best < 5
    assert evaluate(run.out, [])["personal"] == run.history[-1]["personal"]
    assert evaluate(run.out / "best.safetensors", [])["personal"] == run.history[best]["personal"]
    export(run.out, tmp_path / "own", False, "c01")
    assert load_file(tmp_path / "own" / "model.safetensors")["2.bias"][0] == weights(run.out)["2.bias"][0] + 4

    shutil.rmtree(run.out / "checkpoints" / "broadcasts")
    with pytest.raises(fedloom.InputError, match="running the job again writes it"):
        evaluate(run.out, [])
    train(job, algorithm=Remembering, stop={"metric": "personal.loss"}, out=run.out)
    assert evaluate(run.out, [])["personal"] == run.history[-1]["personal"]


@pytest.mark.parametrize("personal", [{"client": {"local": ["2.*"]}}, {"algorithm": "local"}], ids=str)
def test_init_refuses_a_model_with_untrained_tensors_and_its_cures_work(train, tmp_path, personal):
    job = merged(PLAIN, {"task": {"name": f"{__file__}:Validating", "sizes": [9]}})
    first = train(job, **personal)
    for init in (first.out, first.out / "best.safetensors"):
        with pytest.raises(fedloom.InputError, match=r"has client\.local, so in its model the tensors"):
            train(job, init=init)
    with pytest.raises(fedloom.InputError, match="are untrained"):
        list(check_job(write_job(tmp_path, job, init=str(first.out)), []))

    export(first.out, tmp_path / "own", False, "c00")
    assert train(job, init=tmp_path / "own").history[0]["validation"] == first.history[-1]["personal"]
    assert train(job, **personal, fork=f"{first.out}@2", rounds=3).summary["rounds"] == 3
    assert train(job, init=shutil.copy(first.out / "model.safetensors", tmp_path)).summary["rounds"] == 2
