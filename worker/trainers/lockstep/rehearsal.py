"""Before training, one batched step is compared with plain ones, for each client and each parameter."""

import contextlib
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from fedloom.evaluation.metrics import Totals
from fedloom.evaluation.together import Together
from fedloom.model import torch_private
from fedloom.model.batched import signature, stacked
from fedloom.model.devices import autocast_dtype
from fedloom.model.fixed_draws import FixedDraws
from fedloom.model.loader import Loaded
from fedloom.model.own_dropout import dropping_with, generators_of
from fedloom.model.tensors import is_finite, map_tensors, tensors_in
from fedloom.worker.job import Workload
from fedloom.worker.trainers.context import TrainingContext
from fedloom.worker.trainers.lockstep import limits
from fedloom.worker.trainers.lockstep.feed import StackedBatch
from fedloom.worker.trainers.lockstep.stack import Stack

#: How many clients take the step.
ROWS = 3
#: How many clients are searched for batches to take it on.
_TRIED = 20
#: How far each client's weights lie from those of the one before.
_APART = 1e-3
_HOOKED = "a hook waits for a gradient, and a batched step would not call it"
DIFFERENT = (
    "a batched step gives other gradients than a plain one, as it does if a parameter is reached other than through "
    "its module"
)

#: One client's gradient: a dense tensor for each trained parameter.
Gradient = list[Tensor]


class Findings(NamedTuple):
    #: Why the task cannot be batched, if it cannot.
    obstacle: str | None = None
    widths: limits.Widths = limits.Widths()
    #: Whether one backward pass gives the mean gradient of clients that share their weights.
    may_share: bool = True


def examine(workload: Workload, context: TrainingContext) -> Findings:
    if limits.is_too_large(context):
        return Findings()
    if torch_private.has_gradient_hooks(context.model.module):
        return Findings(_HOOKED)
    before = checksum(context.model.trained)
    batches = list(islice(filter(partial(_trains_plainly, context), first_batches(workload, context)), ROWS))
    if not batches:
        return Findings()
    if checksum(context.model.trained) != before:
        return Findings("its forward pass changes a parameter")
    try:
        with warnings.catch_warnings(action="ignore"), weights_kept(context):
            widths = limits.widths(context, batches[0])
            return _rehearse(context, alike(batches))._replace(widths=widths)
    except Exception as error:
        if torch_private.is_out_of_memory(error):
            raise
        return Findings(limits.reason_of(error))


def checksum(tensors: Iterable[Tensor]) -> str:
    return repr([tensor.sum().item() for tensor in tensors])  # as text, so that NaN equals NaN


def first_batches(workload: Workload, context: TrainingContext) -> Iterator[Loaded]:
    """The first batch of each of the first clients, if it loads and is finite."""
    for id in workload.ids[:_TRIED]:
        loaded = None
        with contextlib.suppress(Exception):  # its training will report that, or skip the client
            data = workload.data(id)
            if len(data):
                loaded = limits.first_batch(context, data, context.batch_plan(1, id, data))
        if loaded and all(map(is_finite, tensors_in(loaded.batch))):
            yield loaded


def _trains_plainly(context: TrainingContext, loaded: Loaded) -> bool:
    with contextlib.suppress(Exception):  # its training will report that, or skip the client
        plain_gradient(context, loaded, training=True)
        return True
    return False


def alike(batches: Sequence[Loaded]) -> list[Loaded]:
    """A batch for each row, all of the first one's shape."""
    kind = signature(batches[0].batch)
    fitting = [loaded for loaded in batches if signature(loaded.batch) == kind]
    return [fitting[row % len(fitting)] for row in range(ROWS)]


@contextlib.contextmanager
def weights_kept(context: TrainingContext) -> Iterator[None]:
    kept = Stack(context, 1)
    try:
        yield
    finally:
        kept.give(0)


def _rehearse(context: TrainingContext, batches: Sequence[Loaded]) -> Findings:
    first = batches[0]
    plain = plain_gradient(context, first, training=True)
    # A row alone runs without vmap, and so draws the plain step's random numbers.
    (alone,) = _batched_gradients(context, Stack(context, 1), _part([first]), training=True)
    if differ(context, alone, plain):
        return Findings(DIFFERENT)
    if not _is_random(context, first, training=True):
        return _compare(context, batches, training=True)
    _batched_gradients(context, Stack(context, ROWS), _part(batches), training=True)  # vmap must be able to run it
    # Under vmap, dropout draws other numbers, so the comparison is made without it.
    # An error here is no obstacle, since only training needs to run under vmap.
    with contextlib.suppress(Exception), _without_fused_attention(), FixedDraws():
        if not _is_random(context, first, training=False):
            return _compare(context, batches, training=False)
    return Findings(may_share=False)


