import json

import pytest
import torch
from PIL import Image

from fedloom.datasets.partition import Partition
from fedloom.errors import InputError
from fedloom.task import overrides
from fedloom.tasks.digits import Digits
from fedloom.tasks.femnist import Femnist
from fedloom.tasks.image_folder import ImageFolder

FIVE = Partition(name="dirichlet", clients=5, seed=0)


def rows(*datasets):
    return sorted((x.flatten().tolist(), int(y)) for dataset in datasets for x, y in dataset)


def test_validation_and_held_out_clients_are_apart_from_the_training_data():
    whole, task = Digits(FIVE).clients(), Digits(FIVE, validation=0.25, holdout=[1, "3"])
    assert list(task.clients()) == ["0", "2", "4"]
    for client, train in task.clients().items():
        assert len(task.validation_data(client)) == 72
        assert rows(train, task.validation_data(client)) == rows(whole[client])
    assert {client: rows(data) for client, data in task.test_data().items()} == {c: rows(whole[c]) for c in "13"}
    assert list(Digits(FIVE, holdout=0.4).test_data()) == ["3", "4"]
    assert len(Digits(FIVE, holdout=0).clients()) == 5


def test_workers_get_validation_work_only_if_it_is_asked_for():
    assert not overrides(Digits(holdout=[1]), "validation_data")
    assert overrides(Digits(validation=0.1), "validation_data")


def test_only_training_examples_are_augmented(tmp_path):
    for name in ("a/cat/1", "a/cat/2", "b/dog/1"):
        (path := tmp_path / f"train/{name}.png").parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (16, 15 + int(name[-1])), "white").save(path)
    task = ImageFolder(tmp_path, ["cat", "dog"], size=16, augment=True, validation=0.5, holdout="b")
    torch.manual_seed(0)
    parts = (task.clients()["a"], task.validation_data("a"), task.test_data()["b"])
    assert [min(part[0][0].min() for _ in range(20)) for part in parts] == [-2, 2, 2]


def test_hosts_with_different_writers_agree_and_small_writers_still_train(tmp_path):
    users = {f"w{n:02}": {"x": [[1] * 784] * (n % 3), "y": [0] * (n % 3)} for n in range(40)}
    (tmp_path / "train").mkdir()
    (tmp_path / "train/0.json").write_text(json.dumps({"user_data": users}))
    task, half = (Femnist(tmp_path, max_clients=n, validation=0.9, holdout=0.3) for n in (40, 20))
    assert sorted([*task.clients(), *task.test_data()]) == list(users)
    assert 6 <= len(task.test_data()) <= 18
    assert list(half.test_data()) == [writer for writer in task.test_data() if writer < "w20"]
    sizes = {(len(data), len(task.validation_data(writer) or [])) for writer, data in task.clients().items()}
    assert sizes == {(0, 0), (1, 0), (1, 1)}


@pytest.mark.parametrize(
    ("holdout", "message"),
    [([5], "no client '5'"), (0.01, "is none"), (0.99, "no client to train"), (3, "share below 1")],
)
def test_a_holdout_that_cannot_be_obeyed(holdout, message):
    with pytest.raises(InputError, match=message):
        [Digits(FIVE, holdout=holdout).clients(), Digits(FIVE, holdout=holdout).test_data()]
