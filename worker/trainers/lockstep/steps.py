"""What follows a stack's gradients in each step: clipping, the algorithm's correction, and the optimizer."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fedloom.config.training import ClientOptimizer
from fedloom.correction import Correction
from fedloom.model import optimizers, torch_private
from fedloom.model.cpu_linear import GradientTerm
from fedloom.model.layout import Layout
from fedloom.model.vmap_rules import UnbatchableError
from fedloom.worker.trainers.lockstep.stack import Gradients, Stack


class StepState(NamedTuple):
    """All that a step reads or changes, beside its batch. A list has a tensor for each parameter, or is empty."""

    #: The trained parameters, and then the buffers.
    weights: list[Tensor]
    #: The momentum of `Sgd`.
    velocities: list[Tensor]
    #: The corrections' tensors. Those leave out each client's own parameters, which come last.
    shifts: list[Tensor]
    sums: list[Tensor]
    #: These two are the same for all rows: the global parameters that a correction pulls to, and the rate of `Sgd`.
    starts: list[Tensor]
    rate: Tensor

    def of_rows(self, rows: slice) -> "StepState":
        weights, velocities, shifts, sums = ([tensor[rows] for tensor in stacked] for stacked in self[:4])
        return StepState(weights, velocities, shifts, sums, self.starts, self.rate)


def _clip(gradients: Gradients, bound: float) -> None:
    """As `clip_grad_norm_` does, for each row."""
    found = [gradient for gradient in gradients if gradient is not None]
    # The added dimension gives a scalar parameter one to take the norm over.
    norms = [torch.linalg.vector_norm(gradient[..., None], dim=[*range(1, gradient.ndim + 1)]) for gradient in found]
    row_norms = torch.linalg.vector_norm(torch.stack(norms), dim=0)
    factors = (bound / (row_norms + 1e-6)).clamp(max=1)
    for gradient in found:
        gradient.mul_(factors.view(-1, *[1] * (gradient.ndim - 1)))


class Adjustment(NamedTuple):
    """What happens to the gradients before the optimizer gets them: `client.clip`, and then the correction."""

    clip: float | None = None
    pull: float = 0
    has_shift: bool = False
    has_sums: bool = False

    def reads_values(self, gradients: Gradients, state: StepState) -> bool:
        """Whether `apply` would branch on a tensor's values."""
        corrected = max(len(state.starts), len(state.shifts))
        return any(gradient is None for gradient in gradients[:corrected])

    def apply(self, gradients: Gradients, state: StepState) -> None:
        if self.clip:
            _clip(gradients, self.clip)
        for total, gradient in zip(state.sums, gradients, strict=False):
            if gradient is not None:
                total.add_(gradient)
        for index in range(max(len(state.starts), len(state.shifts))):
            parameter, gradient = state.weights[index], gradients[index]
            corrected = torch.zeros_like(parameter) if gradient is None else gradient
            if state.starts:
                corrected.add_(parameter - state.starts[index], alpha=self.pull)
            if state.shifts:
                corrected.add_(state.shifts[index])
            # A parameter that this step did not use gets a gradient only if its correction is not zero.
            if gradient is None and corrected.any():
                is_corrected = corrected.reshape(len(corrected), -1).any(1)
                if not is_corrected.all():
                    raise UnbatchableError("an unused parameter is corrected for some clients alone")
                gradients[index] = corrected


class Corrections:
    """The corrections of a stack's clients. They must differ only in the values of their tensors."""

    def __init__(self, stack: Stack, layout: Layout, start: Tensor | None, each: Sequence[Correction]) -> None:
        """`start` is the global model's flat parameters."""
        forms = {(one.pull or 0, one.shift is None, one.sums is None) for one in each}
        if len(forms) > 1:
            raise UnbatchableError("the algorithm's corrections differ in their pull, or in which tensors they have")
        self._entries = layout.entries["parameters"]
        self.pull = each[0].pull or 0
        self.starts: list[Tensor] = []
        if self.pull and start is not None:
            pairs = zip(layout.split(start), stack.parameters, strict=False)  # each client's own parameters come last
            self.starts = [view.to(parameter.dtype, copy=True) for view, parameter in pairs]
        self.shifts = self._stacked([one.shift for one in each if one.shift is not None])
        self._own_sums = [one.sums for one in each if one.sums is not None]
        self.sums = self._stacked(self._own_sums)

    def _stacked(self, flats: list[Tensor]) -> list[Tensor]:
        """They are copies, since the compiler is slow with arguments that share their memory."""
        return [view.clone() for view in self._split(torch.stack(flats))] if flats else []

    def _split(self, rows: Tensor) -> list[Tensor]:
        """For each parameter, a stacked view of these flat rows."""
        count, width = rows.shape
        return [rows.as_strided((count, *one.shape), (width, *one.strides), one.offset) for one in self._entries]

    def hand_back(self) -> None:
        """Give each client's correction its sums."""
        if self._own_sums:
            rows = torch.stack(self._own_sums)
            torch_private.copy_each_to(self._split(rows), self.sums)
            torch_private.copy_each_to(self._own_sums, rows.unbind())