@contextlib.contextmanager
def _without_fused_attention() -> Iterator[None]:
    """Outside training, fused attention would take a batched tensor for one that needs no gradient."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


def _compare(context: TrainingContext, batches: Sequence[Loaded], training: bool) -> Findings:
    may_share = agrees_when_shared(context, batches, training)
    return Findings(may_share=may_share) if agrees_when_stacked(context, batches, training) else Findings(DIFFERENT)


def agrees_when_stacked(
    context: TrainingContext, batches: Sequence[Loaded], training: bool = True, own_dropout: bool = False
) -> bool:
    """Each row has a batch and weights of its own, so that a rule which mixes rows up cannot pass.

    It spoils the resident weights, so call it inside `weights_kept`.
    """
    stack = Stack(context, len(batches))
    expected = []
    for row, loaded in enumerate(batches):
        stack.take(row)
        expected.append(plain_gradient(context, loaded, training, seed=row))
        for parameter, gradient in zip(context.model.trained, expected[-1], strict=True):
            parameter.detach().sub_(gradient.sign(), alpha=_APART)
    # A pass that reaches the resident weights, and not its row's, then shows it however little they count.
    for parameter in context.model.trained:
        parameter.detach().fill_(math.nan)
    totals = [Totals() for _ in batches]
    found = _batched_gradients(context, stack, _part(batches, own_dropout), training, totals)
    is_finite_alone = all(is_finite(gradient) for own in expected for gradient in own)
    if is_finite_alone and any(math.isnan(own.sums["loss"]) for own in totals):
        return False
    return not any(differ(context, *pair) for pair in zip(found, expected, strict=True))


def agrees_when_shared(
    context: TrainingContext, batches: Sequence[Loaded], training: bool = True, own_dropout: bool = False
) -> bool:
    """Each row counts by another factor, so that rows which are mixed up give another sum."""
    model = context.model
    if next(model.module.buffers(), None) is not None:
        return False
    factors = range(1, len(batches) + 1)
    expected = [torch.zeros_like(parameter) for parameter in model.trained]
    for row, loaded in enumerate(batches):
        for total, gradient in zip(expected, plain_gradient(context, loaded, training, seed=row), strict=True):
            total.add_(gradient, alpha=factors[row])
    part = _part(batches, own_dropout)
    with limits.trial(context, training), dropping_with(part.generators):
        together = Together(context.job, context.task, model, context.metrics)
        losses = together.forward(part.batch, part.examples, [Totals() for _ in batches]).loss.flatten()
        (losses * losses.new_tensor(factors)).sum().backward()
        return not differ(context, gradient_in_model(context), expected)


def _is_random(context: TrainingContext, loaded: Loaded, training: bool) -> bool:
    one, other = (plain_gradient(context, loaded, training, seed) for seed in (0, 1))
    return not all(map(torch.equal, one, other))


def _dense(context: TrainingContext, gradients: Sequence[Tensor | None]) -> Gradient:
    pairs = zip(gradients, context.model.trained, strict=True)
    return [torch.zeros_like(weight) if gradient is None else gradient.to_dense() for gradient, weight in pairs]


def plain_gradient(context: TrainingContext, loaded: Loaded, training: bool, seed: int = 0) -> Gradient:
    with limits.trial(context, training, seed):
        limits.plain_loss(context, loaded).backward()
        return gradient_in_model(context)


def gradient_in_model(context: TrainingContext) -> Gradient:
    return _dense(context, [parameter.grad for parameter in context.model.trained])


def _part(batches: Sequence[Loaded], own_dropout: bool = False) -> StackedBatch:
    """Each row's seed is its number."""
    generators = generators_of(range(len(batches))) if own_dropout else None
    batch = stacked([loaded.batch for loaded in batches])
    return StackedBatch(slice(len(batches)), batch, batches[0].examples, generators=generators)


def _batched_gradients(
    context: TrainingContext, stack: Stack, part: StackedBatch, training: bool, totals: Sequence[Totals] = ()
) -> list[Gradient]:
    totals = totals or [Totals() for _ in range(part.rows.stop)]
    again = part._replace(batch=map_tensors(Tensor.clone, part.batch))  # a pass may change its batch
    with limits.trial(context, training):
        rows = stack.joined([stack.gradients(part, totals)])
        stack.gradients(again, totals)  # A second step meets what the first has left in the model.
    return [_dense(context, [None if one is None else one[row] for one in rows]) for row in range(len(totals))]


def differ(context: TrainingContext, found: Gradient, expected: Gradient) -> bool:
    """Whether any parameter differs by more than rounding. A gradient near zero holds rounding from the others."""
    is_half = autocast_dtype(context.job) or any(parameter.itemsize < 4 for parameter in context.model.trained)
    of_own, of_whole = (0.25, 0.1) if is_half else (0.01, 1e-3)
    norms = torch.stack([gradient.float().norm() for gradient in expected])
    errors = torch.stack([torch.dist(one.float(), other.float()) for one, other in zip(found, expected, strict=True)])
    if norms.isfinite().all() and not errors.isfinite().all():
        return True
    return bool((errors > of_own * norms + of_whole * norms.norm() + 1e-6).any())
