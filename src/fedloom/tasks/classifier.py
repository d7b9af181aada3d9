"""What the built-in classifiers share: their metrics, and the preparation of colour images."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fedloom.task import Metric, Task


def accuracy(output: Tensor, target: Tensor, model: nn.Module) -> Tensor:
    return (output.argmax(-1) == target).float().mean()


class Classifier(Task):
    def metrics(self) -> Mapping[str, Metric]:
        return {"accuracy": accuracy}


def crop_and_flip(image: Tensor) -> Tensor:
    """Shift a square image by up to an eighth of its side, filling with black, and mirror half of them."""
    side = image.shape[-1]
    margin = side // 8
    top, left = torch.randint(2 * margin + 1, (2,)).tolist()
    image = nn.functional.pad(image, [margin] * 4)[:, top : top + side, left : left + side]
    return image.flip(-1) if torch.rand(()) < 0.5 else image


def scale(image: Tensor) -> Tensor:
    """0..255 to -2..2, which gives photographs about unit variance, with no statistics of anyone's data."""
    return image / 63.75 - 2
