"""One client's local training in one round: its batches, and what stands behind `fedloom.algorithm.Client`."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fedloom.errors import InputError, UnskippableError
from fedloom.evaluation.means import Measured
from fedloom.evaluation.metrics import Meter, Reading, Totals
from fedloom.model import optimizers, torch_private
from fedloom.model.advice import advise
from fedloom.model.devices import autocast
from fedloom.model.seeding import derive, seed_all
from fedloom.model.streams import seeded
from fedloom.model.tensors import Tensors
from fedloom.worker.trainers.batch_plan import BatchPlan
from fedloom.worker.trainers.capture import Graphs
from fedloom.worker.trainers.context import TrainingContext

_FP16_SCALE = 2.0**16


def tolerate_single_values(model: nn.Module, needed: bool = True) -> AbstractContextManager[None]:
    """A BatchNorm that sees one value a channel has no variance to measure. Inside, it uses its running statistics."""
    return _running_statistics_for_single_values(model) if needed else nullcontext()


@contextmanager
def _running_statistics_for_single_values(model: nn.Module) -> Iterator[None]:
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


class LocalClient:
    def __init__(
        self,
        context: TrainingContext,
        message: Tensors,
        data: Any,
        batch_plan: BatchPlan,
        tick: Callable[["LocalClient"], None],
    ) -> None:
        """`tick` is called after each step, and may raise to give up."""
        self.id, self.round, self.examples, self.steps = batch_plan.client, batch_plan.round, len(data), 0
        self.model, self.message, self.data, self.seed = context.model, message, data, batch_plan.seed
        self.state: Tensors = {}
        self.scratch: dict[str, Any] = {}
        self.counts: Counter[str] = Counter()
        self._context, self._settings = context, context.job.client
        self._batch_plan, self._tick = batch_plan, tick
        #: The last step whose gradients have been clipped.
        self.clipped_at = -1
        #: The metrics of steps that it did not take itself: in the task's own loop, or in lockstep.
        self.reported: Totals | None = None
        #: The current batch's readings. None until its first pass.
        self._readings: list[Reading] | None = None
        self._scale = _FP16_SCALE if self._settings.autocast == "fp16" else 1.0

    @cached_property
    def _meter(self) -> Meter:
        """Made at first use, since a client in lockstep needs none."""
        return Meter(self._context.metrics)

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

    def watch_message(self) -> None:
        """From here on, `check_message` notices a change to the message."""
        self._message_versions = {name: torch_private.version(tensor) for name, tensor in self.message.items()}

    def check_message(self) -> None:
        for name, version in self._message_versions.items():
            if name not in self.message or torch_private.version(self.message[name]) != version:
                raise UnskippableError(
                    f"the algorithm changed client.message[{name!r}], which clients share. Clone it."
                )

    def fresh_copy(self) -> "LocalClient":
        return LocalClient(self._context, self.message, self.data, self._batch_plan, self._tick)

    def batches(self) -> Iterator[Any]:
        loaded = self._context.loader.load(self.data, self._batch_plan.draws())
        with closing(loaded), seeded(self._context.streams, self._batch_plan.seed):
            for size in self._batch_plan.steps:
                batch = list(islice(loaded, size))
                seed_all(derive(self._batch_plan.seed, self.steps), self.model.device)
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
        loss = self._replay(self._context.graphs, batch) if self._context.graphs else self._pass(batch, backward=True)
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
            advise(error, self._context.job)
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
        task, module, compiled = self._context.task, self.model.module, self._context.compiled
        with autocast(self._context.job, self.model.device):
            if compiled is None:
                output, target = task.forward(module, part.batch)
            else:
                output, target = compiled.run(lambda model: task.forward(model, part.batch), part.examples)
            measured = self._context.loss(output, target, part.examples)
            first = self._readings is None
            reading = self._meter.read(module, output, target, measured) if first else None
            if extra_loss := self._context.extra_loss:
                measured = replace(measured, loss=measured.loss + extra_loss(self, part.batch, output))
            return measured, reading

    def _conclude(self, weighted: Any, counted: Any) -> tuple[Tensor, Any]:
        """The mean of the weighted losses, and what to divide their gradients by."""
        divisor = torch.where(torch.as_tensor(counted) > 0, counted, 1)
        return weighted / divisor, divisor
