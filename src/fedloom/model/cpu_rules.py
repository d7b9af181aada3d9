"""Under `torch.vmap`, a few functions batched in ways that suit a CPU.

vmap's own rules copy images between a convolution and a pooling, and give a linear layer a transposed gradient. With
them, a step of LeNet-5 is no faster in a batch than alone.

A rule takes stacked tensors, and gives its result with the dimension that holds the rows. Or it gives None, which
leaves the call to vmap.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fedloom.model.cpu_linear import SharedLinear, StackedLinear

Batched = tuple[Tensor, int] | None
_FEW_CLASSES = 16
_COLOURS = 3
#: The order in memory that `_on_channels` gives to the dimensions of stacked images.
_SIDE_BY_SIDE = (1, 3, 4, 0, 2)


def _linear(_: Any, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Batched:
    if weight.ndim != 3 or (bias is not None and bias.ndim != 2) or torch.is_autocast_enabled("cpu"):
        return None
    if input.ndim == 3:
        return StackedLinear.apply(input, weight, bias), 0
    output = StackedLinear.apply(input.reshape(len(input), -1, input.shape[-1]), weight, bias)
    return output.view(*input.shape[:-1], output.shape[-1]), 0


def _shared_linear(_: Any, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Batched:
    if input.ndim < 2 or not SharedLinear.fits(input, weight):
        return None
    if bias is not None and (bias.shape != weight.shape[:1] or bias.dtype != weight.dtype):
        return None
    return SharedLinear.apply(input.flatten(0, -2), weight, bias).unflatten(0, input.shape[:-1]), 0


def _on_channels(function: Callable[[Tensor], Tensor], images: Tensor) -> Batched:
    """Lays the rows' channels side by side, and last in memory, where they fill the processor's vectors."""
    if images.ndim != 5:
        return None
    merged = images.transpose(0, 1).flatten(1, 2).contiguous(memory_format=torch.channels_last)
    return function(merged).unflatten(1, (len(images), -1)), 1


def _convolve(
    function: Any,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Batched:
    if groups == 1 and input.ndim == 5 and input.shape[2] == weight.shape[2] == _COLOURS:
        # oneDNN's quick kernel for the weights' gradient takes no groups of three channels. A blank fourth costs less.
        blank = (0, 0, 0, 0, 0, 1)
        input, weight = functional.pad(input, blank), functional.pad(weight, blank)
    settings = (None if bias is None else bias.flatten(), stride, padding, dilation, groups * len(weight))
    return _on_channels(lambda merged: function(merged, weight.flatten(0, 1), *settings), input)


def _pool(function: Any, input: Tensor, *args: Any, **kwargs: Any) -> Batched:
    return _on_channels(lambda merged: function(merged, *args, **kwargs), input)


class _Flattened(torch.autograd.Function):
    """Its gradient is laid out as the images are. A kernel that meets both layouts works value by value."""

    @staticmethod
    def forward(context: Any, images: Tensor) -> Tensor:
        context.shape = images.shape
        flat = images.new_empty(*images.shape[:2], images.shape[2:].numel())
        flat.view(images.shape).copy_(images)
        return flat

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        channels_last = gradient.reshape(context.shape).permute(_SIDE_BY_SIDE).contiguous()
        return channels_last.permute(3, 0, 4, 1, 2)


def _flatten(_: Any, input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Batched:
    if input.ndim != 5 or (start_dim, end_dim) != (1, -1):
        return None
    if input.is_contiguous() or not input.permute(_SIDE_BY_SIDE).is_contiguous():
        return None
    return _Flattened.apply(input), 0


def _cross_entropy(function: Any, input: Tensor, target: Tensor, **options: Any) -> Batched:
    """With few classes, a softmax is quicker across the examples. The options are those that torch passes on."""
    if options["reduction"] != "mean" or options["weight"] is not None:
        return None
    if options["size_average"] is not None or options["reduce"] is not None:  # older ways to choose the reduction
        return None
    if input.ndim != 3 or input.shape[2] > _FEW_CLASSES or target.is_floating_point():
        return None
    losses = function(input.mT, target, **options | {"reduction": "none"})
    return losses.sum(1) / (target != options["ignore_index"]).sum(1), 0


CPU_RULES: dict[Any, Callable[..., Batched]] = {
    functional.linear: _linear,
    functional.conv2d: _convolve,
    functional.max_pool2d: _pool,
    functional.avg_pool2d: _pool,
    functional.adaptive_avg_pool2d: _pool,
    torch.flatten: _flatten,
    Tensor.flatten: _flatten,
    functional.cross_entropy: _cross_entropy,
}
#: For calls in which only the first tensor is stacked, and all rows share the others.
SHARED_CPU_RULES: dict[Any, Callable[..., Batched]] = {functional.linear: _shared_linear}
