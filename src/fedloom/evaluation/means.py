"""What a batch's loss or metric is a mean over, so that the batches' means add up to that of all the data.

That is the task's `count`, unless the function shows otherwise: cross-entropy divides by the class weights of the
labels that it does not ignore, while an accuracy beside it divides by the examples.
"""

import inspect
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedloom.errors import InputError
from fedloom.model.torch_private import behind
from fedloom.task import Task, overrides

Count = int | float | Tensor

log = logging.getLogger("fedloom")


def _methods(names: str) -> set[Any]:
    return {getattr(owner, name) for name in names.split() for owner in (Tensor, torch) if hasattr(owner, name)}


_ON_LABELS = {
    loss: list(inspect.signature(loss).parameters) for loss in (functional.cross_entropy, functional.nll_loss)
}
_ELEMENTWISE = "mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits"
_MEAN = _methods("mean") | {getattr(functional, name) for name in _ELEMENTWISE.split()}
_SUM = _methods("sum count_nonzero")
_DIVIDE, _SELECT = _methods("div true_divide __truediv__"), _methods("__getitem__ masked_select")
_SCALE = _methods("float double to item __float__ detach cpu neg mul __mul__ __rmul__")
_SHIFT = _methods("add __add__ __radd__ sub __sub__ __rsub__")
_FLOOR = _methods("clamp clamp_min")
_SUMMED = object()


class _Labels(NamedTuple):
    """Of one cross-entropy."""

    target: Tensor
    ignore_index: int
    kept: Count
    weight: Count
    weighted: bool
    #: Known to have neither class weights nor an ignored label. On a GPU, finding out would mean waiting for it.
    even: bool


def _readable(tensor: Tensor) -> bool:
    """Whether its values are at hand: neither on a GPU, nor those of several clients under vmap."""
    return tensor.is_cpu and behind(tensor) is tensor


def _labels(target: Tensor, weight: Tensor | None = None, ignore_index: int = -100) -> _Labels:
    keep = target != ignore_index
    kept: Count
    if _readable(target):
        kept = int(keep.sum())
    else:
        kept = target.numel() if target.is_cpu and behind(keep).all() else keep.sum()
    if weight is None:
        return _Labels(target, ignore_index, kept, kept, False, isinstance(kept, int) and kept == target.numel())
    exact = weight.detach().to(torch.promote_types(weight.dtype, torch.float32))
    return _Labels(target, ignore_index, kept, (exact[target.long() * keep] * keep).sum(), True, False)


def _on_labels(function: Any, input: Tensor, target: Tensor, **options: Any) -> tuple[Tensor, _Labels | None]:
    """Calls cross-entropy or its like. Where torch gives NaN for a batch with no label that counts, this gives zero."""
    loss = function(input, target, **options)
    if target.is_floating_point() or options.get("reduction", "mean") != "mean" or loss.ndim:
        return loss, None
    labels = _labels(target, options.get("weight"), options.get("ignore_index", -100))
    if not (isinstance(labels.weight, int) or _readable(target)):
        return torch.where(labels.weight != 0, loss, 0), labels  # type: ignore[arg-type]
    return (loss if labels.weight else function(input, target, **options | {"reduction": "sum"})), labels


class _Watch(TorchFunctionMode):
    """Follows the means that a function takes, through scaling and shifting, to its result."""

    def __init__(self, target: Any, examples: int) -> None:
        self._target, self._examples = target, examples
        self.labels: list[_Labels] = []
        #: The lengths of what masks have picked out.
        self.selected: set[int] = set()
        self._same_labels: dict[object, tuple[object, _Labels]] = {}
        #: By id: a value, kept so that its id stays its own, and what it is a mean over, or `_SUMMED`.
        self._known: dict[int, tuple[Any, Any]] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        if function in _ON_LABELS:
            result, over = self._cross_entropy(function, dict(zip(_ON_LABELS[function], args, strict=False)) | kwargs)
        else:
            result = function(*args, **kwargs)
            over = None
            if args and isinstance(result, Tensor | float) and kwargs.get("reduction", "mean") == "mean":
                over = self._follow(function, args, result)
        if over is not None:
            self._known[id(result)] = result, over
        else:
            self._known.pop(id(result), None)  # changed in place
        return result

    def _cross_entropy(self, function: Any, arguments: dict[str, Any]) -> tuple[Tensor, _Labels | None]:
        loss, labels = _on_labels(function, **arguments)
        if labels:
            self.labels.append(labels)
            # Several heads on the same labels are one mean.
            key = id(arguments["target"]), id(arguments.get("weight")), arguments.get("ignore_index")
            labels = self._same_labels.setdefault(key, (arguments, labels))[1]
        return loss, labels

    def _follow(self, function: Any, args: Any, result: Any) -> Any:
        if function in _SELECT:
            if result.ndim and isinstance(args[-1], Tensor) and args[-1].dtype == torch.bool:
                self.selected.add(len(result))
            return None
        if isinstance(result, Tensor) and result.ndim:
            return None
        if function in _SUM:
            return _SUMMED
        if function in _MEAN and args[0].ndim:
            # Any other mean may be over classes or channels, of values that are means over the batch already.
            of_labels = isinstance(self._target, Tensor) and args[0].shape == self._target.shape
            of_batch = of_labels or args[0].numel() == self._examples or len(args[0]) in self.selected
            return args[0].numel() if of_batch else None
        first, *others = [self._of(item) for item in args if isinstance(item, Tensor)] or [None]
        if function in _DIVIDE and first is _SUMMED and others and others[0] is _SUMMED:
            return None if behind(args[1]).requires_grad else args[1].abs()
        if function in _SCALE or function in _DIVIDE or (function in _FLOOR and first is _SUMMED):
            return None if others else first
        if function in _SHIFT:
            return first if first is not _SUMMED and all(other is first for other in others) else None
        return None

    def _of(self, value: Any) -> Any:
        return self._known.get(id(value), (None, None))[1]

    def over(self, value: Any) -> "Count | _Labels | None":
        return None if (over := self._of(value)) is _SUMMED else over


