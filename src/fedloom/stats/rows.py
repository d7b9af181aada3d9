"""The labels and the columns of a task's examples, where they can be had without decoding any.

So the classes of a user's task are counted only if its labels are whole numbers from 0 to 999, and are at hand: in a
`TensorDataset` of two tensors, a list of pairs, or an attribute `targets`, as in torchvision. A `Subset` or a
`ConcatDataset` of those works too.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor, int64
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from fedloom.stats.sums import MAX_CLASSES
from fedloom.task import Task
from fedloom.tasks.classifier import Classifier
from fedloom.tasks.image_folder import ImageFolder
from fedloom.tasks.tabular import Csv


@dataclass(frozen=True)
class Outline:
    """What a task's keys say of its data, and so what the master knows too."""

    #: The classes' names. None if there are no classes, and empty if only the labels tell how many.
    classes: Sequence[str] | None = ()
    #: In the order of the model's input, each with the names of its categories if it has any.
    columns: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @property
    def class_limit(self) -> int:
        """Every class's code is below this."""
        if self.classes is None:
            return 0
        return len(self.classes) or MAX_CLASSES


@dataclass(frozen=True)
class Rows:
    examples: int
    labels: np.ndarray | None = None
    #: A row for each of the outline's columns, with numbers or the codes of categories, and NaN for a gap.
    cells: np.ndarray | None = None

    def only(self, indices: np.ndarray) -> "Rows":
        labels = None if self.labels is None else self.labels[indices]
        return Rows(len(indices), labels, None if self.cells is None else self.cells[:, indices])


def outline_of(task: Task) -> Outline:
    if isinstance(task, Csv) and not task.makes_its_own_data:
        names = task.levels
        columns = {column.name: names.get(column.name, ()) for column in task.schema.features}
        if classes := names.get(task.schema.target.name):
            return Outline(classes, columns)
        return Outline(None, columns | {task.schema.target.name: ()})
    if isinstance(task, ImageFolder):
        return Outline(list(task.labels))
    if isinstance(task, Classifier):
        return Outline([str(code) for code in range(task.classes)])
    return Outline()


def rows_of(dataset: Any, outline: Outline) -> Rows:
    labels = None if outline.classes is None else _labels(dataset, np.arange(len(dataset)))
    # A task that names its classes gives a label below 0 only to an example that a site could not read.
    if labels is not None and not outline.classes and not ((labels >= 0) & (labels < outline.class_limit)).all():
        labels = None
    return Rows(len(dataset), labels, _cells(dataset, outline) if outline.columns else None)


def joined(parts: Iterable[Rows]) -> Rows:
    parts = list(parts)
    labels = [part.labels for part in parts if part.labels is not None]
    cells = [part.cells for part in parts if part.cells is not None]
    return Rows(
        sum(part.examples for part in parts),
        np.concatenate(labels) if len(labels) == len(parts) else None,
        np.concatenate(cells, axis=1) if cells else None,
    )


def _cells(dataset: TensorDataset, outline: Outline) -> np.ndarray:
    inputs, targets = (tensor.numpy() for tensor in dataset.tensors)
    cells = []
    at = 0
    for categories in outline.columns.values():
        if categories:
            one_hot = inputs[:, at : at + len(categories)]
            cells.append(np.where(one_hot.any(1), one_hot.argmax(1), np.nan))
            at += len(categories)
        elif at < inputs.shape[1]:
            cells.append(inputs[:, at])
            at += 1
        else:  # a numeric target is the last column
            cells.append(targets)
    return np.array(cells, np.float32)


def _labels(dataset: Any, rows: np.ndarray) -> np.ndarray | None:
    """Types must match exactly, since a subclass may change a label on its way out."""
    if not len(rows):
        return rows
    if type(dataset) is Subset:
        return _labels(dataset.dataset, np.asarray(dataset.indices, np.int64)[rows])
    if type(dataset) is ConcatDataset:
        owners = np.searchsorted(dataset.cumulative_sizes, rows, "right")
        starts = [0, *dataset.cumulative_sizes]
        parts = [_labels(dataset.datasets[at], rows[owners == at] - starts[at]) for at in np.unique(owners)]
        found = [part for part in parts if part is not None]
        return np.concatenate(found) if len(found) == len(parts) else None
    if type(dataset) is list:
        pairs = all(isinstance(dataset[row], tuple | list) and len(dataset[row]) == 2 for row in rows)
        return _whole([dataset[row][1] for row in rows]) if pairs else None
    targets = _targets(dataset)
    if isinstance(targets, list) and len(targets) == len(dataset):
        return _whole([targets[row] for row in rows])
    if isinstance(targets, Tensor | np.ndarray) and targets.shape == (len(dataset),):
        if isinstance(targets, Tensor) and targets.dtype == int64:  # with no look at each label
            return targets[rows].cpu().numpy()
        return _whole(targets[rows].tolist())
    return None


def _targets(dataset: Any) -> Any:
    if type(dataset) is TensorDataset:
        return dataset.tensors[1] if len(dataset.tensors) == 2 else None
    if getattr(dataset, "target_transform", None) is not None:
        return None
    return getattr(dataset, "targets", None)  # as in torchvision


def _whole(labels: list[Any]) -> np.ndarray | None:
    """The labels as an array, if all are whole numbers."""
    labels = [one.item() if isinstance(one, Tensor | np.generic) and not one.ndim else one for one in labels]
    return np.array(labels, np.int64) if all(isinstance(one, int) and abs(one) < 2**63 for one in labels) else None
