"""The labels and the columns of a task's examples, where they can be had without decoding any."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from fedloom.stats.sums import MAX_CLASSES
from fedloom.task import Task
from fedloom.tasks.classifier import Classifier
from fedloom.tasks.image_folder import ImageFolder
from fedloom.tasks.tabular import Csv


@dataclass(frozen=True)
class Outline:
    """What a task's keys say of its data, and so what the master knows too."""

    #: Their names. None if there are no classes, and empty if only the labels tell how many.
    classes: Sequence[str] | None = ()
    #: In the order of the model's input, each with the names of its categories if it has any.
    columns: Mapping[str, Sequence[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Rows:
    examples: int
    labels: np.ndarray | None = None
    #: A row for each of the outline's columns, with numbers or the codes of categories, and NaN for a gap.
    cells: np.ndarray | None = None


def outline_of(task: Task) -> Outline:
    # A subclass that makes its own data sets may lay them out in any way.
    if isinstance(task, Csv) and all(getattr(type(task), name) is getattr(Csv, name) for name in _MAKERS):
        names = {column: _names(values) for column, values in task.description["categories"].items()}
        columns = {column.name: names.get(column.name, ()) for column in task.schema.features}
        target, classes = task.schema.target.name, task.description["classes"]
        return Outline(_names(classes), columns) if classes else Outline(None, columns | {target: ()})
    if isinstance(task, ImageFolder):
        return Outline(list(task.labels))
    return Outline([str(code) for code in range(task.classes)] if isinstance(task, Classifier) else ())


_MAKERS = ("clients", "validation_data")


def _names(values: Iterable[Any]) -> list[str]:
    return [" | ".join(map(str, value)) if isinstance(value, list) else str(value) for value in values]


def rows_of(dataset: Any, outline: Outline) -> Rows:
    labels = None if outline.classes is None else _labels(dataset, np.arange(len(dataset)))
    if labels is not None and not ((labels >= 0) & (labels < (len(outline.classes or ()) or MAX_CLASSES))).all():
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
    x, y = (tensor.numpy() for tensor in dataset.tensors)
    cells, at = [], 0
    for categories in outline.columns.values():
        if categories:
            hot = x[:, at : at + len(categories)]
            cells.append(np.where(hot.any(1), hot.argmax(1), np.nan))
        else:
            cells.append(x[:, at] if at < x.shape[1] else y)
        at += len(categories) or 1
    return np.array(cells, np.float32)


def _labels(dataset: Any, rows: np.ndarray) -> np.ndarray | None:
    """Types must match exactly, since a subclass may change a label on its way out."""
    if not len(rows):
        return rows
    if type(dataset) is Subset:
        return _labels(dataset.dataset, np.asarray(dataset.indices, np.int64)[rows])
    if type(dataset) is ConcatDataset:
        owners, starts = np.searchsorted(dataset.cumulative_sizes, rows, "right"), [0, *dataset.cumulative_sizes]
        parts = [_labels(dataset.datasets[at], rows[owners == at] - starts[at]) for at in np.unique(owners)]
        found = [part for part in parts if part is not None]
        return np.concatenate(found) if len(found) == len(parts) else None
    if type(dataset) is list:
        pairs = all(isinstance(dataset[row], tuple | list) and len(dataset[row]) == 2 for row in rows)
        return _whole([dataset[row][1] for row in rows]) if pairs else None
    if type(dataset) is TensorDataset:
        targets = dataset.tensors[1] if len(dataset.tensors) == 2 else None
    else:  # torchvision's way
        targets = getattr(dataset, "targets", None) if getattr(dataset, "target_transform", None) is None else None
    if isinstance(targets, list) and len(targets) == len(dataset):
        return _whole([targets[row] for row in rows])
    if isinstance(targets, Tensor | np.ndarray) and targets.shape == (len(dataset),):
        return _whole(targets[rows].tolist())
    return None


def _whole(labels: list[Any]) -> np.ndarray | None:
    labels = [one.item() if isinstance(one, Tensor | np.generic) and not one.ndim else one for one in labels]
    return np.array(labels, np.int64) if all(isinstance(one, int) and abs(one) < 2**63 for one in labels) else None
