"""The tasks in examples/ that Lightning and Hugging Face's Trainer train."""

import runpy

import pytest

import fedloom
from support.jobs import PLAIN, bits, lines, merged
from support.pages import ROOT

EXAMPLES = ROOT / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs in an empty folder, which is also the home folder, and which must stay empty."""
    (home := tmp_path / "home").mkdir()
    monkeypatch.chdir(home)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("MPLCONFIGDIR", str(tmp_path / "matplotlib"))  # torchmetrics imports it

    def run(example, folder, keys):
        common = {"out": str(tmp_path / folder), "rounds": 3, "cluster.workers": 0, "cluster.device": "cpu"}
        return fedloom.run(EXAMPLES / f"{example}.yaml", common | keys)

    yield run
    assert list(home.iterdir()) == []


@pytest.mark.parametrize(
    ("example", "keys"), [("lightning", {}), ("trainer", {"client.state": "keep"})], ids=["lightning", "trainer"]
)
def test_it_learns_reports_and_keeps_its_bits_on_two_workers_and_after_a_resume(run, caplog, example, keys):
    keys = keys | {"cluster.group_size": 1, "client.schedule": {"name": "exponential", "gamma": 0.9}}
    whole = run(example, "whole", keys)
    assert "plain attribute" not in caplog.text
    losses = [line["train"]["loss"] for line in whole.history[1:]]
    assert 2.5 > losses[0] > losses[1] > losses[2] > 0
    assert whole.history[0]["test"]["accuracy"] < 0.3 and whole.history[-1]["test"]["accuracy"] > 0.7
    run(example, "cut", keys | {"rounds": 2, "cluster.workers": 2})
    resumed = run(example, "cut", keys)
    assert bits(resumed.out) == bits(whole.out)
    assert [line["train"]["loss"] for line in lines(resumed.out)[1:]] == losses


def test_lightning_gives_the_bits_of_fedlooms_own_loop_with_a_clip_and_a_sampler(train, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "3")  # which Lightning refuses, if it is left to look for a cluster

    class Own(runpy.run_path(f"{EXAMPLES}/lightning_task.py")["LightningDigits"]):
        def model(self):
            model = super().model()
            model.layers[2].p = 0  # Lightning fetches a batch ahead, so its dropout draws under the next step's seed
            return model

        def make_sampler(self, data):
            return range(0, len(data), 2)

    builtin = type("Builtin", (Own,), {"train_client": fedloom.Task.train_client})
    job = merged(PLAIN, {"client": {"clip": 0.1, "epochs": 2, "batch_size": 32}})
    own, plain = (train(job | {"task": task}) for task in (Own, builtin))
    assert bits(own.out) == bits(plain.out)
    assert own.history[-1]["train"]["loss"] == pytest.approx(plain.history[-1]["train"]["loss"])
