"""How many clients lockstep batches at once, and the trial passes that measure it.

A stack holds as many clients as have room for their weights, gradients and activations in 32 MiB on a CPU, or in 2 GiB
on a GPU. If two do not fit, or if the model's weights pass 256 MiB, clients train one by one.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedloom.errors import InputError
from fedloom.evaluation.means import Loss
from fedloom.model.devices import autocast
from fedloom.model.loader import Loaded
from fedloom.model.seeding import seed_all
from fedloom.model.streams import seeded
from fedloom.model.tensors import map_tensors, tensors_in
from fedloom.model.vmap_rules import UnbatchableError
from fedloom.worker.trainers.batch_plan import BatchPlan
from fedloom.worker.trainers.client import tolerate_single_values
from fedloom.worker.trainers.context import TrainingContext

#: The bytes that a stack's step may work on. On a CPU, a step that does not fit the cache gains nothing.
_CPU_BYTES = 32 << 20
_GPU_BYTES = 2 << 30
#: Past so many bytes of weights, clients train one by one, since a device may have no room for a second copy.
_LARGEST = 256 << 20


class Widths(NamedTuple):
    """How many clients can take a step together."""

    #: If each has weights of its own.
    stacked: int = 1
    #: If all take a single step on the global weights.
    shared: int = 1


def refusal(reason: str) -> InputError:
    return InputError(f"client.lockstep cannot batch this job, since {reason}. Change that, or remove the key.")


def reason_of(error: BaseException) -> str:
    """Why a batched pass failed, in words that can follow "since"."""
    said = str(error).strip().partition("\n")[0][:300].rstrip(".")
    return said if isinstance(error, UnbatchableError) else f'torch.vmap cannot run its passes ("{said}")'


@contextlib.contextmanager
def trial(context: TrainingContext, training: bool = True, seed: int = 0) -> Iterator[None]:
    """Passes inside this block leave no trace in the model."""
    model = context.model
    model.reset()
    model.set_training(training)
    seed_all(seed, model.device)
    try:
        with model.buffers_kept(), tolerate_single_values(model.module), seeded(context.streams, seed):
            yield
    finally:
        model.reset()


def plain_loss(context: TrainingContext, loaded: Loaded) -> Tensor:
    batch = map_tensors(Tensor.clone, loaded.batch)  # a pass may change it
    with autocast(context.job, context.model.device):
        output, target = context.task.forward(context.model.module, batch)
        return Loss(context.task)(output, target, loaded.examples).loss


def first_batch(context: TrainingContext, data: Any, batch_plan: BatchPlan) -> Loaded:
    with contextlib.closing(context.loader.load(data, batch_plan.draws())) as batches:
        return next(batches)


def is_too_large(context: TrainingContext) -> bool:
    return weight_bytes(context) > _LARGEST


def weight_bytes(context: TrainingContext) -> int:
    return sum(tensor.nbytes for tensor in (*context.model.trained, *context.model.module.buffers()))


def room(context: TrainingContext) -> int:
    return _CPU_BYTES if context.model.device.type == "cpu" else _GPU_BYTES


def widths(context: TrainingContext, loaded: Loaded) -> Widths:
    """The widths for clients with batches like this one. They decide the last bits, so they follow from sizes alone."""
    saved = []

    def note(tensor: Tensor) -> Tensor:
        saved.append(tensor.numel() * tensor.itemsize)
        return tensor.detach()

    if is_too_large(context):
        return Widths()
    weights = weight_bytes(context)
    with trial(context), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        plain_loss(context, loaded)
    batch_bytes = sum(tensor.nbytes for tensor in tensors_in(loaded.batch))
    # A pass saves most weights too, beside what grows with the batch.
    activations = max(1, sum(saved) - weights, batch_bytes)
    activations = activations * context.job.client.batch_size // loaded.examples
    weights_and_gradients = 2 * weights
    stacked = room(context) // (weights_and_gradients + activations)
    shared = max(room(context), weights_and_gradients) // activations
    return Widths(max(1, stacked), max(1, shared))