def divides_by_class_weight(compute_loss: Callable[[], object]) -> bool:
    """Whether the loss of a batch of one example is divided by the very class weights that multiply it."""
    with _Watch(None, 1) as watch:
        compute_loss()
    return any(labels.weighted for labels in watch.labels)


@cache
def _warn_of_mixture(task: type) -> None:
    log.warning(
        "%s.loss() joins a cross-entropy that has class weights or ignored labels to other terms, so it is no single "
        "mean, and its value depends on the batch size. To avoid that, give the cross-entropy reduction='none' and "
        "take the mean over all labels.",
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
    #: What a metric is a mean over, unless it shows otherwise.
    usual: Count
    #: Whether that holds for every metric, so that none needs watching.
    plain: bool
    examples: int

    def mean(self, metric: Callable[..., Any], output: Any, target: Any, model: Any) -> tuple[Any, Count]:
        """A metric's value, and what it is a mean over."""
        if self.plain:
            return metric(output, target, model), self.usual
        with _Watch(target, self.examples) as watch:
            value = metric(output, target, model)
        over = watch.over(value)
        if isinstance(over, _Labels):
            return value, over.weight
        # The product is for a divisor that is clamped to 1 in a batch with nothing to count.
        return value, self.usual if over is None else over * (self.count != 0)


class _Habit(NamedTuple):
    """What a loss that was a plain mean did with a batch. It is taken to do the same with another of that shape."""

    shape: tuple[int, ...]
    per_example: int
    ignore_index: int | None

    def fits(self, target: Any, examples: int) -> bool:
        if not (type(target) is Tensor and target.shape == (examples, *self.shape)):
            return False
        if self.ignore_index is None or not target.is_cpu:
            return self.ignore_index is None
        return self.ignore_index not in (target if (rows := behind(target)) is target else rows.flatten()).tolist()


class Loss:
    """A task's loss, for the batches of one client.

    Watching costs a tenth of a small model's step, so a loss that has shown itself to be a plain mean is spared it.
    """

    def __init__(self, task: Task) -> None:
        self._task, self._own_count = task, overrides(task, "count")
        self._habit = None if self._own_count or overrides(task, "loss") else _Habit((), 1, -100)

    def __call__(self, output: Any, target: Any, examples: int) -> Measured:
        """`examples` is from the loader, since no target's shape can be trusted to show them."""
        task, habit = self._task, self._habit
        if habit and habit.fits(target, examples):
            return Measured(task.loss(output, target), habit.per_example * examples, examples, examples, True, examples)
        with _Watch(target, examples) as watch:
            loss = task.loss(output, target)
        _check(loss)
        count, over = task.count(target) if self._own_count else examples, watch.over(loss)
        if over is None and any(each.weighted or (loss.is_cpu and not each.even) for each in watch.labels):
            _warn_of_mixture(type(task))
        if isinstance(over, _Labels):
            plain = over.even and bool(over.kept == examples) and not self._own_count
            if plain and over.target is target and target.ndim == 1:
                self._habit = _Habit((), 1, over.ignore_index)
            usual = over.kept if over.weighted and self._own_count else count
            return Measured(loss, over.weight, count, usual, plain, examples)
        if over is None or self._own_count:
            return Measured(loss, count, count, count, not self._own_count, examples)
        if not isinstance(over, int) or watch.selected:
            return Measured(loss, over, count, count, False, examples)
        if type(target) is Tensor and not watch.labels and not over % examples:
            self._habit = _Habit(target.shape[1:], over // examples, None)
        return Measured(loss, over, count, count, True, examples)
