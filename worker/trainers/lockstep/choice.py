"""What `client.lockstep: auto` finds at a site: whether its clients gain from batched steps that change no gradient.

It follows from the job, the starting model and the site's data, so every replica finds the same. The checks come in
the order of their cost. A job that could not gain takes no pass, and a large model takes one.
"""

import contextlib
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedloom.model import torch_private
from fedloom.model.batched import signature
from fedloom.model.loader import Loaded
from fedloom.model.own_dropout import OwnDropout, generators_of
from fedloom.model.seeding import draws_kept
from fedloom.model.tensors import is_finite, map_tensors, tensors_in
from fedloom.model.vmap_rules import UnbatchableError
from fedloom.plan import LOCKSTEP_GROUP, Plan
from fedloom.refusals.check import first_reason, setup_of
from fedloom.task import is_built_in, overrides
from fedloom.worker.job import Workload
from fedloom.worker.trainers.context import TrainingContext
from fedloom.worker.trainers.lockstep import limits, rehearsal, shared
from fedloom.worker.trainers.lockstep.draws import without_draws
from fedloom.worker.trainers.lockstep.python_state import PythonState
from fedloom.worker.trainers.serial import needs_only_mean_delta

#: A smaller cohort gains more from having a worker for each client.
SMALLEST_COHORT = 16
#: With fewer clients in a stack, or on average in its passes, vmap costs about what it saves.
NARROWEST_STACK = 6
FEWEST_IN_A_PASS = 3
#: Larger weights than this share of a stack's room leave the cache between steps, which costs what batching saves.
_WEIGHTS_SHARE = 1 / 32
#: The widest group of a model whose arithmetic outweighs Python. It gains less, so more workers must share the round.
_HEAVY_GROUP = 32
#: A stack gains no more once it fills this share of its room, and has so many clients. Narrower groups then keep more
#: workers busy at no cost.
_AMPLE_SHARE = 1 / 10
_AMPLE_STACK = 10
#: The most bytes of examples in a group, whose clients are all in memory at once.
_DATA_BYTES = 512 << 20
#: Layers that draw random numbers or that vmap cannot run, and layers whose activations may dwarf their weights.
_UNBATCHABLE_LAYERS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.RNNBase)
_HEAVY_LAYERS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MultiheadAttention, nn.Embedding)
_HOOKED = "a hook would not be called for each client"
_TOO_LARGE = "the model and its batches are too large to gain"


class LockstepChoice(NamedTuple):
    #: The most clients in a group. It is 1 for plain training, and 0 if this site has too few clients to care.
    width: int
    #: Why the clients train plainly.
    reason: str = ""
    #: Whether they may be batched with weights of their own, and on the shared global weights.
    may_stack: bool = False
    may_share: bool = False
    #: Whether a pass has dropout, for which each client needs a generator of its own.
    own_dropout: bool = False


def clients_in_a_pass(sizes: Sequence[int], batch_size: int) -> float:
    """On average over an epoch. Full batches share a pass, and a short one does with those of equal clients."""
    passes = max(sizes) // batch_size + len({size for size in sizes if size % batch_size})
    return sum(math.ceil(size / batch_size) for size in sizes) / passes


def choose(workload: Workload, plan: Plan, context: TrainingContext) -> LockstepChoice:
    """The resident model must hold the starting weights, and keeps them."""
    job = plan.job
    if min(job.cohort_size(len(workload.ids)), len(workload.ids)) < SMALLEST_COHORT:
        return LockstepChoice(0, f"fewer than {SMALLEST_COHORT} clients train in a round")
    try:
        _check_job(workload, plan, context)
        return _by_model(context) if plan.private else _by_trial(workload, plan, context)
    except UnbatchableError as error:
        return LockstepChoice(1, str(error))


