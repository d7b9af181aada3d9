"""One's own pictures, with a folder for each class."""

import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from pydantic import Field
from torch import Tensor, nn
from torch.utils.data import Dataset
from torchvision.transforms.functional import pil_to_tensor

from fedloom.config.components import ParentKeys
from fedloom.datasets.folders import subfolder, visible_entries, warn_of_unread
from fedloom.datasets.partition import Partition
from fedloom.datasets.pictures import is_picture, read_picture
from fedloom.errors import InputError, suggest
from fedloom.tasks.classifier import crop_and_flip, scale
from fedloom.tasks.models import ImageModel, image_model
from fedloom.tasks.splits import SplitClassifier

_RULE = "Only pictures that Pillow opens are read, in the class folders under train/ and test/."


class ImageFolder(SplitClassifier):
    """`data` holds `train/CLIENT/CLASS/`, or `train/CLASS/` with a `partition`; and perhaps `test/CLASS/`."""

    _meaning_keys = ("classes", "size")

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
        self.data, self.size, self.partition = Path(data), size, partition
        self.model_name, self.augment = model, augment
        self.labels = {_class_key(name): label for label, name in enumerate(classes)}
        if len(self.labels) < len(classes):
            raise InputError("task.classes names a class twice. Letter case and leading zeros do not count.")
        self.classes, self._reported = len(classes), set[Path]()
        super().__init__(**kwargs)

    def model(self) -> nn.Module:
        return image_model(self.model_name, 3, self.size, self.classes)

    def _all_clients(self, *, training: bool) -> Mapping[str, Dataset]:
        train = subfolder(self.data, "train")
        if not train:
            raise InputError(f"{self.data} has no train/ folder. Put the pictures in train/CLIENT/CLASS/.")
        unread = [path for path in visible_entries(self.data) if path not in (train, subfolder(self.data, "test"))]
        clients: Mapping[str, Dataset]
        if self.partition:
            clients = self.partition.split(self._pictures(train, self.augment and training, unread))
        else:
            folders = {unicodedata.normalize("NFC", folder.name): folder for folder in _folders(train)}
            if twins := set(_folders(train)) - set(folders.values()):
                raise InputError(f"{min(twins)} is there twice, in two Unicode forms. Join the folders, or rename one.")
            if all(_class_key(name) in self.labels and not _folders(folder) for name, folder in folders.items()):
                raise InputError(f"{train} has no CLIENT/CLASS/ folders. To split CLASS/ folders, set task.partition.")
            unread += [path for path in visible_entries(train) if not path.is_dir()]
            clients = {name: self._pictures(one, self.augment and training, unread) for name, one in folders.items()}
        self._report(unread)
        return clients

    def _test_set(self) -> Dataset | None:
        test, unread = subfolder(self.data, "test"), list[Path]()
        pictures = self._pictures(test, False, unread) if test else None
        self._report(unread)
        return pictures

    def _report(self, unread: list[Path]) -> None:
        """The folders are listed anew for training, for validation and for held-out clients."""
        warn_of_unread([path for path in unread if path not in self._reported], _RULE)
        self._reported.update(unread)

    def _pictures(self, folder: Path, augment: bool, unread: list[Path]) -> "_Pictures":
        loose = [path for path in visible_entries(folder) if not path.is_dir()]
        if stray := next(filter(is_picture, loose), None):
            raise InputError(f"{stray} has no class. Move it into a folder named after its class.")
        unread += loose
        paths, targets = [], []
        for class_folder in _folders(folder):
            label = self.labels.get(_class_key(class_folder.name))
            if label is None:
                raise InputError(f"{class_folder} is not in task.classes. {suggest(class_folder.name, self.labels)}")
            found = _pictures_under(class_folder, unread)
            paths += found
            targets += [label] * len(found)
        if not paths:
            raise InputError(f"{folder} has no pictures in class folders. Every kind that Pillow opens is read.")
        return _Pictures(paths, targets, self.size, augment)


class _Pictures(Dataset):
    """Decodes a picture at each use, so that only the paths are in memory."""

    def __init__(self, paths: list[str], targets: list[int], size: int, augment: bool):
        self.paths, self.targets, self.size, self.augment = paths, targets, size, augment

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, row: int) -> tuple[Tensor, int]:
        image = pil_to_tensor(read_picture(self.paths[row], self.size))
        return scale(crop_and_flip(image) if self.augment else image), self.targets[row]


def _pictures_under(folder: Path, unread: list[Path]) -> list[str]:
    own: list[Path] = []
    for path in visible_entries(folder):
        if not path.is_dir():
            (own if is_picture(path) else unread).append(path)
    return [*map(str, own), *(path for inner in _folders(folder) for path in _pictures_under(inner, unread))]


def _folders(folder: Path) -> list[Path]:
    return [path for path in visible_entries(folder) if path.is_dir()]


def _class_key(name: str | int) -> str:
    text = unicodedata.normalize("NFC", unicodedata.normalize("NFD", str(name)).casefold())
    return str(int(text)) if text.isdecimal() else text
