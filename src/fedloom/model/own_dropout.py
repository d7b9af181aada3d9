"""Dropout in a batched pass on a CPU, in which each client drops what it would drop alone.

Each row has a generator of its own. Their states are a tensor, so that a pass stays a function of its inputs.
"""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedloom.model import torch_private


def generators_of(seeds: Iterable[int]) -> Tensor:
    """The state of torch's generator after each of these seeds."""
    generator = torch.Generator()
    return torch.stack([generator.manual_seed(seed).get_state() for seed in seeds])


def _masks(generators: Tensor, shape: Sequence[int], keep: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A mask for each row, and the generators' next states."""
    masks = torch.empty(len(generators), *shape, dtype=dtype)
    generator = torch.Generator()
    states = []
    for mask, state in zip(masks, generators, strict=True):
        generator.set_state(state.clone())  # it reads a state from the start of its storage
        mask.bernoulli_(keep, generator=generator)
        states.append(generator.get_state())
    return masks.div_(keep), torch.stack(states)


def _shapes(generators: Tensor, shape: Sequence[int], keep: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return generators.new_empty((len(generators), *shape), dtype=dtype), torch.empty_like(generators)


# As an operator, it is a single kernel to the recorder and to the compiler.
_LIBRARY = torch.library.Library("fedloom", "FRAGMENT")
_LIBRARY.define("dropout_masks(Tensor generators, int[] shape, float keep, ScalarType dtype) -> (Tensor, Tensor)")
_LIBRARY.impl("dropout_masks", _masks, "CPU")
_LIBRARY.impl("dropout_masks", _shapes, "Meta")


class OwnDropout(TorchFunctionMode):
    """Enter it outside vmap. Any other random function draws from torch's generator, as it always does."""

    def __init__(self, generators: Tensor) -> None:
        super().__init__()
        self.has_drawn = False
        self._generators = generators

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_dropout = function is functional.dropout or (function is functional.dropout2d and args[0].ndim == 4)
        if is_dropout and kwargs["training"] and 0 < kwargs["p"] < 1 and self._sees_all_rows():
            (input,) = args
            shape = input.shape if function is functional.dropout else (*input.shape[:2], 1, 1)
            mask = self._mask(shape, 1 - kwargs["p"], input.dtype)
            return input.mul_(mask) if kwargs["inplace"] else input * mask
        return function(*args, **kwargs or {})

    def _sees_all_rows(self) -> bool:
        """In the vmap over the rows, which is the outermost one. A single row may run without it."""
        level = torch_private.transform_level()
        return level == 1 or (level is None and len(self._generators) == 1)

    def _mask(self, shape: Sequence[int], keep: float, dtype: torch.dtype) -> Tensor:
        self.has_drawn = True
        level = torch_private.transform_level()
        with torch_private.outside_transform() if level else nullcontext():
            masks, self._generators = torch.ops.fedloom.dropout_masks(self._generators, shape, keep, dtype)
        return torch_private.as_batched(masks, 0, level) if level else masks[0]


def dropping_with(generators: Tensor | None) -> AbstractContextManager[Any]:
    """Without generators, dropout is left to torch."""
    return nullcontext() if generators is None else OwnDropout(generators)
