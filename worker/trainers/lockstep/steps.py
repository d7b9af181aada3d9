"""What follows a stack's gradients in each step: clipping, the algorithm's correction, and the optimizer."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fedloom.algorithm import Correction
from fedloom.config.training import ClientOptimizer
from fedloom.model import optimizers
from fedloom.model.layout import Layout
from fedloom.model.vmap_rules import UnbatchableError
from fedloom.worker.trainers.lockstep.stack import Gradients, Stack


def clip(gradients: Gradients, bound: float) -> None:
    """As `clip_grad_norm_` does, for each row."""
    found = [gradient for gradient in gradients if gradient is not None]
    norms = [torch.linalg.vector_norm(gradient[..., None], dim=[*range(1, gradient.ndim + 1)]) for gradient in found]
    factors = (bound / (torch.linalg.vector_norm(torch.stack(norms), dim=0) + 1e-6)).clamp(max=1)
    for gradient in found:
        gradient.mul_(factors.view(-1, *[1] * (gradient.ndim - 1)))


class Corrections:
    """The `Correction`s of a stack's clients, which differ only in their tensors."""

    def __init__(self, stack: Stack, layout: Layout, start: Tensor | None, each: Sequence[Correction]) -> None:
        """`start` is the global model's flat parameters."""
        self._stack, self._layout, self._each, self._pull = stack, layout, each, each[0].pull
        shared = stack.parameters[: len(layout.entries["parameters"])]
        views = layout.split(start) if self._pull and start is not None else []
        self._start = [view.to(parameter.dtype) for view, parameter in zip(views, shared, strict=False)]
        self._shifts = self._split([one.shift for one in each if one.shift is not None])[1]
        self._flat_sums, self._sums = self._split([one.sums for one in each if one.sums is not None])

    def _split(self, flats: list[Tensor]) -> tuple[Sequence[Tensor], list[Tensor]]:
        """The stacked rows, and a stacked view of each parameter."""
        if not flats:
            return (), []
        rows, entries = torch.stack(flats), self._layout.entries["parameters"]
        views = [rows.as_strided((len(rows), *e.shape), (rows.shape[1], *e.strides), e.offset) for e in entries]
        return rows.unbind(), views

    def apply(self, gradients: Gradients, rows: int) -> None:
        for index in range(max(map(len, (self._start, self._shifts, self._sums)))):
            parameter, gradient = self._stack.parameters[index][:rows], gradients[index]
            if self._sums and gradient is not None:
                self._sums[index][:rows].add_(gradient)
            corrected = torch.zeros_like(parameter) if gradient is None else gradient
            if self._start:
                corrected.add_(parameter - self._start[index], alpha=self._pull)
            if self._shifts:
                corrected.add_(self._shifts[index][:rows])
            if gradient is None and corrected.any():  # unused in this step, but not by every client in every step
                if not corrected.reshape(rows, -1).any(1).all():
                    raise UnbatchableError("an unused parameter is corrected for some clients alone")
                gradients[index] = corrected

    def hand_back(self) -> None:
        for one, sums in zip(self._each, self._flat_sums, strict=False):
            assert one.sums is not None
            one.sums.copy_(sums)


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
        self._optimizer, self._rows = _build(spec, lr, stack.parameters), len(stack.parameters[0])

    def step(self, gradients: Gradients, rows: int) -> None:
        for parameter in self._optimizer.param_groups[0]["params"] if rows < self._rows else ():
            parameter.data, state = parameter.data[:rows], self._optimizer.state[parameter]
            state |= {key: value[:rows] for key, value in state.items() if isinstance(value, Tensor) and value.ndim}
        self._rows = rows
        _step(self._optimizer, gradients)


class OwnOptimizers:
    """An optimizer for each client, on its row."""

    def __init__(self, stack: Stack, spec: ClientOptimizer, lr: float) -> None:
        self.each = [_build(spec, lr, row) for row in zip(*stack.parameters, strict=True)]

    def step(self, gradients: Gradients, rows: int) -> None:
        for row, optimizer in enumerate(self.each[:rows]):
            _step(optimizer, [None if gradient is None else gradient[row] for gradient in gradients])


def move_to(optimizer: Optimizer, parameters: Sequence[Tensor]) -> None:
    """Make a row's optimizer that of the resident model, with its state."""
    group, state = optimizer.param_groups[0], optimizer.state
    for old, new in zip(group["params"], parameters, strict=True):
        if old in state:
            state[new] = state.pop(old)
    group["params"] = list(parameters)
