import hashlib
import pickle

import numpy as np
import pytest
import torch

from fedloom.datasets.partition import Partition
from fedloom.errors import InputError
from fedloom.tasks.cifar import Cifar10, Cifar100


@pytest.mark.parametrize(("kind", "key"), [(Cifar10, "labels"), (Cifar100, "fine_labels")])
def test_only_training_images_are_shifted_and_mirrored(tmp_path, monkeypatch, kind, key):
    source = kind.source
    folder = tmp_path / source.base_folder
    folder.mkdir()

    def write(name, content):
        (folder / name).write_bytes(pickle.dumps(content))
        return [name, hashlib.md5((folder / name).read_bytes()).hexdigest()]

    images = np.zeros((2, 3, 32, 32), np.uint8)
    images[:, 1, 10, 8] = 255
    batch = {"data": images.reshape(2, -1), key: [3, 7]}
    monkeypatch.setattr(source, "train_list", [write("train", batch)])
    monkeypatch.setattr(source, "test_list", [write("test", batch)])
    monkeypatch.setitem(source.meta, "md5", write(source.meta["filename"], {source.meta["key"]: []})[1])

    def bright_spots(dataset):
        return {tuple(torch.nonzero(dataset[0][0] == 2)[0].tolist()) for _ in range(3000)}

    torch.manual_seed(0)
    task = kind(tmp_path, Partition(name="column"))
    columns = [*range(4, 13), *range(19, 28)]
    assert bright_spots(task.clients()["7"]) == {(1, row, column) for row in range(6, 15) for column in columns}
    assert bright_spots(kind(folder).test_data()) == {(1, 10, 8)}

    (folder / "test").write_bytes(b"not what was published")
    with pytest.raises(InputError, match="missing, incomplete or damaged"):
        task.test_data()
