"""Segmentation with MONAI. It trains on random crops, and scores whole volumes through sliding windows.

fedloom run examples/segmentation/job.yaml --check --data scans=FOLDER
fedloom sweep examples/segmentation/simulation.yaml task.data=FOLDER
"""

from functools import cached_property
from pathlib import Path
from typing import Any

import jit_interface  # noqa: F401
from monai.bundle import ConfigParser
from monai.data import CacheDataset, Dataset, partition_dataset
from monai.metrics import compute_dice
from monai.networks import one_hot
from monai.transforms import Compose, ToTensord
from nifti_cases import Case, cases_in
from torch import Tensor, nn

import fedloom
from fedloom.datasets.partition import Partition


def dice(output: Tensor, target: Tensor, model: nn.Module) -> Tensor:
    """Each case's Dice for each structure, averaged. A structure that is rightly found absent counts as 1."""
    classes = output.shape[1]
    found = one_hot(output.max(1, keepdim=True).indices, classes)
    return compute_dice(found, one_hot(target, classes), include_background=False, ignore_empty=False).mean()


class Segmentation(fedloom.Task):
    """The folder is one client, named after it, unless `partition` deals it out. Each caches `cached` volumes."""

    def __init__(
        self, data: Path, config: Path, validation: float = 0.2, partition: Partition | None = None, cached: int = 100
    ) -> None:
        if not 0 < validation < 1:
            raise fedloom.InputError("task.validation is a share of the cases, and must lie between 0 and 1")
        self.data = data
        self.config = ConfigParser.load_config_file(config)
        self.validation = validation
        self.partition = partition
        self.cached = cached
        self.criterion = self.build("loss")
        self.inferer = self.build("inferer")

    def build(self, part: str) -> Any:
        """A parser would give the same object twice, so each part has a new one."""
        return ConfigParser(self.config).get_parsed_content(part)

    @cached_property
    def cases(self) -> dict[str, list[Case]]:
        cases = cases_in(self.data)
        if self.partition is None:
            return {self.data.name: cases}
        shares = self.partition.split(range(len(cases)))
        return {client: [cases[index] for index in share] for client, share in shares.items()}

    def split(self, client: str) -> list[list[Case]]:
        """A client's cases for training, and those for validation."""
        return partition_dataset(self.cases[client], ratios=[1 - self.validation, self.validation], shuffle=True)

    def transform(self, *parts: str) -> Compose:
        steps = [step for part in parts for step in self.build(part)]
        return Compose([*steps, ToTensord(["image", "label"], track_meta=False)])

    def model(self) -> nn.Module:
        return self.build("network")

    def clients(self) -> dict[str, Dataset]:
        # fedloom seeds the random transforms' own generators for each batch.
        transform = self.transform("preparation", "augmentation")
        return {
            client: CacheDataset(self.split(client)[0], transform, self.cached, progress=False) for client in self.cases
        }

    def validation_data(self, client: str) -> Dataset:
        return Dataset(self.split(client)[1], self.transform("preparation"))

    def holdout_data(self, client: str) -> Dataset:
        return Dataset(self.cases[client], self.transform("preparation"))

    def forward(self, model: nn.Module, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        images = batch["image"]
        output = model(images) if model.training else self.inferer(images, model)
        return output, batch["label"]

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return self.criterion(output, target)

    def metrics(self) -> dict[str, Any]:
        return {"dice": dice}
