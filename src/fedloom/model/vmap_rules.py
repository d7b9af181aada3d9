"""Functions that `torch.vmap` must not batch in its own way: some come out wrong, and some are slow on a CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedloom.model import torch_private
from fedloom.model.cpu_rules import CPU_RULES, SHARED_CPU_RULES

#: These may fail on images whose channels come last in memory. `group_norm` does so in torch 2.11.
_BOUND_TO_LAYOUT = (Tensor.view, Tensor.view_as, functional.group_norm)


class UnbatchableError(Exception):
    """Why some clients cannot share a pass."""


def _embedding(
    input: Tensor, weight: Tensor, padding_idx: int | None = None, max_norm: float | None = None, **options: Any
) -> Tensor:
    """vmap lays the clients' tables end to end, and so finds the padding row of the first one alone."""
    if max_norm is not None:
        raise UnbatchableError("an embedding with max_norm changes a parameter in its forward pass")
    vectors = functional.embedding(input, weight, **options)
    if padding_idx is None:
        return vectors
    is_padding = input == padding_idx % len(weight)
    return torch.where(is_padding.unsqueeze(-1), vectors.detach(), vectors)


def _raw_embedding(
    weight: Tensor, indices: Tensor, padding_idx: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Tensor:
    padding = None if padding_idx < 0 else padding_idx
    return _embedding(indices, weight, padding, scale_grad_by_freq=scale_grad_by_freq, sparse=sparse)


_CORRECTED: dict[Any, Callable[..., Tensor]] = {functional.embedding: _embedding, torch.embedding: _raw_embedding}


class VmapRules(TorchFunctionMode):
    """Applies the rules. Make it inside the vmap that they are for."""

    def __init__(self, device: torch.device) -> None:
        self._level = torch_private.transform_level()
        self._faster = CPU_RULES if device.type == "cpu" else {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _CORRECTED:
            return _CORRECTED[function](*args, **kwargs)
        if function in self._faster:
            result = self._apply(function, args, kwargs)
            if result is not None:
                return result
        try:
            return function(*args, **kwargs)
        except RuntimeError:
            if function not in _BOUND_TO_LAYOUT:
                raise
            # The model expects contiguous images, and the CPU's rules leave their channels last.
            return function(args[0].contiguous(), *args[1:], **kwargs)

    def _apply(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """The result of the faster rule, or None if the call must be left to vmap."""
        if torch_private.transform_level() != self._level:  # the model uses torch.func itself
            return None
        if any(isinstance(one, Tensor) for one in kwargs.values()):
            return None
        with torch_private.outside_transform():
            rows = [torch_private.rows_of(one, self._level) if isinstance(one, Tensor) else one for one in args]
            shared = [row is None for row, one in zip(rows, args, strict=True) if isinstance(one, Tensor)]
            if not any(shared):
                found = self._faster[function](function, *rows, **kwargs)
            elif function in SHARED_CPU_RULES and not shared[0] and all(shared[1:]):
                found = SHARED_CPU_RULES[function](function, rows[0], *args[1:], **kwargs)
            else:
                return None
        return None if found is None else torch_private.as_batched(*found, self._level)
