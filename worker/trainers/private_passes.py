"""How a private client takes a sample through the model: many examples in one pass where it can, or one at a time.

A *unit* is what gets clipped: an example, or a person, whose gradient is the mean over their examples.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from fedloom.dpsgd.factors import Whole
from fedloom.dpsgd.gradients import ByParameter, ClippedSum, dtype_of_sum, gradients_of
from fedloom.dpsgd.persons import Persons, all_rows
from fedloom.dpsgd.rules import UnfitError
from fedloom.dpsgd.together import LossOf, Together
from fedloom.dpsgd.traces import Traces
from fedloom.model import torch_private
from fedloom.model.batched import signature, stacked
from fedloom.model.devices import autocast
from fedloom.model.streams import seeded
from fedloom.model.tensors import map_tensors, tensors_in
from fedloom.model.vmap_rules import UnbatchableError
from fedloom.task import is_built_in, overrides
from fedloom.worker.trainers.context import TrainingContext

#: The most values that one pass may compute, unless the device tells its memory.
_AT_ONCE = 1 << 26

log = logging.getLogger("fedloom")


class Sample(NamedTuple):
    """The units of one step."""

    #: The indices of the examples of each batch to be loaded, one unit after another.
    batches: Sequence[Tensor]
    #: How many examples each unit has.
    counts: list[int]


@runtime_checkable
class PadsExamples(Protocol):
    """A built-in task whose own `forward` gives each example another shape, which `vmap` cannot follow."""

    def may_pad(self, model: nn.Module) -> bool:
        """Whether padding leaves an example's loss as it is."""

    def padded(self, batch: Any) -> Any:
        """A batch of one example, in one of a few shapes."""

    def padded_loss(self, model: nn.Module, padded: Any) -> Tensor: ...


def _in_groups(counts: Sequence[int], size: int) -> Iterator[list[int]]:
    """Successive units, with at most `size` examples together. A larger unit is alone."""
    group: list[int] = []
    examples = 0
    for count in counts:
        if group and examples + count > size:
            yield group
            group = []
            examples = 0
        group.append(count)
        examples += count
    if group:
        yield group


def _values_in(batch: Any) -> int:
    return max(1, sum(tensor.numel() for tensor in tensors_in(batch)))


class OneByOne:
    """Each example is loaded and goes through the model as a batch of one. Any model can do that."""

    def __init__(self, context: TrainingContext, data: Any, loss_of: LossOf) -> None:
        self._context = context
        self._data = data
        self._loss_of = loss_of
        self.parameters: list[Tensor] = [one for one in context.model.trained if one.requires_grad]
        self._dtype = dtype_of_sum(self.parameters)

    def sample(self, units: Tensor) -> Sample:
        if not len(units):
            return Sample((), [])
        if not isinstance(self._data, Persons):
            return self._cut(units, [1] * len(units))
        counts, order = self._data.counts[units].sort(stable=True)  # equally large persons are clipped together
        return self._cut(self._data.rows_of(units[order]), counts.tolist())

    def _cut(self, rows: Tensor, counts: list[int]) -> Sample:
        return Sample(rows.split(1), counts)

    def add(self, total: ClippedSum, batches: list[Any], counts: list[int], traces: Traces) -> None:
        """Add a sample, whose batches have been loaded."""
        rest = iter(batches)
        for count in counts:
            self._add_alone(total, list(islice(rest, count)), traces)

    def _add_alone(self, total: ClippedSum, examples: list[Any], traces: Traces) -> None:
        def gradients(example: Any) -> ByParameter:
            found = gradients_of(self._loss_of(example) / len(examples), self.parameters)
            traces.wipe()
            return [Whole(one.reshape(1, -1).to(self._dtype)) for one in found]

        if len(examples) == 1:
            total.add_each(gradients(examples[0]), [1])
        else:
            total.add_one((gradients(example), 1) for example in examples)


class _InOnePass(OneByOne):
    """What both ways to take many examples at once share."""

    def try_out(self, seed: int) -> None:
        """Raises if that cannot be done. It also measures how many examples fit into a pass."""
        raise NotImplementedError

    def _measure(self, loss_of: LossOf, batches: Any, examples: int) -> None:
        self._together = Together(self._context.model.module, self.parameters, self._dtype)
        self._together.gradients(loss_of, batches, torch.ones(examples))
        self._computed = self._together.values
        self._whole = self._together.whole_values
        if self._most(1) < 2:
            raise UnbatchableError("one example fills a pass")

    def _most(self, length: float) -> int:
        """How many examples a pass may take, if they are so many times as long as those that were measured."""
        device = self._context.model.device
        room = torch.cuda.get_device_properties(device).total_memory // 32 if device.type == "cuda" else _AT_ONCE
        batch_size = self._context.job.client.batch_size
        largest_sample = batch_size + 3 * math.isqrt(batch_size)  # but for one in a thousand
        return max(1, min(largest_sample, int(room / (self._computed * length + self._whole + 1))))

    def _add_group(
        self, total: ClippedSum, loss_of: LossOf, passes: list[Any], counts: list[int], traces: Traces
    ) -> None:
        """Add some units that share one pass, or one unit that takes several."""

        def gradients(batches: Any, weights: Tensor) -> ByParameter:
            try:
                return self._together.gradients(loss_of, batches, weights)
            finally:
                traces.wipe()

        sizes = torch.tensor(counts)
        weights = sizes.double().reciprocal().repeat_interleave(sizes).to(self._dtype)
        if len(passes) == 1:
            total.add_each(gradients(passes[0], weights), counts)
        else:
            examples = (len(next(tensors_in(batches))) for batches in passes)
            total.add_one((gradients(one, weights[:size]), size) for one, size in zip(passes, examples, strict=True))


