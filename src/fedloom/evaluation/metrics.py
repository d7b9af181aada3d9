"""Metrics as sums and counts, so that a short batch or a small client counts for what it is."""

import inspect
import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedloom.errors import InputError
from fedloom.evaluation.counting import plain_counting
from fedloom.evaluation.curves import Curve
from fedloom.evaluation.direction import lower_is_better
from fedloom.evaluation.means import Count, Measured
from fedloom.model.tensors import Tensors
from fedloom.task import Metric, Task, is_built_in

CONFUSION = "__confusion__"
# A site may merge the small cells of a metric's counts before they leave. It then adds sums under these prefixes,
# from which the master estimates the figure that the exact counts would have given.
#: The site's figure from its exact counts.
_OWN = "__own__"
#: The same, from a site that has sent no counts at all.
_WITHHELD = "__withheld__"
#: What the merging has taken from the site's figure.
_LOST = "__lost__"
#: The examples whose counts a site has merged or withheld, so that a curve from those is an estimate.
_CHANGED = "__changed__"
_MAX_CLASSES = 256
_FLUSH_EVERY = 256  # batches held as tensors before they are added up
_MAX_HELD_STATS = 1 << 21  # values, since a histogram for each of so many batches would fill the memory


def metrics_of(task: Task) -> dict[str, Metric]:
    metrics = {name: _adapted(name, metric) for name, metric in dict(task.metrics()).items()}
    if "loss" in metrics:
        raise InputError("the metric name 'loss' is reserved for the task's loss. Give yours another name.")
    for name, metric in metrics.items():
        if not isinstance(name, str) or not (_is_summed(metric) or callable(metric)):
            raise InputError(f"the metric {name!r} must be a function, or have stats() and compute()")
        if not _is_summed(metric) and not _takes_three(metric):
            raise InputError(
                f"the metric '{name}' must take (output, target, model). "
                "Wrap it, as in lambda output, target, model: f(output, target)."
            )
    return metrics


def _adapted(name: str, metric: Any) -> Any:
    library = sys.modules.get("torchmetrics")  # A task that uses it has imported it.
    if library is None or not isinstance(metric, library.Metric) or _is_summed(metric):
        return metric
    from fedloom.evaluation.from_torchmetrics import FromTorchmetrics

    return FromTorchmetrics(name, metric)


def _takes_three(function: Any) -> bool:
    try:
        inspect.signature(function.forward if isinstance(function, nn.Module) else function).bind(1, 2, 3)
    except (TypeError, ValueError) as error:
        return isinstance(error, ValueError)  # a function written in C has no signature to check
    return True


def _number(name: str, value: Any) -> Tensor | float:
    if isinstance(value, Tensor) and value.numel() == 1:
        return value
    if isinstance(value, np.ndarray) and value.size == 1:
        return value.item()
    if isinstance(value, Tensor | np.ndarray):
        raise InputError(
            f"the metric '{name}' gave the shape {list(value.shape)}. Return its mean, or give each value a metric."
        )
    if not hasattr(value, "__float__"):
        raise InputError(
            f"the metric '{name}' gave a {type(value).__name__}. Return one number, "
            "and give each further value a name of its own in metrics()."
        )
    return float(value)


def _stats(name: str, value: Any) -> Tensor:
    try:
        return torch.as_tensor(value).detach()
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            f"the metric '{name}' gave a {type(value).__name__} from stats(). Return one tensor, as torch.stack makes."
        ) from None


def _is_summed(metric: Any) -> bool:
    return hasattr(metric, "stats") and hasattr(metric, "compute")


