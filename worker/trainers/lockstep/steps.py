"""What follows a stack's gradients in each step: clipping, the algorithm's correction, and the optimizer."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fedloom.config.training import ClientOptimizer
from fedloom.correction import Correction
from fedloom.model import optimizers
from fedloom.model.layout import Layout
from fedloom.model.vmap_rules import UnbatchableError
from fedloom.worker.trainers.lockstep.stack import Gradients, Stack


def clip(gradients: Gradients, bound: float) -> None:
    """As `clip_grad_norm_` does, for each row."""
    found = [gradient for gradient in gradients if gradient is not None]
    # The added dimension gives a scalar parameter one to take the norm over.
    norms = [torch.linalg.vector_norm(gradient[..., None], dim=[*range(1, gradient.ndim + 1)]) for gradient in found]
    row_norms = torch.linalg.vector_norm(torch.stack(norms), dim=0)
    factors = (bound / (row_norms + 1e-6)).clamp(max=1)
    for gradient in found:
        gradient.mul_(factors.view(-1, *[1] * (gradient.ndim - 1)))


class Corrections:
    """The corrections of a stack's clients. They must differ only in the values of their tensors."""

    def __init__(self, stack: Stack, layout: Layout, start: Tensor | None, each: Sequence[Correction]) -> None:
        """`start` is the global model's flat parameters."""
        forms = {(one.pull or 0, one.shift is None, one.sums is None) for one in each}
        if len(forms) > 1:
            raise UnbatchableError("the algorithm's corrections differ in their pull, or in which tensors they have")
        self._stack = stack
        self._entries = layout.entries["parameters"]
        self._pull = each[0].pull or 0
        self._starts: list[Tensor] = []
        if self._pull and start is not None:
            pairs = zip(layout.split(start), stack.parameters, strict=False)  # each client's own parameters come last
            self._starts = [view.to(parameter.dtype) for view, parameter in pairs]
        shifts = [one.shift for one in each if one.shift is not None]
        self._shifts = self._split(torch.stack(shifts)) if shifts else []
        self._own_sums = [one.sums for one in each if one.sums is not None]
        self._stacked_sums = torch.stack(self._own_sums) if self._own_sums else None
        self._sums = [] if self._stacked_sums is None else self._split(self._stacked_sums)

    def _split(self, rows: Tensor) -> list[Tensor]:
        """For each parameter, a stacked view of these flat rows."""
        count, width = rows.shape
        return [rows.as_strided((count, *one.shape), (width, *one.strides), one.offset) for one in self._entries]

    def apply(self, gradients: Gradients, rows: int) -> None:
        """Correct the gradients of the first `rows` rows, which are those still in training."""
        if not (self._starts or self._shifts or self._sums):
            return
        for index in range(len(self._entries)):
            parameter = self._stack.parameters[index][:rows]
            gradient = gradients[index]
            if self._sums and gradient is not None:
                self._sums[index][:rows].add_(gradient)
            corrected = torch.zeros_like(parameter) if gradient is None else gradient
            if self._starts:
                corrected.add_(parameter - self._starts[index], alpha=self._pull)
            if self._shifts:
                corrected.add_(self._shifts[index][:rows])
            # A parameter that this step did not use gets a gradient only if its correction is not zero.
            if gradient is None and corrected.any():
                is_corrected = corrected.reshape(rows, -1).any(1)
                if not is_corrected.all():
                    raise UnbatchableError("an unused parameter is corrected for some clients alone")
                gradients[index] = corrected

    def hand_back(self) -> None:
        """Give each client's correction its sums."""
        if self._stacked_sums is not None:
            for own, row in zip(self._own_sums, self._stacked_sums, strict=True):
                own.copy_(row)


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
