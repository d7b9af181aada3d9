"""One's own pictures, with a folder for each class."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from PIL import Image, ImageOps
from pydantic import Field
from torch import Tensor, nn
from torch.utils.data import Dataset
from torchvision.transforms.functional import pil_to_tensor

from fedloom.config.components import ParentKeys
from fedloom.datasets.folders import subfolder, visible_entries
from fedloom.datasets.partition import Partition
from fedloom.errors import InputError, suggest
from fedloom.tasks.classifier import crop_and_flip, scale
from fedloom.tasks.models import ImageModel, image_model
from fedloom.tasks.splits import SplitClassifier

_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")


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
        self.classes = len(classes)
        super().__init__(**kwargs)

    def model(self) -> nn.Module:
        return image_model(self.model_name, 3, self.size, self.classes)

    def _all_clients(self, *, training: bool) -> Mapping[str, Dataset]:
        train = subfolder(self.data, "train")
        if not train:
            raise InputError(f"{self.data} has no train/ folder. Put the pictures in train/CLIENT/CLASS/.")
        if self.partition:
            return self.partition.split(self._pictures(train, self.augment and training))
        clients = _folders(train)
        if all(_class_key(client.name) in self.labels and not _folders(client) for client in clients):
            raise InputError(f"{train} has no CLIENT/CLASS/ folders. To split CLASS/ folders, set task.partition.")
        return {client.name: self._pictures(client, self.augment and training) for client in clients}

    def _test_set(self) -> Dataset | None:
        test = subfolder(self.data, "test")
        return self._pictures(test, augment=False) if test else None

    def _pictures(self, folder: Path, augment: bool) -> "_Pictures":
        if stray := next(filter(_is_picture, visible_entries(folder)), None):
            raise InputError(f"{stray} has no class. Move it into a folder named after its class.")
        paths, targets = [], []
        for class_folder in _folders(folder):
            label = self.labels.get(_class_key(class_folder.name))
            if label is None:
                raise InputError(f"{class_folder} is not in task.classes. {suggest(class_folder.name, self.labels)}")
            found = _pictures_under(class_folder)
            paths += found
            targets += [label] * len(found)
        if not paths:
            raise InputError(f"{folder} has no pictures in class folders. These are read: {' '.join(_SUFFIXES)}")
        return _Pictures(paths, targets, self.size, augment)


class _Pictures(Dataset):
    """Decodes a picture at each use, so that only the paths are in memory."""

    def __init__(self, paths: list[str], targets: list[int], size: int, augment: bool):
        self.paths, self.targets, self.size, self.augment = paths, targets, size, augment

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, row: int) -> tuple[Tensor, int]:
        image = _decode(self.paths[row], self.size)
        return scale(crop_and_flip(image) if self.augment else image), self.targets[row]


def _decode(path: str, size: int) -> Tensor:
    try:
        with Image.open(path, formats=["BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP"]) as file:
            file.draft("RGB", (size, size))  # A large JPEG decodes several times faster at a smaller scale.
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip to white.
                image = image.convert("I").point(lambda value: value / 257)
            return pil_to_tensor(ImageOps.fit(image.convert("RGB"), (size, size), Image.Resampling.BILINEAR))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} cannot be read as a picture ({error}). Replace or remove it.") from None


def _pictures_under(folder: Path) -> list[str]:
    own = [str(path) for path in visible_entries(folder) if _is_picture(path)]
    return own + [path for inner in _folders(folder) for path in _pictures_under(inner)]


def _is_picture(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and not path.is_dir()


def _folders(folder: Path) -> list[Path]:
    return [path for path in visible_entries(folder) if path.is_dir()]


def _class_key(name: str | int) -> str:
    text = str(name).casefold()
    return str(int(text)) if text.isdecimal() else text
