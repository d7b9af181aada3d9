"""What a batch's loss or metric is a mean over, so that the batches' means add up to that of all the data.

That is the task's `count`, unless a probe shows otherwise. The function may scale or shift its mean by a number.

| The function ends in | It is a mean over |
|---|---|
| `cross_entropy` or `nll_loss` | the labels that are not ignored, each at its class weight |
| `a.sum() / b.sum()` | `b.sum()` |
| a mean of a value for each example, each element of the target, or each that a mask picks | the values |

A task's own `count` replaces the last two rows for the loss. Metrics are means over the examples. But if the task has
its own `count`, or its loss has class weights, ignored labels or a mask, each metric is probed as the loss is.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from torch import Tensor

from fedloom.errors import InputError
from fedloom.evaluation.probe import Count, Finding, LabelCount, Probes, divides_by_class_weight, has_all_labels
from fedloom.task import Task, overrides

__all__ = ["Count", "Loss", "Measured", "divides_by_class_weight"]

log = logging.getLogger("fedloom")


@cache
def _warn_of_mixture(task: type) -> None:
    log.warning(
        "%s.loss() joins a cross-entropy that has class weights or ignored labels to other terms, so it is no single "
        "mean, and its value depends on the batch size. To avoid that, give the cross-entropy reduction='none' and "
        "take the mean over all labels. If it is one mean after all, define count(target) to say over what.",
        task.__name__,
    )


@cache
def _warn_of_unknown_mean(task: type) -> None:
    log.warning(
        "%s.loss() picks values by a mask, and fedloom cannot see what it is a mean over, so each batch counts by its "
        "examples. Define count(target) on the task, to say what the loss divides by.",
        task.__name__,
    )


def _check(loss: Any) -> None:
    if not isinstance(loss, Tensor):
        raise InputError(f"the task's loss() gave a {type(loss).__name__}. Return one tensor, and the rest as metrics.")
    if loss.numel() != 1:
        raise InputError(f"the task's loss() gave the shape {list(loss.shape)}. Return its mean.")


@dataclass(slots=True)
class Measured:
    """A batch's loss."""

    loss: Tensor
    #: What the loss is a mean over.
    over: Count
    #: The task's `count`.
    count: Count
    #: What a metric is a mean over, unless a probe shows otherwise.
    metrics_over: Count
    #: None if that holds for every metric.
    probes: Probes | None
    examples: int

    def mean(self, name: str, metric: Callable[..., Any], output: Any, target: Any, model: Any) -> tuple[Any, Count]:
        """A metric's value, and what it is a mean over."""
        if self.probes is None:
            return metric(output, target, model), self.metrics_over
        value, finding = self.probes.call(name, partial(metric, output, target, model), output, target, self.examples)
        if finding.over is None:
            return value, self.metrics_over
        if isinstance(finding.over, LabelCount):
            return value, finding.over.weight
        # A divisor may be clamped to 1 in a batch with nothing to count. An `if` would wait for a GPU.
        has_any = self.count != 0
        return value, finding.over * has_any


class Loss:
    """A task's loss. It remembers what its probes have found, so keep one for as long as the task stays as it is."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._has_own_count = overrides(task, "count")
        self._is_default = not (self._has_own_count or overrides(task, "loss"))
        self._probes = Probes()

    def __call__(self, output: Any, target: Any, examples: int) -> Measured:
        """`examples` is from the loader, since no target's shape can be trusted to show them."""
        task = self._task
        if self._is_default and has_all_labels(target, examples):  # the commonest case needs no probe
            return Measured(task.loss(output, target), examples, examples, examples, None, examples)
        loss, finding = self._probes.call("loss", partial(task.loss, output, target), output, target, examples)
        _check(loss)
        count: Count = task.count(target) if self._has_own_count else examples
        over = finding.over
        metrics_over = count
        if isinstance(over, LabelCount):
            is_plain = over.even and bool(over.kept == examples)
            if over.has_class_weights and self._has_own_count:  # that count may be of the weights too
                metrics_over = over.kept
            over = over.weight
        elif over is None:
            self._warn_if_unsure(finding, loss)
            over = count
            is_plain = True
        elif self._has_own_count:
            over = count
            is_plain = False
        else:
            is_plain = isinstance(over, int) and not finding.masks
        probes = None if is_plain and not self._has_own_count else self._probes
        return Measured(loss, over, count, metrics_over, probes, examples)

    def _warn_if_unsure(self, finding: Finding, loss: Tensor) -> None:
        if any(labels.has_class_weights or (loss.is_cpu and not labels.even) for labels in finding.labels):
            _warn_of_mixture(type(self._task))
        elif finding.masks and not self._has_own_count:
            _warn_of_unknown_mean(type(self._task))
