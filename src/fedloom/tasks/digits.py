"""The 1,797 small handwritten digits that come with scikit-learn (Alpaydin and Kaynak 1998)."""

import importlib.util
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset

from fedloom.config.components import ParentKeys
from fedloom.datasets.partition import IID, Partition
from fedloom.errors import require
from fedloom.tasks.splits import ImageClassifier

_FILE = "datasets/data/digits.csv.gz"


class Digits(ImageClassifier):
    """Every fifth image is kept for testing."""

    partition: Partition
    model_name = "mlp"
    classes = 10

    def __init__(self, partition: Partition = IID, **kwargs: ParentKeys):
        super().__init__(**kwargs)
        self.partition = partition

    def model(self) -> nn.Module:
        return self.network(channels=1, side=8, classes=self.classes)

    def all_clients(self, *, training: bool) -> Mapping[str, Dataset]:
        return self.partition.split(_digits(test=False))

    def default_test_data(self) -> Dataset:
        return _digits(test=True)


def _pixels_and_labels() -> tuple[np.ndarray, np.ndarray]:
    """From scikit-learn's file, if that is in its usual place. Importing the package takes as long as torch does."""
    package = importlib.util.find_spec("sklearn")
    file = Path(package.origin).parent / _FILE if package and package.origin else None
    if file is None or not file.is_file():
        return require("sklearn.datasets", "examples").load_digits(return_X_y=True)
    table = np.loadtxt(file, delimiter=",")
    return table[:, :-1], table[:, -1]


def _digits(*, test: bool) -> TensorDataset:
    pixels, labels = _pixels_and_labels()
    rows = (torch.arange(len(labels)) % 5 == 0) == test
    images = torch.tensor(pixels / 16, dtype=torch.float32).view(-1, 1, 8, 8)
    return TensorDataset(images[rows], torch.tensor(labels, dtype=torch.int64)[rows])
