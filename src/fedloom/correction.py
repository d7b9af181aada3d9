"""A correction: what an algorithm adds to each of a client's gradients."""

from typing import NamedTuple

import torch
from torch import Tensor

from fedloom.errors import UnskippableError
from fedloom.model.flat import FlatModel
from fedloom.model.tensors import Tensors


class Correction(NamedTuple):
    """In each step, the optimizer gets g + `pull`·(local − global) + `shift` in place of the gradient g.

    It covers the parameters that clients share, and comes after `client.clip` and the noise of DP-SGD. Its tensors are
    flat, like `client.message["parameters"]`, and on the same device.
    """

    pull: float | None = None
    shift: Tensor | None = None
    #: Each step adds its uncorrected gradient g to this tensor.
    sums: Tensor | None = None


def check_correction(correction: object, model: FlatModel) -> Correction:
    """Gives what the algorithm's `gradient_correction` gave, if that fits the model."""
    if not isinstance(correction, Correction):
        raise UnskippableError(
            f"the algorithm's gradient_correction() gave a {type(correction).__name__}. Return a fedloom.Correction."
        )
    if not isinstance(correction.pull, int | float | None):
        raise UnskippableError(f"a Correction's pull is a {type(correction.pull).__name__}. Give it one number.")
    size = model.layout.sizes["parameters"]
    for name, tensor in (("shift", correction.shift), ("sums", correction.sums)):
        if tensor is None or (isinstance(tensor, Tensor) and tensor.shape == (size,)):
            continue
        found = f"has the shape {list(tensor.shape)}" if isinstance(tensor, Tensor) else "is no tensor"
        raise UnskippableError(
            f"a Correction's {name} {found}. Make it flat with {size} values, like client.message['parameters']. "
            "Under cluster.parallel, name the tensors that it is made from in the algorithm's parameter_shaped."
        )
    return correction


class Corrector:
    """Applies one client's correction to the resident model. Lockstep applies it to many clients at once instead."""

    def __init__(self, correction: Correction, model: FlatModel, message: Tensors) -> None:
        self.correction = check_correction(correction, model)
        self.applied = False
        self._parameters = model.parameters
        split = model.layout.split
        self._shifts = [] if correction.shift is None else split(correction.shift)
        self._sums = [] if correction.sums is None else split(correction.sums)
        self._global: list[Tensor] = []
        if correction.pull is not None:
            pairs = zip(split(message["parameters"]), model.parameters, strict=True)
            self._global = [view.to(parameter.dtype) for view, parameter in pairs]

    @torch.no_grad()
    def apply(self) -> None:
        self.applied = True
        if self._sums:
            self._add_to_sums()
        if self.correction.pull is not None:
            self._pull(self.correction.pull)
        if self._shifts:
            self._shift()

    def _add_to_sums(self) -> None:
        for parameter, total in zip(self._parameters, self._sums, strict=True):
            if parameter.grad is not None:
                total.add_(parameter.grad)

    def _pull(self, strength: float) -> None:
        for parameter, start in zip(self._parameters, self._global, strict=True):
            distance = parameter - start
            if parameter.grad is not None:
                parameter.grad = distance.mul_(strength).add_(parameter.grad)
            elif distance.any():  # unused in this step, but moved by an earlier one
                parameter.grad = distance.mul_(strength)

    def _shift(self) -> None:
        for parameter, shift in zip(self._parameters, self._shifts, strict=True):
            if parameter.grad is not None:
                parameter.grad = parameter.grad.to_dense().add_(shift)
            elif shift.any():  # unused in this step, but not in an earlier round or by other clients
                parameter.grad = shift.to(parameter.dtype, copy=True)
