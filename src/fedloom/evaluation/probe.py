"""Finding out what a loss or a metric is a mean over.

The first call for each shape of batch is a probe: it runs under a `TorchFunctionMode`, which follows the means that
the function takes, through scaling and shifting, to its result. The probe leaves a rule and not a number, such as "the
sum of `target != -100`". Later batches are counted by that rule, so it does not matter which batch was probed.

A probe leaves no rule if one batch cannot stand for the others: if the function reads values into Python, as `item()`
and `if` do, or divides by something that does not follow from its output and target. It then probes every batch.
"""

import dataclasses
import inspect
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedloom.evaluation.tape import Node, Replay, TableGone, Tape, is_mask
from fedloom.model.torch_private import behind, kernels_are_watched

Count = int | float | Tensor
Values = Mapping[Node, Tensor] | Replay

#: Batches that are padded to their longest example may have any number of shapes.
_MAX_RULES = 1024
#: Up to this many labels, a search in a list is quicker than torch.
_FEW_LABELS = 256
#: torch's default `ignore_index`.
_IGNORED = -100


def _methods(names: str) -> set[Any]:
    return {getattr(owner, name) for name in names.split() for owner in (Tensor, torch) if hasattr(owner, name)}


#: Cross-entropy and its like, each with the names of its arguments.
_ON_LABELS = {
    loss: list(inspect.signature(loss).parameters) for loss in (functional.cross_entropy, functional.nll_loss)
}
_ELEMENTWISE = "mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits"
_MEAN = _methods("mean") | {getattr(functional, name) for name in _ELEMENTWISE.split()}
_SUM = _methods("sum count_nonzero")
_DIVIDE = _methods("div true_divide __truediv__")
_SELECT = _methods("__getitem__ masked_select")
_SCALE = _methods("float double to item __float__ detach cpu neg mul __mul__ __rmul__")
_SHIFT = _methods("add __add__ __radd__ sub __sub__ __rsub__")
_FLOOR = _methods("clamp clamp_min")


class LabelCount(NamedTuple):
    """The labels of one cross-entropy."""

    #: How many are not ignored, and the sum of their class weights, by which the loss is divided.
    kept: Count
    weight: Count
    has_class_weights: bool
    #: Whether they are known to have no class weights and no ignored label. Finding out would wait for a GPU.
    even: bool
    #: Whether `weight` can be read at once. It cannot on a GPU, or for several clients under vmap.
    readable: bool


def _count_labels(target: Tensor, weight: Tensor | None, ignore_index: int) -> LabelCount:
    readable = False
    if target.is_cpu:
        of_all_clients = behind(target)
        readable = of_all_clients is target
        if weight is None and not _has_label(of_all_clients, ignore_index):
            return LabelCount(target.numel(), target.numel(), has_class_weights=False, even=True, readable=True)
    keep = target != ignore_index
    kept: Count = int(keep.sum()) if readable else keep.sum()
    if weight is None:
        return LabelCount(kept, kept, has_class_weights=False, even=False, readable=readable)
    exact = weight.detach().to(torch.promote_types(weight.dtype, torch.float32))
    total = (exact[target.long() * keep] * keep).sum()
    return LabelCount(kept, total, has_class_weights=True, even=False, readable=readable)


def has_all_labels(target: Any, examples: int) -> bool:
    """Whether a target is known to be one label for each example, of which plain cross-entropy ignores none."""
    if type(target) is not Tensor or target.shape != (examples,) or not target.is_cpu:
        return False
    return not _has_label(behind(target), _IGNORED)


def _has_label(target: Tensor, label: int) -> bool:
    if target.numel() > _FEW_LABELS or kernels_are_watched():  # a recording would miss `tolist`
        return bool((target == label).any())
    return label in (target if target.ndim == 1 else target.flatten()).tolist()


# What a value can be a mean over. A plain int is a number of values that the batch's shape decides.


class _OverLabels(NamedTuple):
    target: Node
    weight: Node | None
    ignore_index: int


@dataclass(frozen=True)
class _OverSum:
    """The value is `a.sum() / b.sum()`."""

    divisor: Node


@dataclass(frozen=True)
class _OverSelection:
    """A mean that was taken after masks had picked values out."""

    operand: Node
    selections: tuple[Node, ...]


_Term = int | _OverLabels | _OverSum | _OverSelection
#: Marks a value that is a sum, and may yet be divided by another.
_SUMMED: tuple[_Term, ...] = ()


