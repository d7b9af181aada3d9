"""Matrix products of 16-bit tensors, on a CPU for which torch has no fast kernel.

Its fallback is many times as slow as to multiply in float32 and round the result, which is all that a fast kernel does.
The weights, and what the backward pass keeps of them, stay in 16 bits.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedloom.model import torch_private

_SHORT = (torch.bfloat16, torch.float16)
#: The most values of a weight that are in float32 at once.
_BLOCK = 1 << 20
#: For so few tokens, as in generation, reading the weight is the cost, and torch's own kernel reads it once.
_FEW_ROWS = 4
_ATTENTION = {torch.matmul, Tensor.matmul, torch.bmm, torch.baddbmm, nn.functional.scaled_dot_product_attention}


def lacks_kernels(dtype: torch.dtype) -> bool:
    return dtype in _SHORT and not torch_private.has_cpu_kernels(dtype)


def upcast_products(model: nn.Module) -> None:
    """Have the model multiply in float32 whenever it is on the CPU."""
    for part in _parts(model):
        part.register_forward_pre_hook(_enter, prepend=True)
        part.register_forward_hook(_leave, always_call=True)


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    """The head, and each block's attention and MLP. Checkpointing runs a block again without the block's own hooks."""
    for child in module.children():
        if isinstance(module, nn.ModuleList) or any(isinstance(one, nn.ModuleList) for one in child.modules()):
            yield from _parts(child)
        elif any(weight.ndim > 1 for weight in child.parameters()):
            yield child


def _enter(module: nn.Module, args: Any) -> None:
    if torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
        return
    if (weight := next(module.parameters(), None)) is not None and weight.is_cpu:
        _Upcasting().__enter__()


def _leave(module: nn.Module, args: Any, output: Any) -> None:
    if not torch.compiler.is_compiling() and isinstance(torch_private.innermost_function_mode(), _Upcasting):
        _Upcasting().__exit__(None, None, None)


class _Upcasting(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.linear and not kwargs and _are_slow(*args):
            return _linear(*args)
        if func is torch.addmm and not kwargs and _are_slow(*args):  # GPT-2's layers
            bias, inputs, weight = args
            return _linear(inputs, weight.T, bias)
        if func in _ATTENTION and "out" not in kwargs and _are_slow(*args[:2]):
            wide = func(*map(_widened, args), **{name: _widened(value) for name, value in kwargs.items()})
            return wide.to(args[0].dtype)
        return func(*args, **kwargs)


def _is_short(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in _SHORT


def _are_slow(*tensors: Tensor | None) -> bool:
    given = [tensor for tensor in tensors if tensor is not None]
    return bool(given) and all(_is_short(tensor) and tensor.is_cpu for tensor in given)


def _widened(value: Any) -> Any:
    return value.float() if _is_short(value) else value


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not torch.is_grad_enabled() and weight.is_contiguous() and inputs.shape[:-1].numel() <= _FEW_ROWS:
        return nn.functional.linear(inputs, weight, bias)
    trains = weight.requires_grad or (bias is not None and bias.requires_grad)
    if trains and torch_private.transform_level():  # DP-SGD must see this call, or it forms each example's gradient
        return nn.functional.linear(inputs, weight, bias)
    return _Linear.apply(inputs, weight, bias)


class _Linear(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        wide = inputs.float()
        blocks = weight.split(_rows(weight))
        biases = [None] * len(blocks) if bias is None else bias.float().split(_rows(weight))
        return _joined(
            [
                nn.functional.linear(wide, block.float(), offset).to(inputs.dtype)
                for block, offset in zip(blocks, biases, strict=True)
            ],
            dim=-1,
        )

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor | None], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0] if ctx.needs_input_grad[1] else None, inputs[1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        inputs, weight = ctx.saved_tensors
        flat = gradient.flatten(end_dim=-2) if gradient.ndim > 1 else gradient[None]
        parts = flat.split(_rows(weight), dim=1)
        of_inputs = of_weight = of_bias = None
        if ctx.needs_input_grad[0]:
            blocks = weight.split(_rows(weight))
            total = parts[0].float() @ blocks[0].float()
            for part, block in zip(parts[1:], blocks[1:], strict=True):
                total = total.addmm(part.float(), block.float())
            of_inputs = total.to(gradient.dtype).view(*gradient.shape[:-1], weight.shape[1])
        if ctx.needs_input_grad[1]:
            wide = inputs.reshape(len(flat), weight.shape[1]).float()
            of_weight = _joined([(part.float().T @ wide).to(weight.dtype) for part in parts], dim=0)
        if ctx.needs_input_grad[2]:
            of_bias = flat.sum(dim=0)
        return of_inputs, of_weight, of_bias


def _rows(weight: Tensor) -> int:
    return max(1, _BLOCK // weight.shape[1])


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)
