"""One's own pictures, with a folder for each class."""

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.utils.data import Dataset

from fedloom.config.components import ParentKeys
from fedloom.datasets.copies import find_links, without_links
from fedloom.datasets.folders import refuse_loop, subfolder, visible_entries, warn_of_unread
from fedloom.datasets.partition import Partition
from fedloom.datasets.pictures import is_picture, read_picture
from fedloom.errors import InputError, suggest
from fedloom.tasks.classifier import crop_and_flip, scale
from fedloom.tasks.models import ImageModel
from fedloom.tasks.splits import ImageClassifier

_RULE = "Only pictures that Pillow opens are read, in the class folders under train/ and test/."

#: Gets pictures, each one's client if the clients are folders, and whether they are the test set. Gives some of them.
PictureChoice = Callable[[list[Path], Mapping[Path, str] | None, bool], set[Path]]


class _Listing(NamedTuple):
    paths: list[str]
    targets: list[int]


class Pictures(Dataset):
    """Decodes a picture at each use, so that only the paths are in memory."""

    def __init__(self, paths: list[str], targets: list[int], size: int, augment: bool):
        self.paths = paths
        self.targets = targets
        self.size = size
        self.augment = augment

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, row: int) -> tuple[Tensor, int]:
        # Not torchvision's `pil_to_tensor`: every site imports this module, and torchvision takes a second to import.
        pixels = np.array(read_picture(self.paths[row], self.size))
        image = torch.from_numpy(pixels).permute(2, 0, 1)
        return scale(crop_and_flip(image) if self.augment else image), self.targets[row]

    def blank(self) -> Tensor:
        return torch.zeros(3, self.size, self.size)


class ImageFolder(ImageClassifier):
    """`data` holds `train/CLIENT/CLASS/`, or `train/CLASS/` with a `partition`; and perhaps `test/CLASS/`."""

    _meaning_keys = ("classes", "size")
    pictures = Pictures
    #: A federation's site sets it, to keep new pictures waiting.
    pictures_in_use: PictureChoice | None = None

    def __init__(
        self,
        data: Path,
        classes: Annotated[list[str | int], Field(min_length=2)],
        size: Annotated[int, Field(ge=16, le=1024)] = 64,
        partition: Partition | None = None,
        model: ImageModel = "resnet18-gn",
        augment: bool = False,
        **kwargs: ParentKeys,
    ):
        self.data = Path(data)
        self.size = size
        self.partition = partition
        self.model_name = model
        self.augment = augment
        self.labels = {class_key(name): label for label, name in enumerate(classes)}
        if len(self.labels) < len(classes):
            raise InputError("task.classes names a class twice. Letter case and leading zeros do not count.")
        self.classes = len(classes)
        super().__init__(**kwargs)

    def model(self) -> nn.Module:
        return self.network(channels=3, side=self.size, classes=self.classes)

    def all_clients(self, *, training: bool) -> Mapping[str, Dataset]:
        augment = self.augment and training
        clients = {name: self.pictures(*listing, self.size, augment) for name, listing in self._training_files.items()}
        return self.partition.split(clients["train"]) if self.partition else clients

    def default_test_data(self) -> Dataset | None:
        test = subfolder(self.data, "test")
        if not test:
            return None
        return self.pictures(*self._listed({"test": test}, [], is_test=True)["test"], self.size, augment=False)

    def pictures_by_use(self) -> tuple[list[Path], list[Path]]:
        """The files that are trained on, and those that are tested on."""
        test = subfolder(self.data, "test")
        trained = [Path(path) for listing in self._training_files.values() for path in listing.paths]
        return trained, list(self._labels_under(test, [])) if test else []

    @cached_property
    def _training_files(self) -> dict[str, _Listing]:
        train = subfolder(self.data, "train")
        if not train:
            raise InputError(f"{self.data} has no train/ folder. Put the pictures in train/CLIENT/CLASS/.")
        unread = [path for path in visible_entries(self.data) if path not in (train, subfolder(self.data, "test"))]
        if self.partition:
            return self._listed({"train": train}, unread)
        folders = {unicodedata.normalize("NFC", folder.name): folder for folder in _folders(train)}
        if twins := set(_folders(train)) - set(folders.values()):
            raise InputError(f"{min(twins)} is there twice, in two Unicode forms. Join the folders, or rename one.")
        if all(class_key(name) in self.labels and not _folders(folder) for name, folder in folders.items()):
            raise InputError(f"{train} has no CLIENT/CLASS/ folders. To split CLASS/ folders, set task.partition.")
        unread += [path for path in visible_entries(train) if not path.is_dir()]
        return self._listed(folders, unread)

    def _listed(self, folders: Mapping[str, Path], unread: list[Path], is_test: bool = False) -> dict[str, _Listing]:
        """Each folder's pictures. A file counts once in a class, though it may be linked into several classes."""
        labelled = {name: self._labels_under(folder, unread) for name, folder in folders.items()}
        warn_of_unread(unread, _RULE)
        by_class = defaultdict(list)
        for labels in labelled.values():
            for path, label in labels.items():
                by_class[label].append(path)
        links = [pair for paths in by_class.values() for pair in find_links(paths)]
        kept = without_links(labelled, links)
        if self.pictures_in_use:
            owners = {path: name for name, paths in kept.items() for path in paths}
            used = self.pictures_in_use(list(owners), None if self.partition or is_test else owners, is_test)
            kept = {name: [path for path in paths if path in used] for name, paths in kept.items()}
        return {
            name: _Listing([str(path) for path in paths], [labelled[name][path] for path in paths])
            for name, paths in kept.items()
        }

    def _labels_under(self, folder: Path, unread: list[Path]) -> dict[Path, int]:
        loose = [path for path in visible_entries(folder) if not path.is_dir()]
        if stray := next(filter(is_picture, loose), None):
            raise InputError(f"{stray} has no class. Move it into a folder named after its class.")
        unread += loose
        labels: dict[Path, int] = {}
        for class_folder in _folders(folder):
            label = self.labels.get(class_key(class_folder.name))
            if label is None:
                label = self.label_of_unlisted(class_folder)
            labels |= dict.fromkeys(_pictures_under(class_folder, unread), label)
        if not labels:
            raise InputError(f"{folder} has no pictures in class folders. Every kind that Pillow opens is read.")
        return labels

    def label_of_unlisted(self, folder: Path) -> int:
        raise InputError(f"{folder} is not in task.classes. {suggest(folder.name, self.labels)}")


def _pictures_under(folder: Path, unread: list[Path]) -> list[Path]:
    """The pictures at any depth. Other files are added to `unread`."""
    refuse_loop(folder)
    pictures = []
    for path in visible_entries(folder):
        if path.is_dir():
            continue
        if is_picture(path):
            pictures.append(path)
        else:
            unread.append(path)
    for inner in _folders(folder):
        pictures += _pictures_under(inner, unread)
    return pictures


def _folders(folder: Path) -> list[Path]:
    return [path for path in visible_entries(folder) if path.is_dir()]


def class_key(name: str | int) -> str:
    text = unicodedata.normalize("NFC", unicodedata.normalize("NFD", str(name)).casefold())
    return str(int(text)) if text.isdecimal() else text
