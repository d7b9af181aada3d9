"""The 1,797 small handwritten digits that come with scikit-learn (Alpaydin and Kaynak 1998)."""

from collections.abc import Mapping

import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset

from fedloom.datasets.partition import IID, Partition
from fedloom.errors import require
from fedloom.tasks.classifier import Classifier
from fedloom.tasks.models import image_model


class Digits(Classifier):
    """Every fifth image is kept for testing."""

    def __init__(self, partition: Partition = IID):
        self.partition = partition

    def model(self) -> nn.Module:
        return image_model("mlp", 1, 8, 10)

    def clients(self) -> Mapping[str, Dataset]:
        return self.partition.split(_digits(test=False))

    def test_data(self) -> Dataset:
        return _digits(test=True)


def _digits(*, test: bool) -> TensorDataset:
    pixels, labels = require("sklearn.datasets", "examples").load_digits(return_X_y=True)
    rows = (torch.arange(len(labels)) % 5 == 0) == test
    images = torch.tensor(pixels / 16, dtype=torch.float32).view(-1, 1, 8, 8)
    return TensorDataset(images[rows], torch.tensor(labels, dtype=torch.int64)[rows])
