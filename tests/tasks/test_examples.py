import struct
from pathlib import Path

import pytest
import torch
import yaml
from PIL import Image

import fedloom
from fedloom.launch.load import load_program
from fedloom.tasks import BUILT_IN

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(tmp_path):
    def run(example, *overrides):
        keys = ["cluster.workers=0", "cluster.device=cpu", f"out={tmp_path / 'run'}", *overrides]
        return fedloom.run(EXAMPLES / f"{example}.yaml", keys)

    return run


def test_every_built_in_task_has_an_example():
    jobs = [yaml.safe_load(path.read_text()) for path in EXAMPLES.glob("*.yaml")]
    assert set(BUILT_IN) <= {job["task"]["name"] for job in jobs}


@pytest.mark.parametrize(
    ("example", "shape", "classes"),
    [
        ("mnist", (1, 28, 28), 10),
        ("fashion-mnist", (1, 28, 28), 10),
        ("emnist", (1, 28, 28), 47),
        ("cifar10", (3, 32, 32), 10),
        ("cifar100", (3, 32, 32), 100),
    ],
)
def test_jobs_that_download_are_valid_and_need_no_data_for_their_model(example, shape, classes):
    model = load_program(EXAMPLES / f"{example}.yaml", ()).build_task().model()
    assert model(torch.zeros(2, *shape)).shape == (2, classes)


def test_digits_learns(run):
    assert run("digits", "rounds=15").history[-1]["test"]["accuracy"] > 0.8


def test_image_folder_learns(run, tmp_path):
    for width, folder in enumerate(("train/a", "train/b", "test"), 20):
        for name, colour in {"cat": "red", "dog": "blue"}.items():
            (tmp_path / folder / name).mkdir(parents=True)
            Image.new("RGB", (width, 20), colour).save(tmp_path / folder / name / "1.png")
    history = run("image-folder", f"task.data={tmp_path}", "task.size=16", "rounds=5").history
    assert history[-1]["test"]["accuracy"] == 1


def test_heart_disease_learns_and_the_saved_model_takes_raw_rows(run, real_data):
    result = run("heart-disease", f"task.data={real_data / 'heart-disease'}", "rounds=5")
    assert result.history[-1]["validation"]["accuracy"] > 0.74
    count, total, _ = result.model[0].sums
    assert (total / count)[0] == pytest.approx(53, abs=2)  # the patients' mean age


def test_heart_disease_scales_trains_and_validates_within_one_epsilon(run, real_data):
    result = run("heart-disease-private", f"task.data={real_data / 'heart-disease'}", "rounds=2")
    assert 2.9 < result.history[-1]["epsilon"] <= 3 and 0 <= result.history[-1]["validation"]["auroc"] <= 1
    count, total, _ = result.model[0].sums
    assert (total / count)[0] == pytest.approx(53, abs=10)


@pytest.mark.parametrize("example", ["shakespeare", "recurrent"])
def test_recurrent_models_learn(run, real_data, example):
    data = real_data / "shakespeare-as-published"
    first, *_, last = run(example, f"task.data={data}", "rounds=2", "clients_per_round=2", "eval.clients=2").history
    assert last["test"]["loss"] < 0.9 * first["test"]["loss"]


def test_femnist_learns(run, real_data):
    data = real_data / "femnist-as-published"
    keys = ["task.only_digits=false", "clients_per_round=5", "rounds=4"]
    first, *_, last = run("femnist", f"task.data={data}", *keys).history
    assert last["test"]["loss"] < 0.9 * first["test"]["loss"]


def test_fedper_keeps_the_last_layer_and_scores_each_clients_model(run, tmp_path):
    labels = (torch.arange(1000) % 10).byte()
    images = labels.view(-1, 1, 1) == torch.arange(28).expand(28, 28) // 2  # a stripe for each class
    for kind, tensor in {"images-idx3": 255 * images.byte(), "labels-idx1": labels}.items():
        header = struct.pack(f">HBB{tensor.ndim}I", 0, 8, tensor.ndim, *tensor.shape)
        (tmp_path / f"train-{kind}-ubyte").write_bytes(header + tensor.numpy().tobytes())
    first, *_, last = run("fedper", f"task.data={tmp_path}", "rounds=4", "client.batch_size=10").history
    assert first["personal"]["accuracy"] < 0.3 and last["personal"]["accuracy"] > 0.6
    assert last["client_bytes_up"] == last["clients"] * 4 * (785 * 200 + 201 * 200)