class Finding(NamedTuple):
    """What holds for one call of a function."""

    #: What its value is a mean over, if that shows.
    over: Count | LabelCount | None
    #: Of each cross-entropy that it has taken.
    labels: list[LabelCount]
    #: Whether it has picked values by a mask.
    masks: bool


def _is_whole_batch(operand: Tensor, target: Any, examples: int) -> bool:
    """Any other mean may be over classes or channels, of values that are means over the batch already."""
    return operand.numel() == examples or (isinstance(target, Tensor) and operand.shape == target.shape)


@dataclass(frozen=True, slots=True)
class _Rule:
    #: The function's value is a sum of means over these. It is one mean only if they agree.
    terms: tuple[_Term, ...]
    cross_entropies: tuple[_OverLabels, ...]
    masks: bool

    def apply(self, values: Values, target: Any, examples: int) -> Finding:
        labels = {}
        for each in self.cross_entropies:
            weight = None if each.weight is None else values[each.weight]
            labels[each] = _count_labels(values[each.target], weight, each.ignore_index)
        counts: list[Count | LabelCount | None] = []
        for term in self.terms:
            if isinstance(term, _OverLabels):
                counts.append(labels[term])
            elif isinstance(term, _OverSum):
                counts.append(values[term.divisor].abs())
            elif isinstance(term, _OverSelection):
                operand = values[term.operand]
                is_selection = any(len(operand) == len(values[selection]) for selection in term.selections)
                counts.append(operand.numel() if is_selection or _is_whole_batch(operand, target, examples) else None)
            else:
                counts.append(term)
        agree = len(counts) == 1 or (all(type(count) is int for count in counts) and len(set(counts)) == 1)
        return Finding(counts[0] if agree else None, list(labels.values()), self.masks)

    def is_repeatable(self, tape: Tape) -> bool:
        nodes = [each.target for each in self.cross_entropies]
        for term in self.terms:
            if isinstance(term, _OverSum):
                nodes.append(term.divisor)
            elif isinstance(term, _OverSelection):
                nodes += [term.operand, *term.selections]
        if tape.read_values or (nodes and tape.changed_in_place):
            return False
        weights = [each.weight for each in self.cross_entropies if each.weight is not None]
        return all(node.repeatable for node in nodes) and all(node.repeatable or node.table for node in weights)


class _Tracer(TorchFunctionMode):
    """Sees each torch call of one probe."""

    def __init__(self, inputs: list[Tensor], target: Any, examples: int) -> None:
        self.tape = Tape(inputs)
        self._target = target
        self._examples = examples
        self.cross_entropies: list[_OverLabels] = []
        self._selections: list[Node] = []
        #: By id: a scalar, which is kept so that no other gets its id, and what it is a mean over.
        self._scalars: dict[int, tuple[Any, tuple[_Term, ...]]] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if torch.compiler.is_compiling():
            return result
        terms = None
        if function in _ON_LABELS:
            arguments = dict(zip(_ON_LABELS[function], args, strict=False)) | kwargs
            result, terms = self._follow_labels(function, arguments, result)
        elif args and isinstance(result, Tensor | float) and kwargs.get("reduction", "mean") == "mean":
            terms = self._follow(function, args, result)
        self.tape.record(function, args, kwargs, result)
        if function in _SELECT and args and is_mask(args[-1]) and result.ndim:
            self._selections.append(self.tape.keep(result))
        if terms is None:
            self._scalars.pop(id(result), None)  # it may have been changed in place
        else:
            self._scalars[id(result)] = result, terms
        return result

    def _follow_labels(
        self, function: Any, arguments: dict[str, Any], loss: Tensor
    ) -> tuple[Tensor, tuple[_Term, ...] | None]:
        """Where torch has given NaN for a batch with no label that counts, this gives zero."""
        target = arguments["target"]
        weight = arguments.get("weight")
        if target.is_floating_point() or arguments.get("reduction", "mean") != "mean" or loss.ndim:
            return loss, None
        ignore_index = arguments.get("ignore_index", _IGNORED)
        term = _OverLabels(self.tape.keep(target), None if weight is None else self.tape.keep(weight), ignore_index)
        self.cross_entropies.append(term)
        labels = _count_labels(target, weight, ignore_index)
        if not labels.readable:
            loss = _zero_without_labels(loss, labels)
        elif not labels.weight:
            loss = function(**arguments | {"reduction": "sum"})
        return loss, (term,)

    def _follow(self, function: Any, args: Any, result: Tensor | float) -> tuple[_Term, ...] | None:
        if isinstance(result, Tensor) and result.ndim:
            return None
        if function in _SUM:
            return _SUMMED
        if function in _MEAN and args[0].ndim:
            if self._selections:
                return (_OverSelection(self.tape.keep(args[0]), tuple(self._selections)),)
            return (args[0].numel(),) if _is_whole_batch(args[0], self._target, self._examples) else None

        operands = [self._terms_of(item) for item in args if isinstance(item, Tensor)]
        if not operands:
            return None
        if function in _DIVIDE and operands == [_SUMMED, _SUMMED]:
            is_learned = behind(args[1]).requires_grad
            return None if is_learned else (_OverSum(self.tape.keep(args[1])),)
        if function in _SCALE or function in _DIVIDE or (function in _FLOOR and operands[0] == _SUMMED):
            return operands[0] if len(operands) == 1 else None
        if function in _SHIFT and all(operands):
            # Several heads on the same labels are one mean.
            return tuple(dict.fromkeys(term for terms in operands for term in terms or ()))
        return None

    def _terms_of(self, value: Any) -> tuple[_Term, ...] | None:
        known = self._scalars.get(id(value))
        return known[1] if known else None

    def rule_for(self, value: Any) -> _Rule:
        return _Rule(self._terms_of(value) or (), tuple(dict.fromkeys(self.cross_entropies)), bool(self._selections))


