"""Linear layers for several clients on a CPU, with the quickest kernels for their gradients."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedloom.model import torch_private

#: The multiplications from which oneDNN wins back the time that it takes to plan a product.
_LARGE_PRODUCT = 1 << 22


class GradientTerm(NamedTuple):
    """A term of a stacked weight's gradient, `left @ right`, that has not been multiplied out."""

    #: The weight's place among those given to `deferred_products`.
    place: int
    left: Tensor
    right: Tensor


class _Deferring:
    def __init__(self, weights: Sequence[Tensor]) -> None:
        self.products: list[GradientTerm] = []
        self._places = {weight.data_ptr(): place for place, weight in enumerate(weights)}
        self._memory = {weight.untyped_storage().data_ptr() for weight in weights}

    def takes(self, weight: Tensor, left: Tensor, right: Tensor) -> bool:
        place = self._places.get(weight.data_ptr())
        if place is None or not weight.is_leaf:
            return False
        if any(factor.untyped_storage().data_ptr() in self._memory for factor in (left, right)):
            return False  # the step would change it before its use
        self.products.append(GradientTerm(place, left, right.detach()))
        return True


_deferring: ContextVar[_Deferring | None] = ContextVar("deferring", default=None)


@contextmanager
def deferred_products(weights: Sequence[Tensor]) -> Iterator[list[GradientTerm]]:
    """Inside, a backward pass leaves linear layers out of these weights' gradients, and lists their products.

    Plain SGD can add a product straight to its weight. That spares it writing and reading the largest gradients.
    """
    deferring = _Deferring(weights)
    token = _deferring.set(deferring)
    try:
        yield deferring.products
    finally:
        _deferring.reset(token)


class StackedLinear(torch.autograd.Function):
    """`baddbmm`, with the weight's gradient laid out as the weight is."""

    @staticmethod
    def forward(context: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(input, weight)
        return torch.bmm(input, weight.mT) if bias is None else torch.baddbmm(bias.unsqueeze(1), input, weight.mT)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = context.saved_tensors
        needed = context.needs_input_grad
        deferring = _deferring.get()
        is_deferred = needed[1] and deferring is not None and deferring.takes(weight, gradient.mT, input)
        return (
            torch.bmm(gradient, weight) if needed[0] else None,
            torch.bmm(gradient.mT, input) if needed[1] and not is_deferred else None,
            gradient.sum(1) if needed[2] else None,
        )


class SharedLinear(torch.autograd.Function):
    """For one weight and a matrix of all clients' inputs. On AMD's processors, oneDNN is twice as fast as MKL."""

    @staticmethod
    def fits(input: Tensor, weight: Tensor) -> bool:
        is_large = weight.ndim == 2 and input.numel() * len(weight) >= _LARGE_PRODUCT
        is_float = input.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        may_run = torch.backends.mkldnn.is_available() and not torch_private.kernels_are_watched()  # it is not aten's
        return is_large and is_float and may_run and weight.layout == torch.strided

    @staticmethod
    def forward(context: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(input, weight)
        return torch_private.onednn_linear(input, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = context.saved_tensors
        needed = context.needs_input_grad
        return (
            torch_private.onednn_linear(gradient, weight.T) if needed[0] else None,
            torch_private.onednn_linear(gradient.T, input.T) if needed[1] else None,
            gradient.sum(0) if needed[2] else None,
        )
