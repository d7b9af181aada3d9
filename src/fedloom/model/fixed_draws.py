"""Passes whose random numbers are constants, so that a batched pass can be compared with plain ones."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_DROPOUTS = {
    functional.dropout,
    functional.dropout1d,
    functional.dropout2d,
    functional.dropout3d,
    functional.alpha_dropout,
    torch.dropout,
}
#: What stands for each function's draws.
_CONSTANTS: dict[Any, float] = {
    **dict.fromkeys((torch.rand, torch.rand_like, Tensor.uniform_), 0.5),
    **dict.fromkeys((torch.randn, torch.randn_like, Tensor.normal_), 0.5),
    **dict.fromkeys((torch.bernoulli, Tensor.bernoulli, Tensor.bernoulli_), 1.0),
}


class FixedDraws(TorchFunctionMode):
    """Only the usual random functions are replaced, so a pass may still be random."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _DROPOUTS:
            return args[0] if args else kwargs["input"]
        result = function(*args, **kwargs)
        if function in _CONSTANTS:
            result.detach().fill_(_CONSTANTS[function])
        return result
