"""Figures on held-out data under DP-SGD: what each example may add to them, and their noise.

All of a client's figures are one Gaussian release. Each is a sum to which an example adds a vector of norm at most 1,
and each has a share of the release.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fedloom.evaluation.metrics import Totals
from fedloom.model.noise import add_noise, key_for
from fedloom.model.tensors import Tensors
from fedloom.task import Task

#: An example's value is clipped to between 0 and this, unless a built-in task knows a better bound.
_BOUNDS = {"loss": 16.0, "accuracy": 1.0, "reward_accuracy": 1.0}
#: A table of counts has many cells, and so gets the share of this many means.
_SHARE_OF_A_TABLE = 4
#: Neighbouring bins are joined in pairs, at most twice, while a bin holds fewer deviations of the noise than this.
_CLEAR_OF_NOISE = 8
_MOST_JOINED = 4


def bounds_of_means(task: Task, metrics: Mapping[str, Any]) -> dict[str, float]:
    """The means that may leave a site, each with the most that an example counts for."""
    bounds = _BOUNDS | getattr(task, "_bounds_of_means", {})
    means = ["loss", *(name for name, metric in metrics.items() if not hasattr(metric, "stats"))]
    return {name: bounds[name] for name in means if name in bounds}


def unbounded(task: Task, metrics: Mapping[str, Any]) -> list[str]:
    """The metrics that are left out, since nothing bounds what one example adds to them."""
    means = bounds_of_means(task, metrics)
    return [name for name, metric in metrics.items() if name not in means and not hasattr(metric, "bounded_counts")]


def in_range(values: Mapping[str, float], task: Task, metrics: Mapping[str, Any]) -> dict[str, float]:
    """Noise can take a figure past the ends of its range. Figures from counts lie between 0 and 1."""
    bounds = bounds_of_means(task, metrics)
    return {name: min(max(value, 0.0), bounds.get(name, 1.0)) for name, value in values.items()}


class BoundedFigures:
    def __init__(self, task: Task, metrics: Mapping[str, Any], model: nn.Module) -> None:
        self._task = task
        self._metrics = metrics
        self._model = model
        self._bounds = bounds_of_means(task, metrics)
        #: By metric, the name of the table that it is computed from. Some metrics share one.
        self._table_of = {name: one.table for name, one in metrics.items() if hasattr(one, "bounded_counts")}
        self._tables = {table: metrics[name] for name, table in self._table_of.items()}

    def add(self, sums: Tensors, output: Any, target: Any, weights: Tensor) -> None:
        """Add a batch, with a weight for each example. Several examples must be the rows of two tensors."""
        rows = {}
        for name, bound in self._bounds.items():
            values = self._of_each(self._mean(name), output, target, len(weights))
            # Centred on 0, a mean needs half the noise. A value that is no number adds nothing.
            rows[name] = (2 * values / bound - 1).clamp(-1, 1).nan_to_num(0)[:, None]
        for table, metric in self._tables.items():
            rows[table] = metric.bounded_counts(output, target).cpu().double()
        for name, parts in rows.items():
            # A batch of one may have several targets, as a sentence has.
            parts = parts if len(parts) == len(weights) else parts.mean(0, keepdim=True)
            norms = parts.flatten(1).norm(dim=1).clamp(min=1)
            sums[name] = torch.tensordot(weights / norms, parts, dims=1) + sums.get(name, 0)

    def _mean(self, name: str) -> Callable[[Any, Any], Any]:
        if name == "loss":
            return self._task.loss
        return lambda output, target: self._metrics[name](output, target, self._model)

    @staticmethod
    def _of_each(mean: Callable[[Any, Any], Any], output: Any, target: Any, examples: int) -> Tensor:
        if examples == 1:
            return torch.tensor([float(mean(output, target))], dtype=torch.float64)
        return torch.vmap(mean)(output[:, None], target[:, None]).cpu().double()

    def with_noise(self, sums: Tensors, examples: int, noise: float, key: bytes) -> Totals:
        """Together, the totals cost as much as one sum with this `noise`."""
        shares = dict.fromkeys(self._bounds, 1) | dict.fromkeys(self._tables, _SHARE_OF_A_TABLE)
        noisy = {}
        for name, share in shares.items():
            deviation = noise * math.sqrt(sum(shares.values()) / share)
            joined = 1
            if name in self._tables and self._tables[name].has_bins:
                joined = _bins_to_join(sums[name].shape[-1], examples, deviation)
            coarse = sums[name].unflatten(-1, (-1, joined)).sum(-1).contiguous()
            add_noise(coarse.view(-1), deviation, key_for(key, name))
            noisy[name] = coarse.repeat_interleave(joined, -1) / joined  # so that all sites' tables have one shape

        totals = Totals(count=float(examples))
        for name, bound in self._bounds.items():
            totals.sums[name] = (float(noisy[name]) + examples) * bound / 2
            totals.counts[name] = float(examples)
        totals.stats = {name: noisy[table] for name, table in self._table_of.items()}
        return totals


def _bins_to_join(bins: int, examples: int, deviation: float) -> int:
    joined = 1
    while joined < _MOST_JOINED and examples * joined / bins < _CLEAR_OF_NOISE * deviation:
        joined *= 2
    return joined
