"""One client's local training in one round: its batches, and what stands behind `fedloom.algorithm.Client`."""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import count, islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fedloom.config.job import Job
from fedloom.errors import InputError
from fedloom.evaluation.means import Loss, Measured
from fedloom.evaluation.metrics import Meter, Reading, Totals
from fedloom.model import optimizers, torch_private
from fedloom.model.advice import advise
from fedloom.model.devices import autocast
from fedloom.model.flat import FlatModel
from fedloom.model.loader import Draw, Loader
from fedloom.model.seeding import derive, permutation, seed_all, series
from fedloom.model.streams import Streams, seeded, streams_in_passes
from fedloom.model.tensors import Tensors
from fedloom.task import Metric, Task, overrides
from fedloom.worker.executors.capture import Compiled, Graphs

_FP16_SCALE = 2.0**16


class Plan:
    """With `client.epochs`, each round shuffles anew. With `client.steps`, a client goes on through
    one endless series of shuffles, from the `position`th batch."""

    def __init__(
        self, job: Job, round: int, client: str, examples: int, position: int, sampler: Callable[[], Any] | None = None
    ) -> None:
        """`sampler` makes the task's own order of a pass, or None."""
        self.round, self.client, settings = round, client, job.client
        self.seed = derive(job.seed, "train", round, client)
        self._shuffle_seed = derive(job.seed, "order", client) if settings.steps else self.seed
        self._size, self._accumulate = settings.batch_size, settings.accumulate
        self._sampler, self._examples = sampler, examples
        #: The examples in one pass.
        self._length = len(self._order(0)) if sampler else examples
        self._per_pass = math.ceil(self._length / settings.batch_size)
        if settings.steps and job.protects_clients():  # which stores no position
            position = (round - 1) * settings.steps * settings.accumulate
        self._first = position if settings.steps else 0
        #: How many batches each step accumulates. A step does not span two passes over the data.
        self.steps = list(islice(self._step_sizes(), settings.steps or self._epoch_steps(settings.epochs or 1)))
        self.end = self._first + sum(self.steps)

    def _epoch_steps(self, epochs: int) -> int:
        return epochs * math.ceil(self._per_pass / self._accumulate)

    def _step_sizes(self) -> Iterator[int]:
        at = self._first
        while True:
            yield (size := min(self._accumulate, self._per_pass - at % self._per_pass))
            at += size

    def _order(self, number: int) -> Tensor:
        seed = derive(self._shuffle_seed, "pass", number)
        if self._sampler:
            seed_all(seed)
        if not self._sampler or (sampler := self._sampler()) is None:
            return permutation(self._examples, seed)
        order = torch.tensor(list(sampler) if isinstance(sampler, Sized) else [])  # type: ignore[call-overload]
        indices = order.dtype == torch.int64 and order.ndim == 1 and 0 <= order.min() <= order.max() < self._examples
        if not indices or (number and len(order) != self._length):
            raise InputError(
                f"make_sampler() must give indices from 0 to {self._examples - 1}, one by one and equally many in "
                "each pass, as a Sampler with __len__ or a list does."
            )
        return order

    def _batches(self, convert: Callable[[Tensor], Any]) -> Iterator[Any]:
        first_pass, skipped = divmod(self._first, self._per_pass)
        orders = map(convert, map(self._order, count(first_pass)))
        batches = (order[at : at + self._size] for order in orders for at in range(0, self._length, self._size))
        return islice(batches, skipped, skipped + self.end - self._first)

    def draws(self) -> Iterator[Draw]:
        return zip(self._batches(lambda order: order), series(self.seed, "load"), strict=False)

    def indices(self, offset: int) -> Iterator[Any]:
        """Those of `draws`, plus `offset`, as numpy arrays, which are quicker to cut."""
        return self._batches(lambda order: order.numpy() + offset)

    def has_single(self) -> bool:
        """Whether some batch may hold just one example."""
        return self._size == 1 or self._length % self._size == 1


@contextmanager
def tolerate_single_values(model: nn.Module) -> Iterator[None]:
    """A layer that sees one value a channel has no variance to measure, so it uses its running statistics."""
    switched: set[nn.Module] = set()

    def before(layer: nn.Module, inputs: Any) -> None:
        if layer.training and inputs and inputs[0].numel() == inputs[0].shape[1]:
            if layer.running_mean is None:
                raise InputError("BatchNorm needs track_running_stats=True for a batch of one example")
            layer.training = False
            switched.add(layer)

    def after(layer: nn.Module, _inputs: Any, _output: Any) -> None:
        if layer in switched:
            layer.training = True
            switched.remove(layer)

    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, torch_private.BatchNorm):
                hooks.enter_context(layer.register_forward_pre_hook(before))
                hooks.enter_context(layer.register_forward_hook(after))
        yield