def _zero_without_labels(loss: Tensor, labels: LabelCount) -> Tensor:
    return torch.where(torch.as_tensor(labels.weight != 0), loss, 0)


class _NoShape(Exception):
    """The batch holds Python values, on which the function's calls may depend."""


def _shape_of(value: Any, tensors: list[Tensor]) -> Hashable:
    """All that is known of an output or a target without its values. Its tensors are added to `tensors`."""
    if isinstance(value, Tensor) and not value.is_nested:
        tensors.append(value)
        return value.shape, value.dtype, value.is_cpu
    if value is None:
        return None
    if isinstance(value, Mapping):
        return tuple((key, _shape_of(item, tensors)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(_shape_of(item, tensors) for item in value)
    if dataclasses.is_dataclass(value):
        return tuple(_shape_of(getattr(value, field.name), tensors) for field in dataclasses.fields(value))
    raise _NoShape


class Probes:
    """The rules that probes have found for one task's functions."""

    def __init__(self) -> None:
        self._rules: dict[Hashable, _Rule] = {}

    def call(
        self, name: str, function: Callable[[], Any], output: Any, target: Any, examples: int
    ) -> tuple[Any, Finding]:
        """`function` computes the loss or the metric of that name, from `output` and `target`."""
        inputs: list[Tensor] = []
        try:
            key = name, examples, torch.is_grad_enabled(), _shape_of(output, inputs), _shape_of(target, inputs)
        except _NoShape:
            key = None
        rule = self._rules.get(key)
        finding = self._apply(rule, inputs, target, examples) if rule else None
        if finding is not None:
            value = function()
            if isinstance(finding.over, LabelCount) and not finding.over.readable and isinstance(value, Tensor):
                value = _zero_without_labels(value, finding.over)
            return value, finding

        with _Tracer(inputs, target, examples) as tracer:
            value = function()
        rule = tracer.rule_for(value)
        if key is not None and rule.is_repeatable(tracer.tape):
            if len(self._rules) == _MAX_RULES:
                self._rules.clear()
            self._rules[key] = rule
        return value, rule.apply(tracer.tape.values, target, examples)

    def _apply(self, rule: _Rule, inputs: list[Tensor], target: Any, examples: int) -> Finding | None:
        """None if this batch needs a probe after all."""
        try:
            finding = rule.apply(Replay(inputs), target, examples)
        except (TableGone, IndexError):  # the latter is for a label out of range, which the function reports better
            return None
        # Over no label, cross-entropy is NaN. Only a probe can put zero in its place before it spreads to other terms.
        for labels in finding.labels:
            if labels.readable and not labels.weight:
                return None
            if not labels.readable and labels is not finding.over:
                return None
        return finding


def divides_by_class_weight(compute_loss: Callable[[], object]) -> bool:
    """Whether the loss of a batch of one example is divided by the very class weights that multiply it."""
    with _Tracer([], None, 1) as tracer:
        compute_loss()
    return any(each.weight is not None for each in tracer.cross_entropies)
