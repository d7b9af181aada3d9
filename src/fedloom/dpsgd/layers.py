"""The functions whose weight's gradient is a product of their input and the gradient of their output.

Each rule takes the function's arguments, and gives None for a call that it does not cover.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fedloom.dpsgd.factors import Product


class Call(NamedTuple):
    input: Tensor
    weight: Tensor
    bias: Tensor | None
    #: From the input, and the gradient of the output with its features last. Both have a row for each example.
    product: Callable[[Tensor, Tensor], Product]
    #: Where the output has its features.
    features: int = -1


def _by_position(rows: Tensor) -> Tensor:
    return rows.reshape(len(rows), -1, rows.shape[-1])


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Call | None:
    if weight.ndim != 2:
        return None
    return Call(input, weight, bias, lambda inputs, outward: Product(outward, _by_position(inputs)))


def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *factors: Any, **options: Any) -> Call | None:
    """GPT-2's linear layers call it, with their weight transposed."""
    if factors or options:
        return None
    return Call(mat1, mat2, input, Product)


def _embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    scale_grad_by_freq: bool = False,
    **_: Any,
) -> Call | None:
    if max_norm is not None or scale_grad_by_freq:
        return None

    def product(inputs: Tensor, outward: Tensor) -> Product:
        ids = inputs.reshape(len(inputs), -1).long()
        if padding_idx is not None:
            outward = outward.masked_fill((ids == padding_idx % len(weight))[..., None], 0)
        return Product(ids, outward)

    return Call(input, weight, None, product)


def _convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Call | None:
    if groups != 1:
        return None
    kernel = weight.shape[2:]

    def each(value: Any) -> list[int]:
        values = list(value) if isinstance(value, Sequence) else [value]
        return values * len(kernel) if len(values) == 1 else values

    spans = [step * (size - 1) + 1 for step, size in zip(each(dilation), kernel, strict=True)]
    if padding == "same":
        margins = [((span - 1) // 2, span // 2) for span in spans]
    else:
        margins = [(margin, margin) for margin in each(0 if padding == "valid" else padding)]
    patches = partial(_patches, margins=margins, spans=spans, strides=each(stride), dilations=each(dilation))
    return Call(input, weight, bias, lambda inputs, outward: Product(outward, patches(inputs)), -len(kernel) - 1)


def _patches(
    inputs: Tensor, margins: list[tuple[int, int]], spans: list[int], strides: list[int], dilations: list[int]
) -> Tensor:
    """What the kernel sees at each position, in the order of the weight's values."""
    dims = len(spans)
    windows = inputs.reshape(-1, *inputs.shape[-dims - 1 :])
    windows = functional.pad(windows, [side for margin in reversed(margins) for side in margin])
    for dim, (span, stride, dilation) in enumerate(zip(spans, strides, dilations, strict=True), 2):
        windows = windows.unfold(dim, span, stride)[..., ::dilation]
    # With the positions last, the copy takes long runs of neighbouring values.
    columns = windows.permute(1, *range(dims + 2, 2 * dims + 2), 0, *range(2, dims + 2))
    return columns.reshape(columns.shape[: dims + 1].numel(), len(inputs), -1).permute(1, 2, 0)


RULES: dict[Any, Callable[..., Call | None]] = {
    functional.linear: _linear,
    torch.addmm: _addmm,
    functional.embedding: _embedding,
    functional.conv1d: _convolution,
    functional.conv2d: _convolution,
    functional.conv3d: _convolution,
}
