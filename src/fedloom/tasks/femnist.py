"""Handwritten characters, with a client for each writer (Caldas et al. 2018)."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import PositiveInt
from torch import nn
from torch.utils.data import Dataset

from fedloom.config.components import ParentKeys
from fedloom.datasets.folders import subfolder
from fedloom.datasets.mapped import parse_once
from fedloom.datasets.users import leaf_files, read_leaf, read_tff, stack_users, tff_files, user_datasets
from fedloom.errors import InputError
from fedloom.tasks.models import ImageModel
from fedloom.tasks.splits import ImageClassifier


class Femnist(ImageClassifier):
    """`data` holds LEAF's `train/` and `test/`, or TensorFlow Federated's HDF5 files."""

    def __init__(
        self,
        data: Path,
        only_digits: bool = False,
        max_clients: PositiveInt | None = None,
        model: ImageModel = "lenet",
        **kwargs: ParentKeys,
    ):
        self.data = Path(data)
        self.only_digits = only_digits
        self.max_clients = max_clients
        self.model_name = model
        self.classes = 10 if only_digits else 62
        super().__init__(**kwargs)

    def model(self) -> nn.Module:
        return self.network(channels=1, side=28, classes=self.classes)

    def all_clients(self, *, training: bool) -> Mapping[str, Dataset]:
        return self._writers("train")

    def default_test_data(self) -> Mapping[str, Dataset] | None:
        return self._writers("test") or None

    def _writers(self, part: str) -> Mapping[str, Dataset]:
        hdf5 = [] if subfolder(self.data, part) else tff_files(self.data, self.only_digits)
        if hdf5:
            files = [path for path in hdf5 if path.stem.lower().endswith(part)]
            read = read_tff
            if not files and part == "train":
                raise InputError(f"{self.data} has no HDF5 file with a name like fed_emnist_train.h5.")
        else:
            files = leaf_files(self.data, part)
            read = read_leaf
        arrays = parse_once(files, ("femnist", self.classes), lambda: stack_users(read(files), self._encode))
        return user_datasets(arrays, self.max_clients, keep_empty=part == "train")

    def _encode(self, x: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
        pixels = _numbers(x, (len(x), 1, 28, 28), "each image must be 784 numbers")
        labels = _numbers(y, (len(y),), "each label must be a number")
        wrong = pixels[~((pixels >= 0) & (pixels <= 1))]
        if wrong.size:
            raise ValueError(f"pixels must be between 0 and 1, and one is {wrong[0]:g}")
        wrong = labels[~np.isin(labels, range(62))]
        if wrong.size:
            raise ValueError(f"labels must be whole numbers from 0 to 61, and one is {wrong[0]:g}")
        keep = labels < self.classes
        return 1 - pixels[keep], labels[keep].astype(np.int64)  # In the files, 1.0 is white.


def _numbers(values: Any, shape: tuple[int, ...], rule: str) -> np.ndarray:
    try:
        return np.asarray(values, np.float32).reshape(shape)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(rule) from None
