"""What the built-in classifiers share: their loss and metrics, and the preparation of colour images."""

import math
from collections.abc import Mapping
from functools import cache
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from fedloom.errors import InputError
from fedloom.task import Metric, Task
from fedloom.tasks.class_metrics import BY_NAME, MAX_CLASSES, MetricName


def accuracy(output: Tensor, target: Tensor, model: nn.Module) -> Tensor:
    return (output.argmax(-1) == target).float().mean()


def brier(output: Tensor, target: Tensor, model: nn.Module) -> Tensor:
    """The squared error of the probabilities: of the positive class, or with more than two, summed over all."""
    classes = output.shape[-1]
    is_true = target[..., None] == torch.arange(classes, device=output.device)
    errors = (output.float().softmax(-1) - is_true.float()).square().sum(-1)
    return errors.mean() / (2 if classes == 2 else 1)


class Classifier(Task):
    """A subclass sets `classes`, their number, before it calls this constructor."""

    classes: int
    _metric_names: tuple[str, ...] = ()
    _class_weights: tuple[float, ...] = ()

    def __init__(
        self,
        metrics: list[MetricName] | None = None,
        class_weights: list[Annotated[float, Field(gt=0, le=1e9)]] | None = None,
    ):
        self._metric_names = tuple(name for name in metrics or () if name != "accuracy")
        self._class_weights = tuple(class_weights or ())
        if self._metric_names and self.classes > MAX_CLASSES:
            raise InputError(f"task.metrics is for at most {MAX_CLASSES} classes, not {self.classes}. Remove it.")
        if class_weights is not None and len(class_weights) != self.classes:
            raise InputError(
                f"task.class_weights has {len(class_weights)} numbers. Give one for each of the {self.classes} classes."
            )

    @property
    def _bounds_of_means(self) -> dict[str, float]:
        """Under DP-SGD, an example's loss counts up to that of a guess a twentieth as good as chance."""
        loss = math.log(20 * self.classes) * max(self._class_weights, default=1)
        return {"loss": loss, "brier": 1.0 if self.classes == 2 else 2.0}

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        if not self._class_weights:
            return super().loss(output, target)
        # torch's own mean divides by the batch's weights, which would undo them at a site that has one class.
        losses = nn.functional.cross_entropy(output, target, reduction="none")
        return (losses * _on_device(self._class_weights, target.device)[target]).mean()

    def metrics(self) -> Mapping[str, Metric]:
        known: dict[str, Metric] = {"accuracy": accuracy, "brier": brier, **BY_NAME}
        return {name: known[name] for name in ("accuracy", *self._metric_names)}


@cache
def _on_device(values: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=device)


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
