"""A `datasets.Dataset` as the clients of one's own task."""

import pytest
import torch
from torch.utils.data import TensorDataset

import fedloom
from fedloom.datasets.partition import Partition
from fedloom.tasks.llm.packing import sources_at

datasets = pytest.importorskip("datasets")

X = torch.randn(24, 3, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > 0).long()
SITES = ["north", "south", "west"] * 8


def table():
    return datasets.Dataset.from_dict({"x": X.tolist(), "label": Y.tolist(), "site": SITES})


class Tensors(fedloom.Task):
    def model(self):
        return torch.nn.Linear(3, 2)

    def clients(self):
        return Partition(name="column").split(self.test_data(), labels=SITES)

    def test_data(self):
        return TensorDataset(X, Y)


class Dicts(Tensors):
    def clients(self):
        return Partition(name="column", column="site").split(self.test_data())

    def test_data(self):
        return table().with_format("torch")

    def forward(self, model, batch):
        return model(batch["x"]), batch["label"]


class ByHand(Dicts):
    def clients(self):
        whole = self.test_data()
        return datasets.DatasetDict({site: whole.select(range(at, 24, 3)) for at, site in enumerate(SITES[:3])})


class Unformatted(Dicts):
    def test_data(self):
        return table()

    def collate(self, items):
        return {name: torch.tensor([item[name] for item in items]) for name in ("x", "label")}


def run(task, folder):
    fedloom.run({"task": task, "rounds": 2, "client": {"batch_size": 4}, "out": folder, "cluster": {"workers": 0}})
    return (folder / "model.safetensors").read_bytes()


def test_it_trains_like_the_same_tensors(tmp_path):
    assert len({run(task, tmp_path / task.__name__) for task in (Tensors, Dicts, ByHand, Unformatted)}) == 1


def test_a_partition_takes_the_labels_from_the_examples():
    clients = Partition(name="column").split(table())
    assert {name: {row["label"] for row in data} for name, data in clients.items()} == {"0": {0}, "1": {1}}
    with pytest.raises(fedloom.InputError, match=r"no 'sit' to be grouped by.*Did you mean 'site'"):
        Partition(name="column", column="sit").split(table())


def test_a_saved_folder_gives_its_data_alone(tmp_path, caplog):
    table().save_to_disk(tmp_path)
    assert [file.suffix for files in sources_at(tmp_path).values() for file in files] == [".arrow"]
    assert not caplog.messages