def _values(gradient: Tensor) -> Tensor:
    return gradient.coalesce().values() if gradient.is_sparse else gradient


@dataclass
class Resident:
    """What stays in a worker's memory from one client to the next."""

    job: Job
    task: Task
    metrics: Mapping[str, Metric]
    model: FlatModel
    loader: Loader
    compiled: Compiled | None = None
    graphs: Graphs | None = None
    #: The algorithm's, if it has one.
    extra_loss: Callable[[Any, Any, Any], Tensor | float] | None = None
    streams: Streams = field(init=False)

    def __post_init__(self) -> None:
        self.streams = streams_in_passes(self.task, self.model.module)

    def plan(self, round: int, client: str, data: Any, position: int = 0) -> Plan:
        sampler = partial(self.task.make_sampler, data) if overrides(self.task, "make_sampler") else None
        return Plan(self.job, round, client, len(data), position, sampler)


class LocalClient:
    def __init__(
        self, resident: Resident, message: Tensors, data: Any, plan: Plan, tick: Callable[["LocalClient"], None]
    ) -> None:
        """`tick` is called after each step, and may raise to give up."""
        self.id, self.round, self.examples, self.steps = plan.client, plan.round, len(data), 0
        self.model, self.message, self.data, self.seed = resident.model, message, data, plan.seed
        self.state: Tensors = {}
        self.scratch: dict[str, Any] = {}
        self.counts: Counter[str] = Counter()
        self._resident, self._settings = resident, resident.job.client
        self._plan, self._tick = plan, tick
        #: The last step whose gradients have been clipped.
        self.clipped_at = -1
        #: The metrics of steps that it did not take itself: in the task's own loop, or in lockstep.
        self.reported: Totals | None = None
        #: The current batch's readings. None until its first pass.
        self._readings: list[Reading] | None = None
        self._scale = _FP16_SCALE if self._settings.autocast == "fp16" else 1.0

    # In lockstep, a client needs neither of these two.
    @cached_property
    def _loss(self) -> Loss:
        return Loss(self._resident.task)

    @cached_property
    def _meter(self) -> Meter:
        return Meter(self._resident.metrics)

    @cached_property
    def lr(self) -> float:
        spec = self._settings.optimizer_at(self.round)
        base = spec.options.get("lr", optimizers.arguments_of(spec.name)["lr"])
        return base * self._settings.schedule.factor(self.round)

    @cached_property
    def optimizer(self) -> Optimizer:
        optimizer = optimizers.build(self._settings.optimizer_at(self.round), self.model.trained)
        optimizer.param_groups[0]["lr"] = self.lr
        if self._settings.clip:
            client = weakref.proxy(self)  # a cycle would keep the optimizer's state alive
            optimizer.register_step_pre_hook(lambda *call: client.clip_step(*call))
        return optimizer

    def _twin(self) -> "LocalClient":
        return LocalClient(self._resident, self.message, self.data, self._plan, self._tick)

    def batches(self) -> Iterator[Any]:
        loaded = self._resident.loader.load(self.data, self._plan.draws())
        with closing(loaded), seeded(self._resident.streams, self._plan.seed):
            for size in self._plan.steps:
                batch = list(islice(loaded, size))
                seed_all(derive(self._plan.seed, self.steps), self.model.device)
                self.steps += 1
                yield batch
                self._keep_readings()
                self._tick(self)

    def stepped_to(self, steps: int) -> None:
        """Report steps that were taken for it."""
        self.steps = steps
        self._tick(self)

    def _keep_readings(self) -> None:
        for reading in self._readings or ():
            self._meter.add(reading)
        self._readings = None

    def discard(self) -> None:
        self._readings = []

    def totals(self) -> Totals:
        self._keep_readings()
        return self.reported or self._meter.totals()

    def loss(self, batch: Any) -> Tensor:
        with torch.no_grad():
            return self._pass(batch, backward=False)

    def backward(self, batch: Any) -> Tensor:
        first = self._readings is None
        loss = self._replay(self._resident.graphs, batch) if self._resident.graphs else self._pass(batch, backward=True)
        # GradScaler skips steps until it finds a scale, which would be most steps of a small client.
        while self._scale > 1 and loss.isfinite() and self._overflowed():
            self._scale /= 2
            self._readings = None if first else self._readings
            loss = self._pass(batch, backward=True)
        if self._settings.clip:
            self._clip(self._settings.clip)
            self.clipped_at = self.steps
        return loss

    def clip_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A hook before an optimizer's step. It obeys `client.clip` where the gradients do not come from `backward`."""
        closure = args[1] if len(args) > 1 else kwargs.get("closure")  # args[0] is the optimizer
        if not callable(closure):
            self._clip_once(optimizer)
            return None

        def clipped() -> Any:
            self.clipped_at = -1  # L-BFGS calls it many times
            loss = closure()
            self._clip_once(optimizer)
            return loss

        return ((optimizer, clipped, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": clipped})

    def _clip_once(self, optimizer: Optimizer) -> None:
        if self._settings.clip and self.clipped_at != self.steps:
            scale = getattr(optimizer, "grad_scale", None)  # GradScaler leaves a fused optimizer to unscale
            self._clip(self._settings.clip * (1 if scale is None else float(scale)))
            self.clipped_at = self.steps

    def _replay(self, graphs: Graphs, batch: Any) -> Tensor:
        earlier = self._readings

        def work(batch: Any) -> tuple[Tensor, list[Reading] | None]:
            return self._pass(batch, backward=True), self._readings if earlier is None else None

        loss, readings = graphs.run(work, batch, earlier is None)
        self._readings = readings if earlier is None else earlier
        return loss

    def _gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.model.trained if parameter.grad is not None]

    def _overflowed(self) -> bool:
        return not all(_values(gradient).isfinite().all() for gradient in self._gradients())

    def _clip(self, bound: float) -> None:
        gradients = self._gradients()
        norm = torch.nn.utils.get_total_norm([_values(gradient) for gradient in gradients])
        if any(gradient.is_sparse for gradient in gradients):
            for gradient in gradients:
                gradient.mul_((bound / (norm + 1e-6)).clamp(max=1))
        else:
            torch.nn.utils.clip_grads_with_norm_(self.model.trained, bound, norm)

    def _pass(self, batch: list[Any], backward: bool) -> Tensor:
        try:
            return self._mean_loss(batch, backward)
        except Exception as error:
            advise(error, self._resident.job)
            raise

    def _mean_loss(self, batch: list[Any], backward: bool) -> Tensor:
        """Over all of a step's batches, each weighted by what its loss is a mean over."""
        if backward:
            for parameter in self.model.trained:
                parameter.grad = None
        weighs = self._weighs(batch)
        readings: list[Reading] = []
        weighted: Any = 0.0
        counted: Any = 0
        unit = None
        for part in batch:
            measured, reading = self._forward(part)
            loss = measured.loss
            readings += [reading] if reading else []
            if weighs:
                unit = self._unit(measured) if unit is None else unit
                count = measured.over if isinstance(unit, float) and unit == 1 else measured.over / unit
                loss = torch.where(torch.as_tensor(count > 0), loss * count, 0)
                weighted, counted = weighted + loss.detach(), counted + count
            if backward:
                (loss if self._scale == 1 else loss * self._scale).backward()
        if self._readings is None:
            self._readings = readings
        mean, divisor = self._conclude(weighted, counted) if weighs else (loss.detach(), 1)
        if backward and (weighs or self._scale != 1):
            for gradient in self._gradients():
                gradient.div_(divisor * self._scale)
        return mean

    def _weighs(self, batch: list[Any]) -> bool:
        return len(batch) > 1

    def _unit(self, first: Measured) -> Any:
        """Scales a step's weights so that the first is its batch's `count`, which keeps fp16 gradients in range."""
        over, count = first.over, first.count
        if over is count:
            return 1.0
        if isinstance(over, Tensor) or isinstance(count, Tensor):
            return torch.where((over > 0) & (count > 0), over / count, 1)  # type: ignore[arg-type]
        return over / count if over and count else 1.0

    def _forward(self, part: Any) -> tuple[Measured, Reading | None]:
        """The loss, and in a batch's first pass its metrics."""
        task, module, compiled = self._resident.task, self.model.module, self._resident.compiled
        with autocast(self._resident.job, self.model.device):
            if compiled is None:
                output, target = task.forward(module, part.batch)
            else:
                output, target = compiled.run(lambda model: task.forward(model, part.batch), part.examples)
            measured = self._loss(output, target, part.examples)
            first = self._readings is None
            reading = self._meter.read(module, output, target, measured) if first else None
            if extra_loss := self._resident.extra_loss:
                measured = replace(measured, loss=measured.loss + extra_loss(self, part.batch, output))
            return measured, reading

    def _conclude(self, weighted: Any, counted: Any) -> tuple[Tensor, Any]:
        """The mean of the weighted losses, and what to divide their gradients by."""
        divisor = torch.where(torch.as_tensor(counted) > 0, counted, 1)
        return weighted / divisor, divisor
