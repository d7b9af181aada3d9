"""CIFAR-10 and CIFAR-100 (Krizhevsky 2009), read by torchvision."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset
from torchvision import datasets

from fedloom.config.components import ParentKeys
from fedloom.datasets.downloads import download_once
from fedloom.datasets.mapped import Arrays, parse_once
from fedloom.datasets.partition import IID, Partition
from fedloom.errors import InputError
from fedloom.tasks.classifier import crop_and_flip, scale
from fedloom.tasks.models import ImageModel
from fedloom.tasks.splits import ImageClassifier


class Cifar10(ImageClassifier):
    """`data` is a torchvision root, or the unpacked archive in it. Without it, torchvision downloads it."""

    partition: Partition
    source = datasets.CIFAR10
    classes = 10

    def __init__(
        self,
        data: Path | None = None,
        partition: Partition = IID,
        model: ImageModel = "resnet18-gn",
        augment: bool = True,
        **kwargs: ParentKeys,
    ):
        super().__init__(**kwargs)
        self.data = data
        self.partition = partition
        self.model_name = model
        self.augment = augment

    def model(self) -> nn.Module:
        return self.network(channels=3, side=32, classes=self.classes)

    def all_clients(self, *, training: bool) -> Mapping[str, Dataset]:
        return self.partition.split(_Images(self._read(train=True), self.augment and training))

    def default_test_data(self) -> Dataset:
        return _Images(self._read(train=False), augment=False)

    def _read(self, *, train: bool) -> Arrays:
        source = self.source
        root = Path(self.data or download_once(source.__name__, lambda root: source(root, download=True)))
        if root.name == source.base_folder:
            root = root.parent

        def parse() -> Arrays:
            try:
                dataset = source(root, train=train)  # Checks each file's MD5 before it unpickles it.
            except RuntimeError:
                raise InputError(
                    f"{root / source.base_folder} is missing, incomplete or damaged. "
                    f"Unpack {source.filename} in {root}, or leave task.data out to download it."
                ) from None
            images = np.ascontiguousarray(dataset.data.transpose(0, 3, 1, 2))
            return {"x": images, "y": np.array(dataset.targets, np.int64)}

        names_and_sums = source.train_list if train else source.test_list
        files = [root / source.base_folder / name for name, _ in names_and_sums]
        return parse_once(files, "cifar", parse)


class Cifar100(Cifar10):
    source = datasets.CIFAR100
    classes = 100


class _Images(Dataset):
    def __init__(self, arrays: Arrays, augment: bool):
        self.images = torch.from_numpy(arrays["x"])
        self.targets = torch.from_numpy(arrays["y"])
        self.augment = augment

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, row: int) -> tuple[Tensor, Tensor]:
        image = self.images[row]
        return scale(crop_and_flip(image) if self.augment else image), self.targets[row]
