"""What lockstep cannot batch, and how many clients it batches at once."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedloom.aggregation.combination import build_pipeline
from fedloom.aggregation.pipeline import Need
from fedloom.algorithm import Algorithm
from fedloom.config.job import Job
from fedloom.errors import InputError
from fedloom.evaluation.means import Loss
from fedloom.model.devices import autocast
from fedloom.model.loader import Loaded
from fedloom.model.seeding import seed_all
from fedloom.model.streams import seeded
from fedloom.model.tensors import map_tensors, tensors_in
from fedloom.model.vmap_rules import UnbatchableError
from fedloom.task import Task
from fedloom.worker.executors.client import Plan, Resident, tolerate_single_values

#: The bytes that a stack's step may work on. On a CPU, a step that does not fit the cache gains nothing.
_CPU_BYTES, _GPU_BYTES = 32 << 20, 2 << 30
_STEP_METHODS = ("train", "step", "gradient", "extra_loss")
#: Past so many bytes of weights, clients train one by one, since a device may have no room for a second copy.
_LARGEST = 256 << 20


class Widths(NamedTuple):
    """How many clients can take a step together."""

    #: Each on weights of its own.
    stacked: int = 1
    #: All on the global weights.
    shared: int = 1


def refusal(reason: str) -> InputError:
    return InputError(f"client.lockstep cannot batch this job, since {reason}. Change that, or remove the key.")


def obstacle(job: Job, task: type[Task], algorithm: Algorithm) -> str | None:
    """Why lockstep cannot batch the job, as far as that shows without a model."""
    if task.train_client is not Task.train_client:
        return "the task's train_client() takes its own steps"
    kinds = type(algorithm).__mro__
    described = next(kind for kind in kinds if "_correction" in vars(kind)).__mro__
    for method in _STEP_METHODS:
        if any(method in vars(kind) for kind in kinds if kind not in described):
            return f"the algorithm {kinds[0].__name__} has a {method}() of its own, which takes one client at a time"
    for key, optimizer in job.client.optimizers().items():
        if optimizer.name in ("lbfgs", "sparseadam"):
            return f"{key} is {optimizer.name}, which does not step on one dense gradient"
    pipeline = build_pipeline(job, copy.copy(algorithm), lambda: algorithm.layout)
    if part := pipeline.needs(Need.SINGLE_DELTAS) or pipeline.needs(Need.GROUPS_OF_ONE):
        return f"{part} needs groups of one client"
    settings = {
        "asynchronous": job.asynchronous,
        "privacy": job.privacy,
        "client.accumulate": job.client.accumulate > 1,
        "client.autocast: fp16": job.client.autocast == "fp16",
        "client.compile": job.client.compile,
        "client.cuda_graphs": job.client.cuda_graphs,
        "cluster.loader_workers": job.cluster.loader_workers,
        "cluster.parallel": job.cluster.parallel,
    }
    return next((f"{key} works on one client at a time" for key, value in settings.items() if value), None)


def check_lockstep(job: Job, task: type[Task], algorithm: Algorithm) -> None:
    if job.client.lockstep and (reason := obstacle(job, task, algorithm)):
        raise refusal(reason)


def reason_of(error: BaseException) -> str:
    said = str(error).strip().partition("\n")[0][:300].rstrip(".")
    return said if isinstance(error, UnbatchableError) else f'torch.vmap cannot run its passes ("{said}")'


@contextlib.contextmanager
def trial(resident: Resident, training: bool = True, seed: int = 0) -> Iterator[None]:
    """For passes that leave no trace in the model."""
    model = resident.model
    model.reset()
    model.set_training(training)
    seed_all(seed, model.device)
    try:
        with model.buffers_kept(), tolerate_single_values(model.module), seeded(resident.streams, seed):
            yield
    finally:
        model.reset()


def plain_loss(resident: Resident, loaded: Loaded) -> Tensor:
    batch = map_tensors(Tensor.clone, loaded.batch)  # a pass may change it
    with autocast(resident.job, resident.model.device):
        return Loss(resident.task)(*resident.task.forward(resident.model.module, batch), loaded.examples).loss


def first_batch(resident: Resident, data: Any, plan: Plan) -> Loaded:
    with contextlib.closing(resident.loader.load(data, plan.draws())) as batches:
        return next(batches)


def is_too_large(resident: Resident) -> bool:
    return _weights(resident) > _LARGEST


def _weights(resident: Resident) -> int:
    return sum(tensor.nbytes for tensor in (*resident.model.trained, *resident.model.module.buffers()))


def widths(resident: Resident, loaded: Loaded) -> Widths:
    """For clients with such batches. They decide bits, so they follow from sizes alone."""
    saved = []

    def note(tensor: Tensor) -> Tensor:
        saved.append(tensor.numel() * tensor.itemsize)
        return tensor.detach()

    if is_too_large(resident):
        return Widths()
    weights = _weights(resident)
    with trial(resident), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        plain_loss(resident, loaded)
    # A pass saves most weights too, beside what grows with the batch.
    activations = max(1, sum(saved) - weights, sum(tensor.nbytes for tensor in tensors_in(loaded.batch)))
    activations = activations * resident.job.client.batch_size // loaded.examples
    room = _CPU_BYTES if resident.model.device.type == "cpu" else _GPU_BYTES
    return Widths(max(1, room // (2 * weights + activations)), max(1, max(room, 2 * weights) // activations))