class Sgd(NamedTuple):
    """`torch.optim.SGD` for clients that start without state. It reads no number from a tensor, so it can be traced."""

    momentum: float = 0
    weight_decay: float = 0
    nesterov: bool = False

    @classmethod
    def of(cls, spec: ClientOptimizer) -> "Sgd | None":
        """None for another optimizer, or for rare options."""
        options = {name: value for name, value in spec.options.items() if name != "lr" and value}
        return cls(**options) if spec.name == "sgd" and options.keys() <= set(cls._fields) else None

    @property
    def is_plain(self) -> bool:
        return not (self.momentum or self.weight_decay)

    def step(self, gradients: Gradients, products: Sequence[GradientTerm], state: StepState) -> None:
        """Only a plain one takes `products`."""
        for index, gradient in enumerate(gradients):
            if gradient is None:
                continue
            parameter = state.weights[index]
            if self.weight_decay:
                gradient.add_(parameter, alpha=self.weight_decay)
            if self.momentum:
                velocity = state.velocities[index].mul_(self.momentum).add_(gradient)
                gradient = gradient.add_(velocity, alpha=self.momentum) if self.nesterov else velocity
            parameter.addcmul_(gradient, state.rate, value=-1)
        for place, left, right in products:
            state.weights[place].baddbmm_(left * state.rate, right, alpha=-1)


def _build(spec: ClientOptimizer, lr: float, tensors: Sequence[Tensor]) -> Optimizer:
    optimizer = optimizers.build(spec, [nn.Parameter(tensor) for tensor in tensors])
    optimizer.param_groups[0]["lr"] = lr
    return optimizer


def _step(optimizer: Optimizer, gradients: Gradients) -> None:
    parameters = optimizer.param_groups[0]["params"]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    optimizers.step(optimizer)
    for parameter in parameters:
        parameter.grad = None


class OneOptimizer:
    """An elementwise optimizer, for clients that all start without state. It lets go of the rows that finish."""

    def __init__(self, stack: Stack, spec: ClientOptimizer, lr: float) -> None:
        self._optimizer = _build(spec, lr, stack.parameters)
        self._rows = len(stack.parameters[0])

    def step(self, gradients: Gradients, rows: int) -> None:
        if rows < self._rows:
            self._keep_rows(rows)
        _step(self._optimizer, gradients)

    def _keep_rows(self, rows: int) -> None:
        self._rows = rows
        for parameter in self._optimizer.param_groups[0]["params"]:
            parameter.data = parameter.data[:rows]
            state = self._optimizer.state[parameter]
            for key, value in state.items():
                if isinstance(value, Tensor) and value.ndim:  # not a step counter, which all rows share
                    state[key] = value[:rows]


class OwnOptimizers:
    """An optimizer for each client, on its row."""

    def __init__(self, stack: Stack, spec: ClientOptimizer, lr: float) -> None:
        self.each = [_build(spec, lr, row) for row in zip(*stack.parameters, strict=True)]

    def step(self, gradients: Gradients, rows: int) -> None:
        for row, optimizer in enumerate(self.each[:rows]):
            _step(optimizer, [None if gradient is None else gradient[row] for gradient in gradients])


def move_to(optimizer: Optimizer, parameters: Sequence[Tensor]) -> None:
    """Make a row's optimizer that of the resident model, with its state."""
    group = optimizer.param_groups[0]
    state = optimizer.state
    for old, new in zip(group["params"], parameters, strict=True):
        if old in state:
            state[new] = state.pop(old)
    group["params"] = list(parameters)