def _check_job(workload: Workload, plan: Plan, context: TrainingContext) -> None:
    # The master has weighed the loader's processes. A resumed run may have gained them, and must go on as it was.
    insisting = plan.job.replace({"client.lockstep": True, "cluster.loader_workers": 0})
    if reason := first_reason(setup_of(insisting, plan.algorithm, workload.task)):
        raise UnbatchableError(reason.removesuffix("."))
    for method in ("load", "upload"):
        if not is_built_in(getattr(plan.algorithm, method)):
            raise UnbatchableError(f"the algorithm's own {method}() may count on one client at a time")
    if torch_private.has_hooks(context.model.module):
        raise UnbatchableError(_HOOKED)
    if (plan.batch_size or LOCKSTEP_GROUP) < NARROWEST_STACK:
        raise UnbatchableError("its groups are small")
    if limits.is_too_large(context):
        raise UnbatchableError(_TOO_LARGE)


def _by_model(context: TrainingContext) -> LockstepChoice:
    """Under client-level privacy, no client's data may decide how another trains. `passes_blind_trial` comes later."""
    layers = list(context.model.module.modules())
    if any(isinstance(layer, _UNBATCHABLE_LAYERS) and getattr(layer, "p", 1) for layer in layers):
        raise UnbatchableError("the model has dropout or a recurrent layer")
    if overrides(context.task, "collate"):
        raise UnbatchableError("the task's collate() may give each batch another shape")
    is_heavy = any(isinstance(layer, _HEAVY_LAYERS) for layer in layers)
    if not _has_small_weights(context):
        raise UnbatchableError(_TOO_LARGE)
    widest = _HEAVY_GROUP // 2 if is_heavy else LOCKSTEP_GROUP
    return LockstepChoice(
        min(widest, limits.room(context) // (3 * max(1, limits.weight_bytes(context)))), may_stack=True
    )


def _has_small_weights(context: TrainingContext) -> bool:
    return limits.weight_bytes(context) <= _WEIGHTS_SHARE * limits.room(context)


def _by_trial(workload: Workload, plan: Plan, context: TrainingContext) -> LockstepChoice:
    settings = plan.job.client
    sizes = [size for size in workload.sizes if size > 0]
    if not sizes:
        raise UnbatchableError("no client has a batch to try")
    if clients_in_a_pass(sizes, settings.batch_size) < FEWEST_IN_A_PASS:
        raise UnbatchableError("few clients' batches have one size")
    could_share = needs_only_mean_delta(plan, context.model) and shared.may_share(context, 1)
    most_steps = settings.steps or (settings.epochs or 1) * math.ceil(max(sizes) / settings.batch_size)
    all_share = could_share and most_steps == 1
    if not (all_share or _has_small_weights(context)):
        raise UnbatchableError(_TOO_LARGE)

    with _leaving_no_trace(context):
        candidates = rehearsal.first_batches(workload, context)
        first = next(candidates, None)
        if first is None:
            raise UnbatchableError("no client has a batch to try")
        with _watching_state(context):
            widths = limits.widths(context, first)
        may_stack = _has_small_weights(context) and widths.stacked >= NARROWEST_STACK
        width = max(widths.stacked if may_stack else 1, min(widths.shared, _HEAVY_GROUP) if all_share else 1)
        example_bytes = sum(tensor.nbytes for tensor in tensors_in(first.batch)) / first.examples
        width = min(width, LOCKSTEP_GROUP, int(_DATA_BYTES / max(1, example_bytes * max(sizes))))
        if width < NARROWEST_STACK:
            raise UnbatchableError(_TOO_LARGE)
        if not all_share:
            width = _ample_width(width, widths.stacked, sizes, settings.batch_size)

        alone, own_dropout = _gradient_alone(context, first)
        batches = [first, *(loaded for _, loaded in zip(range(rehearsal.ROWS - 1), candidates, strict=False))]
        if len({form_of(loaded) for loaded in batches}) > 1:
            raise UnbatchableError("the clients' batches differ in shape")
        if rehearsal.differ(context, _gradient_alone(context, first)[0], alone):
            raise UnbatchableError("loading one client's data changes another's gradient")
        del alone

        batches = rehearsal.alike(batches)
        with _watching_state(context):
            may_share = could_share and rehearsal.agrees_when_shared(context, batches, own_dropout=own_dropout)
            agrees = (
                rehearsal.agrees_when_stacked(context, batches, own_dropout=own_dropout) if may_stack else may_share
            )
        if not agrees:
            raise UnbatchableError(rehearsal.DIFFERENT)
    return LockstepChoice(width, may_stack=may_stack, may_share=may_share, own_dropout=own_dropout)


def _ample_width(widest: int, fitting: int, sizes: Sequence[int], batch_size: int) -> int:
    """The narrowest group that gains about as much as the `widest`. Unequal clients share fewer passes in it."""
    wanted = 1.5 * FEWEST_IN_A_PASS  # `sizes` are only a sample
    candidates = range(max(_AMPLE_STACK, int(_AMPLE_SHARE * fitting)), widest)
    return next((width for width in candidates if clients_in_a_pass(sizes[:width], batch_size) >= wanted), widest)


def form_of(loaded: Loaded) -> str:
    """A text that is equal for batches that differ only in their values and their number of examples."""
    return signature(map_tensors(lambda tensor: tensor[:1] if tensor.ndim else tensor, loaded.batch))


def passes_blind_trial(context: TrainingContext, like: Loaded) -> bool:
    """A trial on made-up values, which takes only its shapes and dtypes from a client."""
    generator = torch.Generator().manual_seed(0)
    examples = context.job.client.batch_size

    def made_up(tensor: Tensor) -> Tensor:
        values = torch.rand((examples, *tensor.shape[1:]), generator=generator)
        return (values if tensor.is_floating_point() else values.round()).to(context.model.device, tensor.dtype)

    batches = [Loaded(map_tensors(made_up, like.batch), examples) for _ in range(rehearsal.ROWS)]
    with contextlib.suppress(UnbatchableError), _leaving_no_trace(context):
        _, has_dropout = _gradient_alone(context, batches[0])
        if has_dropout:
            return False
        with _watching_state(context):
            agrees = rehearsal.agrees_when_stacked(context, batches)
        if not agrees:
            raise UnbatchableError(rehearsal.DIFFERENT)
        return True
    return False


class _WithoutHooks(TorchFunctionMode):
    """Under vmap a tensor seems to need no gradient, so code that hooks only those which do would skip its hook."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.register_hook, Tensor.retain_grad):
            raise UnbatchableError(_HOOKED)
        return function(*args, **kwargs or {})


def _gradient_alone(context: TrainingContext, loaded: Loaded) -> tuple[rehearsal.Gradient, bool]:
    """With whether the pass has dropout. Raises if it draws other random numbers, or changes more than buffers."""
    before = rehearsal.checksum(context.model.trained)
    dropout = OwnDropout(generators_of([0]))
    dropping = dropout if context.model.device.type == "cpu" else contextlib.nullcontext()
    with _watching_state(context), limits.trial(context), without_draws(context), dropping, _WithoutHooks():
        limits.plain_loss(context, loaded).backward()
        gradient = rehearsal.gradient_in_model(context)
    if rehearsal.checksum(context.model.trained) != before:
        raise UnbatchableError("its forward pass changes a parameter")
    if not all(map(is_finite, gradient)):
        raise UnbatchableError("the trial's gradient is not finite")
    return gradient, dropout.has_drawn


@contextlib.contextmanager
def _watching_state(context: TrainingContext) -> Iterator[None]:
    context.model.set_training(True)
    owners: list[Any] = [context.task, *context.model.module.modules(), *context.metrics.values()]
    state = PythonState(owners, own=[*context.model.module.parameters(), *context.model.module.buffers()])
    try:
        yield
    finally:
        has_changed = state.restore()
    if has_changed:
        raise UnbatchableError("a pass changes Python objects, such as a counter or a cache")


@contextlib.contextmanager
def _leaving_no_trace(context: TrainingContext) -> Iterator[None]:
    """Whatever goes wrong inside becomes an `UnbatchableError`. Plain training will report what is the task's fault."""
    try:
        with draws_kept(), rehearsal.weights_kept(context), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield
    except (Exception, SystemExit) as error:
        raise UnbatchableError(limits.reason_of(error)) from error
    if any("performance drop" in str(warning.message) for warning in caught):
        raise UnbatchableError("torch.vmap would run one of its operations client by client")
