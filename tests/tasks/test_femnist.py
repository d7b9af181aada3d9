import gzip
import json

import h5py
import numpy as np
import pytest
from torch.utils.data import TensorDataset

from fedloom.errors import InputError
from fedloom.tasks.femnist import Femnist


def image(label):
    """White, but for one dark pixel in row 1, whose column is the label's last digit."""
    return [0.25 if at == 28 + label % 10 else 1.0 for at in range(784)]


def write_leaf(path, labels, **changes):
    users = {user: {"x": [image(label) for label in y], "y": y} | changes for user, y in labels.items()}
    content = json.dumps({"users": list(users), "num_samples": [99] * len(users), "user_data": users}).encode()
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


def labels_of(clients):
    for dataset in clients.values():
        assert type(dataset) is TensorDataset
        for x, y in dataset:
            assert x.shape == (1, 28, 28)
            assert x.sum() == x[0, 1, y % 10] == 0.75
    return {user: dataset.tensors[1].tolist() for user, dataset in clients.items()}


def test_leaf_with_wrong_counts_and_a_writer_in_two_files(tmp_path):
    write_leaf(tmp_path / "train/0.json", {"b": [1, 40], "c": [61], "d": []})
    write_leaf(tmp_path / "train/1.json.gz", {"a": [7], "b": [3]})
    (tmp_path / "train/._0.json").write_bytes(b"\0\5\26\7")
    assert labels_of(Femnist(tmp_path).clients()) == {"a": [7], "b": [1, 40, 3], "c": [61], "d": []}
    assert labels_of(Femnist(tmp_path, True, max_clients=3).clients()) == {"a": [7], "b": [1, 3], "c": []}
    assert Femnist(tmp_path).test_data() is None


def test_leaf_with_numbers_as_text_and_accents_in_two_forms(tmp_path):
    users = {"é": {"x": [list(map(str, image(3)))] * 2, "y": ["3", 3.0]}}
    (tmp_path / "train").mkdir()
    (tmp_path / "train/0.json").write_text(json.dumps({"users": ["e\u0301"], "user_data": users}))
    assert labels_of(Femnist(tmp_path).clients()) == {"é": [3, 3]}


def test_an_id_in_a_file_has_at_most_256_characters(tmp_path):
    write_leaf(tmp_path / "train/0.json", {"a" * 256: [1], "b" * 257: [1]})
    with pytest.raises(InputError, match="b': an id may have at most 256 characters"):
        Femnist(tmp_path).clients()


def test_a_master_needs_only_the_test_folder(tmp_path):
    write_leaf(tmp_path / "Test/0.json", {"a": [2], "b": [50]})
    assert labels_of(Femnist(tmp_path, only_digits=True).test_data()) == {"a": [2]}
    with pytest.raises(InputError, match=r"train has no \.json"):
        Femnist(tmp_path).clients()
    with pytest.raises(InputError, match="absent does not exist"):
        Femnist(tmp_path / "absent").test_data()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y": [1, 2]}, "'x' has 1 examples and 'y' has 2"),
        ({"x": [[1.0] * 783]}, "784 numbers"),
        ({"x": [[255] * 784]}, "between 0 and 1, and one is 255"),
        ({"x": [[None] * 784]}, "one is nan"),
        ({"y": [62]}, "from 0 to 61"),
        ({"y": [1.5]}, "whole numbers"),
        ({"y": ["A"]}, "must be a number"),
        ({"y": None}, "needs the lists"),
    ],
)
def test_bad_examples_name_file_and_writer(tmp_path, changes, message):
    write_leaf(tmp_path / "train/0.json", {"a": [1]}, **changes)
    with pytest.raises(InputError, match=rf"0\.json, line 1, user 'a': .*{message}"):
        Femnist(tmp_path).clients()


def test_bad_files(tmp_path):
    path = tmp_path / "train/0.json"
    write_leaf(path, {"a": [1]})
    for content, message in [
        (path.read_text()[:500], "cut off"),
        ('{"users": ["a"], "user_data": {}}', "'a' is in 'users' but"),
        ('{"text": "a"}', "not LEAF data"),
    ]:
        path.write_text(content)
        with pytest.raises(InputError, match=message):
            Femnist(tmp_path).clients()
    write_leaf(tmp_path / "train/0.json.gz", {"a": [1]})
    with pytest.raises(InputError, match="counts twice"):
        Femnist(tmp_path).clients()


def test_tensorflow_federated_files(tmp_path):
    for name, y in {"train": [1, 40], "digitsonly_train": [2], "test": [5]}.items():
        with h5py.File(tmp_path / f"fed_emnist_{name}.h5", "w") as file:
            file["examples/f0/pixels"] = np.float32([image(label) for label in y]).reshape(-1, 28, 28)
            file["examples/f0/label"] = np.int32(y)
    assert labels_of(Femnist(tmp_path).clients()) == {"f0": [1, 40]}
    assert labels_of(Femnist(tmp_path).test_data()) == {"f0": [5]}
    assert labels_of(Femnist(tmp_path, only_digits=True).clients()) == {"f0": [2]}
    path = tmp_path / "fed_emnist_test.h5"
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(InputError, match=r"test\.h5 is cut off"):
        Femnist(tmp_path).test_data()
    h5py.File(path, "w").close()
    with pytest.raises(InputError, match="is not FEMNIST"):
        Femnist(tmp_path).test_data()


def test_real_files(real_data):
    task = Femnist(real_data / "femnist", only_digits=True)
    assert len(task.clients()) == 212
    assert [sum(map(len, part.values())) for part in (task.clients(), task.test_data())] == [20_580, 2_314]
    published = Femnist(real_data / "femnist-as-published").clients()
    assert sum(map(len, published.values())) == 659
    assert all(0 < dataset.tensors[0].mean() < 0.15 for dataset in published.values())
