"""The weights of several clients side by side, and their gradients from batched passes."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedloom.evaluation.means import Loss
from fedloom.evaluation.metrics import Totals
from fedloom.evaluation.together import Computed, Together
from fedloom.model import torch_private
from fedloom.model.batched import Slots
from fedloom.model.own_dropout import dropping_with
from fedloom.model.vmap_rules import UnbatchableError
from fedloom.worker.trainers.context import TrainingContext
from fedloom.worker.trainers.lockstep.feed import StackedBatch

#: For each of the model's trained parameters: stacked, or None if it has no gradient.
Gradients = list[Tensor | None]


class PureResult(NamedTuple):
    gradients: Gradients
    #: Copies of the buffers, as the pass has left them.
    buffers: list[Tensor]
    computed: Computed


def _repeated(tensor: Tensor, rows: int) -> Tensor:
    """A stack of copies. Each row keeps the tensor's memory format, such as channels_last."""
    strides = (tensor.numel(), *torch.empty_like(tensor).stride())
    return tensor.new_empty_strided((rows, *tensor.shape), strides).copy_(tensor)


class Stack:
    def __init__(self, context: TrainingContext, rows: int) -> None:
        """Each row starts as a copy of the resident model."""
        model = context.model
        self._model = model
        buffers = list(model.module.buffers())
        self._trained = [tensor.detach() for tensor in model.trained]
        self._buffers = Slots(model.module, buffers)
        #: The model's trained parameters, and then its buffers.
        self.tensors = [_repeated(tensor.detach(), rows) for tensor in self._resident()]
        self.parameters = self.tensors[: len(model.trained)]
        self._learning = [index for index, parameter in enumerate(model.trained) if parameter.requires_grad]
        self._context = context
        self._together = self._new_together(context.loss)

    def _new_together(self, loss: Loss | None = None) -> Together:
        context, model = self._context, self._model
        own = [*model.trained, *self._buffers.held()]
        return Together(context.job, context.task, model, context.metrics, own, loss=loss)

    @cached_property
    def _rows(self) -> list[tuple[Tensor, ...]]:
        return list(zip(*(tensor.unbind() for tensor in self.tensors), strict=True))

    def _resident(self) -> list[Tensor]:
        return self._trained + self._buffers.held()  # a pass may have assigned another tensor to a buffer

    def take(self, row: int) -> None:
        """Copy the resident model into a row."""
        torch_private.copy_each_to(self._rows[row], self._resident())

    def give(self, row: int) -> None:
        """Copy a row into the resident model."""
        torch_private.copy_each_to(self._resident(), self._rows[row])

    def deltas(self) -> Tensor:
        """Each row's delta from the resident model, flat."""
        flats = [
            torch.sub(start, rows, out=torch.empty_like(rows)).as_strided(
                (len(rows), start.numel()), (start.numel(), 1)
            )
            for rows, start in zip(self.parameters, self._trained, strict=True)
        ]
        return torch.cat(flats, dim=1)

    def mean_delta(self, shares: Sequence[float]) -> Tensor:
        """The rows' mean delta from the resident model, flat. It overwrites the rows."""
        delta = self._model.layout.zeros(device=self._model.device)
        factors = torch.tensor(shares, dtype=delta.dtype).to(delta.device)
        for entry, rows, start in zip(
            self._model.layout.entries["parameters"], self.parameters, self._trained, strict=True
        ):
            differences = torch.sub(start, rows, out=rows).as_strided((len(rows), entry.size), (entry.size, 1))
            # Not a matrix product, which `client.tf32` would round.
            torch.sum(differences.mul_(factors[:, None]), 0, out=delta[entry.offset : entry.offset + entry.size])
        return delta

    def gradients(self, part: StackedBatch, totals: Sequence[Totals]) -> Gradients:
        """The gradients of the part's rows. Each client's metrics are added to its `totals`."""
        weights = self._weights(part)
        learning = [weights[index].requires_grad_() for index in self._learning]
        with dropping_with(part.generators):
            passed = self._together.forward(part.batch, part.examples, totals[part.rows], weights)
        gradients = self._backward(passed.loss, learning)
        self._assign(passed.assigned, weights)
        return gradients

    def _weights(self, part: StackedBatch) -> list[Tensor]:
        return [tensor[part.rows] for tensor in self.tensors]

    def pure_pass(self, inputs: tuple[Any, Tensor | None], examples: int, weights: Sequence[Tensor]) -> PureResult:
        """It changes no argument. It probes the loss anew, so as to have no past."""
        parameters = [tensor.detach() for tensor in weights[: len(self.parameters)]]
        buffers = [tensor.clone() for tensor in weights[len(self.parameters) :]]
        learning = [parameters[index].requires_grad_() for index in self._learning]
        batch, generators = inputs
        with dropping_with(generators):
            computed = self._new_together().compute(batch, examples, parameters + buffers)
        return PureResult(self._backward(computed.measured.loss, learning), buffers, computed)

    def settle(
        self,
        result: PureResult,
        weights: Sequence[Tensor],
        totals: Sequence[Totals],
        untraced: AbstractContextManager[None],
    ) -> Gradients:
        """Do the rest of what `gradients` does. Whatever may draw random numbers runs inside `untraced`."""
        self._copy_buffers(result, weights)
        with untraced if result.computed.reading is None else nullcontext():
            passed = self._together.count(result.computed, totals, weights)
        self._assign(passed.assigned, weights)
        return result.gradients

    def keep_buffers(self, result: PureResult, weights: Sequence[Tensor]) -> None:
        self._copy_buffers(result, weights)
        self._assign(result.computed.assigned, weights)

    def _copy_buffers(self, result: PureResult, weights: Sequence[Tensor]) -> None:
        for own, changed in zip(weights[len(self.parameters) :], result.buffers, strict=True):
            own.copy_(changed)

    def _backward(self, losses: Tensor, learning: Sequence[Tensor]) -> Gradients:
        gradients: Gradients = [None] * len(self.parameters)
        found = torch.autograd.grad(losses.sum(), learning, allow_unused=True)
        for index, gradient in zip(self._learning, found, strict=True):
            gradients[index] = gradient
        return gradients

    def _assign(self, assigned: Mapping[int, Tensor], weights: Sequence[Tensor]) -> None:
        for index, tensor in assigned.items():
            if index < len(self.parameters) or tensor is None or tensor.shape != weights[index].shape:
                raise UnbatchableError("a pass replaces a parameter, or changes the shape of a buffer")
            weights[index].copy_(tensor.detach())

    def joined(self, parts: Sequence[Gradients]) -> Gradients:
        """The parts' gradients as one. Each is laid out as its parameter is, and may be changed in place."""
        joined: Gradients = []
        seen = set()
        for parameter, *pieces in zip(self.parameters, *parts, strict=True):
            found = [piece.to_dense() for piece in pieces if piece is not None]
            if not found:
                joined.append(None)
                continue
            if len(found) < len(pieces):
                raise UnbatchableError("a step reaches some parameters for some clients alone")
            gradient = torch.cat(found) if len(found) > 1 else found[0]
            # Two parameters get one tensor as their gradient if the model only adds them.
            is_shared = gradient.data_ptr() in seen
            if is_shared or gradient.stride() != parameter.stride():
                gradient = torch.empty_like(parameter[: len(gradient)]).copy_(gradient)
            seen.add(gradient.data_ptr())
            joined.append(gradient)
        return joined
