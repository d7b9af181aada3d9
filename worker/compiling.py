"""`client.compile`: the model through `torch.compile`, with kernels that do not depend on earlier clients."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from fedloom.errors import UnskippableError
from fedloom.job import ClientSettings

Result = TypeVar("Result")
_MAX_SHAPES = 32


class Compiled:
    """Kernels for dynamic shapes are tuned to the first shapes that a worker met, and so are their last bits.
    So a deterministic job compiles each shape apart, and runs a client's short last batch uncompiled."""

    def __init__(self, module: nn.Module, settings: ClientSettings) -> None:
        self._module, self._settings = module, settings
        options: dict[str, Any] = {"deterministic": settings.deterministic}
        self._compiled: Any = torch.compile(module, dynamic=False if settings.deterministic else None, options=options)

    def run(self, forward: Callable[[nn.Module], Result], examples: int) -> Result:
        if not self._settings.deterministic:
            return forward(self._compiled)
        if examples < self._settings.batch_size:
            return forward(self._module)
        try:
            # Past the limit torch would go on uncompiled, for whichever shapes came late.
            with torch._dynamo.config.patch(recompile_limit=_MAX_SHAPES, fail_on_recompile_limit_hit=True):
                return forward(self._compiled)
        except torch._dynamo.exc.FailOnRecompileLimitHit:
            raise UnskippableError(
                f"client.compile has compiled the model {_MAX_SHAPES} times, once for each shape of batch. Pad batches "
                "to a few shapes, or set client.deterministic: false to compile once for all."
            ) from None
