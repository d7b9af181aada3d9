"""MNIST, Fashion-MNIST and EMNIST: grey images of 28 × 28 pixels, in IDX files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset

from fedloom.config.components import ParentKeys
from fedloom.datasets.downloads import download_once
from fedloom.datasets.folders import unpacked_name, visible_entries
from fedloom.datasets.idx import read_idx
from fedloom.datasets.mapped import Arrays, parse_once
from fedloom.datasets.partition import IID, Partition
from fedloom.errors import InputError
from fedloom.tasks.models import ImageModel
from fedloom.tasks.splits import ImageClassifier


class Mnist(ImageClassifier):
    """`data` holds the IDX files, or is a torchvision root. Without it, torchvision downloads them."""

    partition: Partition
    source = "MNIST"  # torchvision's class, and its folder
    train_prefix = "train"
    test_prefix = "t10k"
    classes = 10

    def __init__(
        self, data: Path | None = None, partition: Partition = IID, model: ImageModel = "lenet", **kwargs: ParentKeys
    ):
        super().__init__(**kwargs)
        self.data = data
        self.partition = partition
        self.model_name = model

    def model(self) -> nn.Module:
        return self.network(channels=1, side=28, classes=self.classes)

    def all_clients(self, *, training: bool) -> Mapping[str, Dataset]:
        return self.partition.split(self.read(train=True))

    def default_test_data(self) -> Dataset | None:
        only_training_data = self._find(self.train_prefix) and not self._find(self.test_prefix)
        return None if only_training_data else self.read(train=False)

    def read(self, *, train: bool) -> TensorDataset:
        """All training or test images, from 0 to 1, with their labels."""
        prefix = self.train_prefix if train else self.test_prefix
        files = self._find(prefix)
        for name in _file_names(prefix):
            if name not in files:
                raise InputError(
                    f"{self._root()} has no {name}, plain or gzipped. "
                    f"Set task.data to its folder, or leave task.data out to download {self.source}."
                )
        paths = [files[name] for name in _file_names(prefix)]
        arrays = parse_once(paths, self.source, lambda: self._parse(*paths))
        return TensorDataset(torch.from_numpy(arrays["x"]), torch.from_numpy(arrays["y"]))

    def _find(self, prefix: str) -> dict[str, Path]:
        root = self._root()
        folders = [root, *filter(Path.is_dir, [root / "raw", root / self.source / "raw"])]
        # Some tools unpack "train-images-idx3-ubyte.gz" as "train-images.idx3-ubyte".
        files = {unpacked_name(path).replace(".", "-"): path for folder in folders for path in visible_entries(folder)}
        return {name: files[name] for name in _file_names(prefix) if name in files}

    def _parse(self, images: Path, labels: Path) -> Arrays:
        x, y = self._upright(read_idx(images, 3), read_idx(labels, 1).astype(np.int64))
        if x.shape != (len(y), 28, 28):
            raise InputError(f"{images} has shape {x.shape}, but {labels.name} asks for ({len(y)}, 28, 28).")
        if not np.isin(y, range(self.classes)).all():
            raise InputError(f"{labels} has labels beyond the {self.classes} classes of {self.source}.")
        return {"x": np.divide(x[:, None], 255, dtype=np.float32, order="C"), "y": y}

    def _upright(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return x, y

    def _root(self) -> Path:
        return Path(self.data) if self.data else download_once(self.source, self._download)

    def _download(self, root: Path, **arguments: str) -> None:
        from torchvision import datasets

        getattr(datasets, self.source)(root, download=True, **arguments)


class FashionMnist(Mnist):
    source = "FashionMNIST"


class Emnist(Mnist):
    _meaning_keys = ("split",)

    source = "EMNIST"

    def __init__(
        self,
        data: Path | None = None,
        split: Literal["balanced", "byclass", "bymerge", "digits", "letters", "mnist"] = "balanced",
        partition: Partition = IID,
        model: ImageModel = "lenet",
        **kwargs: ParentKeys,
    ):
        self.split = split
        self.train_prefix = f"emnist-{split}-train"
        self.test_prefix = f"emnist-{split}-test"
        self.classes = {"balanced": 47, "byclass": 62, "bymerge": 47, "letters": 26}.get(split, 10)
        super().__init__(data, partition, model, **kwargs)

    def _upright(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """EMNIST stores images column by column, and counts letters from 1."""
        first_label = 1 if self.split == "letters" else 0
        return x.transpose(0, 2, 1), y - first_label

    def _download(self, root: Path, **arguments: str) -> None:
        super()._download(root, split=self.split)


def _file_names(prefix: str) -> list[str]:
    return [f"{prefix}-images-idx3-ubyte", f"{prefix}-labels-idx1-ubyte"]
