"""One client's local training in one round. `fedloom.algorithm.Client` documents what an algorithm may use of it."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fedloom.errors import InputError, UnskippableError
from fedloom.evaluation.means import Measured
from fedloom.evaluation.metrics import Meter, Reading, Totals
from fedloom.model import optimizers, torch_private
from fedloom.model.advice import advise
from fedloom.model.devices import autocast, autocast_dtype
from fedloom.model.flat import FlatModel
from fedloom.model.loader import Loaded
from fedloom.model.seeding import derive, draws_kept, seed_all
from fedloom.model.streams import seeded
from fedloom.model.tensors import Tensors, tensors_in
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
        if not (layer.training and inputs):
            return
        channels = inputs[0].shape[1]
        if inputs[0].numel() != channels:
            return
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


@contextmanager
def _training_kept(model: FlatModel) -> Iterator[None]:
    """Undo what an evaluation does to a model in training: to its modes, gradients and non-persistent buffers."""
    tables = [torch_private.own_buffers(layer) for layer in model.module.modules()]
    buffers = [dict(table) for table in tables]
    modes = [(layer, layer.training) for layer in model.module.modules()]
    parameters = [(parameter, parameter.grad, parameter.requires_grad) for parameter in model.trained]
    try:
        yield
    finally:
        for table, before in zip(tables, buffers, strict=True):
            table.update(before)
        for layer, mode in modes:
            layer.training = mode
        for parameter, gradient, requires_grad in parameters:
            parameter.requires_grad = requires_grad
            parameter.grad = gradient


def _marks_of(batch: Any) -> list[tuple[int, int]]:
    """They change when one of its tensors is replaced or written to."""
    return [(id(tensor), torch_private.version(tensor)) for tensor in tensors_in(batch)]


class _Step(NamedTuple):
    #: As the algorithm has it.
    batch: Any
    #: The loaded batches that the step accumulates.
    parts: list[Any]
    #: Those of `batch`, if that was loaded beside the parts.
    marks: list[tuple[int, int]] | None = None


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
        self.id = batch_plan.client
        self.round = batch_plan.round
        self.examples = len(data)
        self.steps = 0
        self.model = context.model
        self.message = message
        self.data = data
        self.seed = batch_plan.seed
        self.state: Tensors = {}
        self.scratch: dict[str, Any] = {}
        self.counts: Counter[str] = Counter()
        #: Which of the algorithm's global models it trains.
        self.chosen_model = 0
        self._step: _Step | None = None
        self._context = context
        self._settings = context.job.client
        self._batch_plan = batch_plan
        self._tick = tick
        #: The last step whose gradients have been clipped.
        self.clipped_at = -1
        #: The metrics of steps that it did not take itself: in the task's own loop, or in lockstep.
        self.reported: Totals | None = None
        #: The current batch's readings. None until its first pass.
        self._readings: list[Reading] | None = None
        self._scale = _FP16_SCALE if autocast_dtype(context.job) == torch.float16 else 1.0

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
        context = self._context
        loaded = context.loader.load(self.data, self._batch_plan.draws())
        joined = None
        if context.shows_batches and self._settings.accumulate > 1:
            joined = context.loader.load(self.data, self._batch_plan.joined_draws())
        with closing(loaded), closing(joined or loaded), seeded(context.streams, self._batch_plan.seed):
            for size in self._batch_plan.steps:
                parts = list(islice(loaded, size))
                batch = self._loaded(next(joined) if joined else parts[0]).batch
                self._step = _Step(batch, parts, _marks_of(batch) if joined else None)
                seed_all(derive(self._batch_plan.seed, self.steps), self.model.device)
                self.steps += 1
                yield batch
                self._keep_readings()
                self._tick(self)

    def _loaded(self, part: Any) -> Loaded:
        """What the loader has given, as a `Loaded`."""
        return part

    def _parts_of(self, batch: Any) -> list[Any]:
        """What the passes over a batch run on. One that the algorithm has kept, changed or made takes a single pass."""
        step = self._step
        if step and batch is step.batch and (step.marks is None or step.marks == _marks_of(batch)):
            return step.parts
        return [self._new_part(batch)]

    def _new_part(self, batch: Any) -> Any:
        sizes = (len(tensor) for tensor in tensors_in(batch) if tensor.ndim)
        return Loaded(batch, next(sizes, self._settings.batch_size))

    def evaluate(self, weights: Tensors | None = None, data: Any = None) -> dict[str, float]:
        model = self.model
        with draws_kept(), _training_kept(model), ExitStack() as undo:
            if weights is not None:
                undo.callback(model.load, model.weights())
                model.load(weights)
            return self._context.evaluator.score(self.data if data is None else data, derive(self.seed, "evaluate"))

    def stepped_to(self, steps: int) -> None:
        """Report progress after steps that the client did not take itself."""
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
            return self._pass(self._parts_of(batch), backward=False)

    def backward(self, batch: Any) -> Tensor:
        parts = self._parts_of(batch)
        is_first_pass = self._readings is None
        graphs = self._context.graphs
        loss = self._replay(graphs, parts) if graphs else self._pass(parts, backward=True)
        # After an overflow in fp16, the pass is repeated. GradScaler would skip the step instead, and for a small
        # client that would be most steps.
        while self._scale > 1 and loss.isfinite() and self._overflowed():
            self._scale /= 2
            if is_first_pass:
                self._readings = None
            loss = self._pass(parts, backward=True)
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

        if len(args) > 1:
            return (optimizer, clipped, *args[2:]), kwargs
        return args, kwargs | {"closure": clipped}

    def _clip_once(self, optimizer: Optimizer) -> None:
        if self._settings.clip and self.clipped_at != self.steps:
            scale = getattr(optimizer, "grad_scale", None)  # GradScaler leaves a fused optimizer to unscale
            self._clip(self._settings.clip * (1 if scale is None else float(scale)))
            self.clipped_at = self.steps

    def _replay(self, graphs: Graphs, batch: Any) -> Tensor:
        """The backward pass as a CUDA graph. A batch's first pass has another graph, since it reads the metrics."""
        earlier = self._readings
        is_first_pass = earlier is None

        def one_pass(batch: Any) -> tuple[Tensor, list[Reading] | None]:
            loss = self._pass(batch, backward=True)
            return loss, self._readings if is_first_pass else None

        loss, readings = graphs.run(one_pass, batch, is_first_pass)
        self._readings = readings if is_first_pass else earlier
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
        """The mean over the batches that a step accumulates. Each is weighted by what its own loss is a mean over."""
        if backward:
            for parameter in self.model.trained:
                parameter.grad = None
        weighs = self._weighs(batch)
        readings: list[Reading] = []
        loss_sum: Any = 0.0
        weight_sum: Any = 0
        unit = None
        for part in batch:
            measured, reading = self._forward(part)
            loss = measured.loss
            if reading:
                readings.append(reading)
            if weighs:
                if unit is None:
                    unit = self._unit(measured)
                is_unscaled = isinstance(unit, float) and unit == 1
                weight = measured.over if is_unscaled else measured.over / unit
                loss = torch.where(torch.as_tensor(weight > 0), loss * weight, 0)  # a mean over nothing is NaN
                loss_sum = loss_sum + loss.detach()
                weight_sum = weight_sum + weight
            if backward:
                scaled = loss if self._scale == 1 else loss * self._scale
                scaled.backward()
        if self._readings is None:
            self._readings = readings
        if weighs:
            mean, divisor = self._mean_and_divisor(loss_sum, weight_sum)
        else:
            mean = loss.detach()
            divisor = 1
        if backward and (weighs or self._scale != 1):
            for gradient in self._gradients():
                gradient.div_(divisor * self._scale)
        return mean

    def _weighs(self, batch: list[Any]) -> bool:
        """Whether the step's loss is a weighted mean of several."""
        return len(batch) > 1

    def _unit(self, first: Measured) -> Any:
        """What a step's weights are divided by. The first becomes its batch's `count`, which keeps fp16 in range."""
        over = first.over
        count = first.count
        if over is count:
            return 1.0
        if isinstance(over, Tensor) or isinstance(count, Tensor):
            return torch.where((over > 0) & (count > 0), over / count, 1)  # type: ignore[arg-type]
        return over / count if over and count else 1.0

    def _forward(self, part: Any) -> tuple[Measured, Reading | None]:
        """The loss, and in a batch's first pass its metrics."""
        task = self._context.task
        module = self.model.module
        compiled = self._context.compiled
        with autocast(self._context.job, self.model.device):
            if compiled is None:
                output, target = task.forward(module, part.batch)
            else:
                output, target = compiled.run(lambda model: task.forward(model, part.batch), part.examples)
            measured = self._context.loss(output, target, part.examples)
            is_first_pass = self._readings is None
            reading = self._meter.read(module, output, target, measured) if is_first_pass else None
            extra_loss = self._context.extra_loss
            if extra_loss:
                measured = replace(measured, loss=measured.loss + extra_loss(self, part.batch, output))
            return measured, reading

    def _mean_and_divisor(self, loss_sum: Any, weight_sum: Any) -> tuple[Tensor, Any]:
        """The mean of the weighted losses, and what to divide their gradients by."""
        divisor = torch.where(torch.as_tensor(weight_sum) > 0, weight_sum, 1)
        return loss_sum / divisor, divisor
