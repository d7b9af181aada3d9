"""What lockstep cannot batch, and how many clients it batches at once."""

import contextlib
import copy
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedloom.aggregation.combination import build_pipeline
from fedloom.aggregation.pipeline import Need
from fedloom.algorithm import Algorithm
from fedloom.config.job import Job
from fedloom.errors import InputError
from fedloom.evaluation.means import Loss
from fedloom.evaluation.metrics import Totals
from fedloom.model import torch_private
from fedloom.model.batched import UnbatchableError, signature, stacked
from fedloom.model.devices import autocast
from fedloom.model.loader import Loaded
from fedloom.model.seeding import seed_all
from fedloom.model.streams import seeded
from fedloom.model.tensors import map_tensors, tensors_in
from fedloom.task import Task
from fedloom.worker.executors.client import Plan, Resident, tolerate_single_values
from fedloom.worker.executors.lockstep.feed import Part
from fedloom.worker.executors.lockstep.stack import Gradients, Stack
from fedloom.worker.job import ServedJob

#: The bytes that a stack's step may work on. On a CPU, a step that does not fit the cache gains nothing.
_CPU_BYTES, _GPU_BYTES = 32 << 20, 2 << 30
#: How many clients are tried for a batch to rehearse with.
_TRIED = 20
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
def _trial(resident: Resident) -> Iterator[None]:
    """For passes that leave no trace in the model."""
    model = resident.model
    model.reset()
    model.set_training(True)
    seed_all(0, model.device)
    try:
        with model.buffers_kept(), tolerate_single_values(model.module), seeded(resident.streams, 0):
            yield
    finally:
        model.reset()


def _plain_loss(resident: Resident, loaded: Loaded) -> Tensor:
    batch = map_tensors(Tensor.clone, loaded.batch)  # a pass may change it
    with autocast(resident.job, resident.model.device):
        return Loss(resident.task)(*resident.task.forward(resident.model.module, batch), loaded.examples).loss


def first_batch(resident: Resident, data: Any, plan: Plan) -> Loaded:
    with contextlib.closing(resident.loader.load(data, plan.draws())) as batches:
        return next(batches)


def examine(served: ServedJob, resident: Resident) -> tuple[str | None, Widths]:
    """Why the task cannot be batched, if it cannot, and how many clients can."""
    for id in served.ids[: _TRIED * (_weights(resident) <= _LARGEST)]:
        with contextlib.suppress(Exception):  # Its training will report that, or skip the client.
            if len(data := served.data(id)):  # type: ignore[arg-type]
                before = _sums(resident.model.trained)
                found = widths(resident, loaded := first_batch(resident, data, resident.plan(1, id, data)))
                changed = _sums(resident.model.trained) != before
                return "its forward pass changes a parameter" if changed else _rehearse(resident, loaded), found
    return None, Widths()


def _sums(tensors: Iterable[Tensor]) -> str:
    return repr([tensor.sum().item() for tensor in tensors])  # as text, so that NaN equals NaN


def _weights(resident: Resident) -> int:
    return sum(tensor.nbytes for tensor in (*resident.model.trained, *resident.model.module.buffers()))


def widths(resident: Resident, loaded: Loaded) -> Widths:
    """For clients with such batches. They decide bits, so they follow from sizes alone."""
    saved = []

    def note(tensor: Tensor) -> Tensor:
        saved.append(tensor.numel() * tensor.itemsize)
        return tensor.detach()

    if (weights := _weights(resident)) > _LARGEST:
        return Widths()
    with _trial(resident), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        _plain_loss(resident, loaded)
    # A pass saves most weights too, beside what grows with the batch.
    activations = max(1, sum(saved) - weights, sum(tensor.nbytes for tensor in tensors_in(loaded.batch)))
    activations = activations * resident.job.client.batch_size // loaded.examples
    room = _CPU_BYTES if resident.model.device.type == "cpu" else _GPU_BYTES
    return Widths(max(1, room // (2 * weights + activations)), max(1, max(room, 2 * weights) // activations))


def _flat(gradients: Gradients, weights: Any) -> Tensor:
    pairs = zip(gradients, weights, strict=True)
    return torch.cat(
        [(torch.zeros_like(weight) if one is None else one.to_dense()).float().flatten() for one, weight in pairs]
    )


def _random_state(device: torch.device) -> Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


def _rehearse(resident: Resident, loaded: Loaded) -> str | None:
    """Compares a batched step with a plain one, and gives what is wrong. Raises what the plain one does."""
    model = resident.model
    with _trial(resident):
        drawn = _random_state(model.device)
        _plain_loss(resident, loaded).backward()
        expected = _flat([parameter.grad for parameter in model.trained], model.trained)
        is_random = not torch.equal(drawn, _random_state(model.device))
    try:
        signature(loaded.batch)
        # A row alone runs without vmap, and so draws the plain step's random numbers.
        found = [_first_gradient(resident, loaded, rows) for rows in (1, 2)]
    except Exception as error:
        if torch_private.is_out_of_memory(error):
            raise
        return reason_of(error)
    for gradient in found[: 1 if is_random or resident.job.client.autocast else 2]:
        if torch.dist(gradient, expected) > _tolerance(model.trained) * expected.norm() + 1e-6:
            return (
                "a batched step gives other gradients than a plain one, as it does if a parameter has a hook or is "
                "reached other than through its module"
            )
    return None


def _tolerance(parameters: Any) -> float:
    return max(0.01, *(32 * torch.finfo(parameter.dtype).eps for parameter in parameters))


def _first_gradient(resident: Resident, loaded: Loaded, rows: int) -> Tensor:
    with _trial(resident), warnings.catch_warnings(action="ignore"):
        stack, totals = Stack(resident, rows), [Totals() for _ in range(rows)]
        # A second step meets what the first has left in the model.
        parts = (Part(slice(rows), stacked([loaded.batch] * rows), loaded.examples) for _ in range(2))
        first, _ = (stack.joined([stack.gradients(part, totals)]) for part in parts)
        return _flat([None if one is None else one[0] for one in first], [one[0] for one in stack.parameters])