class Batched(_InOnePass):
    """For the default `collate`, which gives each example a row of the batch's tensors."""

    def try_out(self, seed: int) -> None:
        rows = all_rows(self._data)
        with torch.no_grad():
            (pair,) = self._context.loader.load(rows, [(torch.tensor([0, len(rows) - 1]), seed)])
        self._measure(self._loss_of, _batches_of_one(pair.batch), 2)
        self._size = self._most(1)

    def _cut(self, rows: Tensor, counts: list[int]) -> Sample:
        groups = rows.split([sum(group) for group in _in_groups(counts, self._size)])
        return Sample([batch for group in groups for batch in group.split(self._size)], counts)

    def add(self, total: ClippedSum, batches: list[Any], counts: list[int], traces: Traces) -> None:
        rest = map(_batches_of_one, batches)
        for group in _in_groups(counts, self._size):
            passes = list(islice(rest, math.ceil(sum(group) / self._size)))
            self._add_group(total, self._loss_of, passes, group, traces)


def _batches_of_one(batch: Any) -> Any:
    def refuse(leaf: Any) -> None:
        raise UnbatchableError(f"a batch holds a {type(leaf).__name__}, and not only tensors")

    return map_tensors(lambda tensor: tensor[:, None], batch, refuse)


class _Example(NamedTuple):
    batch: Any
    #: The form in which it is stacked with others.
    padded: Any


class Stacked(_InOnePass):
    """A task's own `collate` may pad or mix, so it gets one example at a time. Results of one shape share a pass."""

    def try_out(self, seed: int) -> None:
        task = self._context.task
        module = self._context.model.module
        self._pad: Callable[[Any], Any] = lambda batch: batch
        self._padded_loss = self._loss_of
        is_unchanged = is_built_in(type(task)) and not self._context.extra_loss
        if is_unchanged and isinstance(task, PadsExamples) and task.may_pad(module):
            self._pad = self._under_autocast(task.padded)
            self._padded_loss = self._under_autocast(lambda padded: task.padded_loss(module, padded))
        with torch.no_grad():
            (first,) = self._context.loader.load(all_rows(self._data), [(torch.tensor([0]), seed)])
        padded = self._pad(first.batch)
        signature(padded)  # it raises for a batch that cannot be stacked
        self._measured = _values_in(padded)
        self._measure(self._padded_loss, stacked([padded]), 1)

    def _under_autocast(self, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def call(batch: Any) -> Any:
            with autocast(self._context.job, self._context.model.device):
                return function(batch)

        return call

    def add(self, total: ClippedSum, batches: list[Any], counts: list[int], traces: Traces) -> None:
        rest = iter(batches)
        alike = defaultdict(list)
        for count in counts:
            unit = [_Example(batch, self._pad(batch)) for batch in islice(rest, count)]
            shapes = {_shape_of(example) for example in unit}
            if len(shapes) == 1:
                alike[shapes.pop()].append(unit)
            else:
                self._add_units(total, [unit], traces)
        for units in alike.values():
            waiting = iter(units)
            for group in _in_groups([len(unit) for unit in units], self._most_like(units[0][0])):
                self._add_units(total, list(islice(waiting, len(group))), traces)

    def _most_like(self, example: _Example) -> int:
        return self._most(_values_in(example.padded) / self._measured)

    def _add_units(self, total: ClippedSum, units: list[list[_Example]], traces: Traces) -> None:
        alike = defaultdict(list)
        for unit in units:
            for example in unit:
                alike[_shape_of(example)].append(example)
        if any(len(examples) > 1 for examples in alike.values()):
            try:
                passes = [one for examples in alike.values() for one in self._stacks(examples)]
                self._add_group(total, self._padded_loss, passes, [len(unit) for unit in units], traces)
                return
            except Exception as error:  # examples of this shape take a path that the trial did not
                _unless_fatal(error)
        for unit in units:
            self._add_alone(total, [example.batch for example in unit], traces)

    def _stacks(self, examples: list[_Example]) -> Iterator[Any]:
        size = self._most_like(examples[0])
        for start in range(0, len(examples), size):
            yield stacked([example.padded for example in examples[start : start + size]])


def _shape_of(example: _Example) -> object:
    try:
        return signature(example.padded)
    except UnbatchableError:
        return id(example)


def _unless_fatal(error: Exception) -> None:
    if torch_private.is_out_of_memory(error) or isinstance(error, UnfitError):
        raise error


def choose_passes(context: TrainingContext, data: Any, loss_of: LossOf, seed: int, client: str | None) -> OneByOne:
    """The quickest way that works. It is tried for each client, so no other affects the bits.

    If that is one by one, the log says why under the name `client`, unless that is None.
    """
    one_by_one = OneByOne(context, data, loss_of)
    module = context.model.module
    with torch_private.hooks_suspended(context.model.trained):
        if torch_private.has_gradient_hooks(module):  # vmap may not call a layer's hook
            return one_by_one
    passes = (Stacked if overrides(context.task, "collate") else Batched)(context, data, loss_of)
    traces = Traces(module)
    try:
        with seeded(context.streams, seed):
            passes.try_out(seed)
    except Exception as error:
        _unless_fatal(error)
        if client is not None:
            log.info("client %r takes its examples one at a time, since vmap says: %.200s", client, error)
        return one_by_one
    finally:
        traces.wipe()
    traces.check()
    return passes