@dataclass
class Totals:
    count: float = 0.0
    sums: dict[str, float] = field(default_factory=dict)
    stats: Tensors = field(default_factory=dict)
    #: What each of `sums` is a sum over.
    counts: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of_nothing(cls, metrics: Mapping[str, Any]) -> "Totals":
        """Zeros for the loss, and for each metric that is a mean."""
        names = ["loss", *(name for name, metric in metrics.items() if not _is_summed(metric))]
        return cls(sums=dict.fromkeys(names, 0.0), counts=dict.fromkeys(names, 0.0))

    def add(self, other: "Totals") -> None:
        self.count += other.count
        for name, value in other.sums.items():
            self._add_sum(name, value, other.counts[name])
        for name, tensor in other.stats.items():
            self._add_stats(name, tensor)

    def add_confusion(self, output: Any, target: Any) -> None:
        if (counts := _confusion(output, target)) is not None:
            self._add_stats(CONFUSION, counts)

    def note_merged(self, name: str, exact: float, merged: float | None) -> None:
        """At a site: the metric's figure from its exact counts, and from those that leave, if any do."""
        if not math.isfinite(exact):  # as at a site with one class, or for a curve
            self._add_sum(_CHANGED + name, 0.0, self.count)
            return
        if exact == merged:
            return
        self._add_sum(_OWN + name, exact * self.count, self.count)
        if merged is None:
            self._add_sum(_WITHHELD + name, exact * self.count, self.count)
        elif math.isfinite(merged):
            self._add_sum(_LOST + name, (exact - merged) * self.count, self.count)

    def _add_sum(self, name: str, value: float, count: float) -> None:
        self.sums[name] = self.sums.get(name, 0.0) + value
        self.counts[name] = self.counts.get(name, 0.0) + count

    def _add_stats(self, name: str, tensor: Tensor) -> None:
        if name not in self.stats:
            self.stats[name] = tensor
        elif self.stats[name].shape == tensor.shape:
            self.stats[name] = self.stats[name] + tensor
        elif name == CONFUSION:  # outputs of varying width are no classes
            self.stats[name] = torch.empty(0)
        else:
            raise InputError(f"the metric '{name}' gave stats() of different shapes, which cannot be added")

    def values(self, metrics: Mapping[str, Any]) -> dict[str, float]:
        if not self.count:
            return {}
        # A task's own loop may report names that are not among its metrics.
        reported = [name for name in sorted(self.sums) if not name.startswith((_OWN, _WITHHELD, _LOST, _CHANGED))]
        names = ("loss", *metrics, *reported)
        values = {name: self.sums[name] / self.counts[name] for name in names if self.counts.get(name)}
        for name in metrics:
            if name in self.stats and _is_summed(metrics[name]):
                value = metrics[name].compute(self.stats[name])
                if isinstance(value, Curve):
                    continue
                values[name] = float(_number(name, value))
            if self.is_estimate(name):
                values[name] = self._estimate(name, values.get(name, math.nan))
        return values

    def curves(self, metrics: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        """As JSON data: the metrics that are curves, and the curves that a built-in metric's counts give."""
        found = {}
        for name, metric in metrics.items():
            if not (self.count and name in self.stats and _is_summed(metric)):
                continue
            stats = self.stats[name]
            brings_curves = is_built_in(type(metric)) and hasattr(metric, "curves")
            given = metric.curves(stats) if brings_curves else {name: metric.compute(stats)}
            estimate = self.is_estimate(name) or bool(self.counts.get(_CHANGED + name))
            for title, curve in given.items():
                if isinstance(curve, Curve):
                    found[title] = curve.plain(title) | {"estimate": estimate}
        return found

    def is_estimate(self, name: str) -> bool:
        return bool(self.counts.get(_OWN + name))

    def _estimate(self, name: str, pooled: float) -> float:
        """`pooled` is the figure of the counts that the sites have sent."""
        sent = self.count - self.counts.get(_WITHHELD + name, 0.0)
        if not (math.isfinite(pooled) and sent > 0):
            return self.sums[_OWN + name] / self.counts[_OWN + name]
        if lost := self.sums.get(_LOST + name):  # only built-in metrics are merged, and they lie between 0 and 1
            pooled = min(max(pooled + lost / sent, 0.0), 1.0)
        return (pooled * sent + self.sums.get(_WITHHELD + name, 0.0)) / self.count


def _floats(items: Sequence[Any]) -> list[float]:
    """Waits for a GPU once, and not for each item."""
    on_gpu = len(items) > 1 and all(isinstance(item, Tensor) and not item.is_cpu for item in items)
    if on_gpu and len({item.device for item in items}) == 1:
        return torch.stack([item.reshape(()) for item in items]).tolist()
    return [float(item) for item in items]


def _confusion(output: Any, target: Any) -> Tensor | None:
    """Counts by true class (rows) and predicted class, if these are a classifier's scores and labels."""
    if not (isinstance(output, Tensor) and isinstance(target, Tensor) and target.dtype == torch.int64):
        return None
    if output.ndim != 2 or target.shape != output.shape[:1] or not 2 <= output.shape[1] <= _MAX_CLASSES:
        return None
    classes = output.shape[1]
    true = target.cpu()
    predicted = output.argmax(1).cpu()
    is_class = (true >= 0) & (true < classes)
    cells = (true * classes + predicted)[is_class]
    return torch.bincount(cells, minlength=classes**2).view(classes, classes)


@dataclass
class Reading:
    """One batch's results, still on the device."""

    count: Count
    #: Each mean, with what it is a mean over.
    means: dict[str, tuple[Any, Count]]
    stats: Tensors

    def add_rows(self, totals: Sequence[Totals]) -> None:
        """For a reading of several clients, whose tensors have a row for each: add the means to each one's totals."""

        def rows(item: Any) -> list[float]:
            return item.flatten().tolist() if isinstance(item, Tensor) else [item] * len(totals)

        for own, count in zip(totals, rows(self.count), strict=True):
            own.count += count
        for name, (value, over) in self.means.items():
            for own, mean, count in zip(totals, rows(value), rows(over), strict=True):
                own._add_sum(name, mean * count if count else 0.0, count)


class Meter:
    """Adds up batches without waiting for the device at each one."""

    def __init__(self, metrics: Mapping[str, Any], confusion: bool = False) -> None:
        self._means = {name: metric for name, metric in metrics.items() if not _is_summed(metric)}
        self._summed = {name: metric for name, metric in metrics.items() if _is_summed(metric)}
        self._confusion = confusion
        self.has_stats = bool(self._summed)
        self._pending: list[Reading] = []
        #: How many values the stats of the pending readings hold.
        self._held = 0
        self._totals = Totals()

    def read(self, model: nn.Module, output: Any, target: Any, measured: Measured) -> Reading:
        reading = Reading(measured.count, {"loss": (measured.loss.detach(), measured.over)}, {})
        with torch.set_grad_enabled(False), plain_counting():  # quicker than no_grad
            for name, function in self._means.items():
                value, over = measured.mean(name, function, output, target, model)
                reading.means[name] = _number(name, value), over
            for name, metric in self._summed.items():
                reading.stats[name] = _stats(name, metric.stats(output, target))
            counts = _confusion(output, target) if self._confusion else None
            if counts is not None:
                reading.stats[CONFUSION] = counts
        return reading

    def add(self, reading: Reading) -> None:
        self._pending.append(reading)
        if len(self._pending) >= _FLUSH_EVERY:
            self._flush(self._totals)
            self._pending = []
            self._held = 0
        elif reading.stats:
            self._held += sum(stats.numel() for stats in reading.stats.values())
            if self._held > _MAX_HELD_STATS:  # The means stay, so that their sums keep their rounding.
                self._flush_stats(self._totals)
                self._pending = [replace(held, stats={}) for held in self._pending]
                self._held = 0

    def _flush(self, totals: Totals) -> None:
        totals.count += sum(_floats([reading.count for reading in self._pending]))
        for name in ("loss", *self._means):
            means = [reading.means[name] for reading in self._pending]
            values = _floats([value for value, _ in means])
            counts = _floats([over for _, over in means])
            # A mean over nothing is NaN, and must not spread.
            weighted = (value * count for value, count in zip(values, counts, strict=True) if count)
            totals._add_sum(name, sum(weighted), sum(counts))
        self._flush_stats(totals)

    def _flush_stats(self, totals: Totals) -> None:
        for reading in self._pending:
            for name, stats in reading.stats.items():
                totals._add_stats(name, stats.cpu().double() if stats.is_floating_point() else stats.cpu().long())

    def totals(self) -> Totals:
        """The sums so far. Asking changes nothing, so a progress report cannot change their rounding."""
        totals = Totals()
        totals.add(self._totals)
        if self._pending:
            self._flush(totals)
        return totals


def spread(by_client: Mapping[str, Mapping[str, float]]) -> dict[str, dict[str, float]]:
    """Each metric's unweighted mean over clients, and its mean over the worst tenth of them."""
    columns: dict[str, list[float]] = {}
    for values in by_client.values():
        for name, value in values.items():
            if math.isfinite(value):
                columns.setdefault(name, []).append(value)
    result = {}
    for name, column in columns.items():
        worst = sorted(column, reverse=lower_is_better(name))[: math.ceil(len(column) / 10)]
        result[name] = {"mean": sum(column) / len(column), "worst_tenth": sum(worst) / len(worst)}
    return result
