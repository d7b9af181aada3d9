"""One pass through a model for several clients, by `torch.vmap`. A stacked tensor has a row for each client."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedloom.model import torch_private
from fedloom.model.tensors import map_tensors
from fedloom.model.vmap_rules import UnbatchableError, VmapRules


def _plain_value(leaf: Any) -> Any:
    if not isinstance(leaf, str | bytes | int | float | None):
        raise UnbatchableError(
            f"a batch holds a {type(leaf).__name__}, and not tuples, dicts or dataclasses of tensors"
        )
    return leaf


def signature(batch: Any, skipped_dimensions: int = 0) -> str:
    """A text that is equal for batches that can be stacked."""

    def shape_and_dtype(tensor: Tensor) -> Any:
        return (*tensor.shape[skipped_dimensions:], tensor.dtype)

    return repr(map_tensors(shape_and_dtype, batch, _plain_value))


def flattened(nest: Any) -> list[Tensor]:
    """Its tensors, in the order in which `refilled` puts them back."""
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, nest)
    return found


def refilled(nest: Any, tensors: Sequence[Tensor]) -> Any:
    """A copy of `nest` with these tensors in the places of its own."""
    rest = iter(tensors)
    return map_tensors(lambda _: next(rest), nest)


def stacked(batches: Sequence[Any]) -> Any:
    columns = zip(*map(flattened, batches), strict=True)
    return refilled(batches[0], [torch.stack(column) for column in columns])


def row_of(nest: Any, index: int) -> Any:
    return map_tensors(lambda tensor: tensor[index], nest)


def for_each_row(function: Callable[[Any], Any], nest: Any, device: torch.device) -> Any:
    """What `function` gives for each row of `nest`, stacked. Each row gets random numbers of its own from torch."""
    given = None

    def flat(*tensors: Tensor) -> list[Tensor]:
        nonlocal given
        with VmapRules(device):
            given = function(refilled(nest, tensors))
        return flattened(given)

    # Before torch 2.14, CUDA's fused attention takes a batched tensor for one that needs no gradient.
    with sdpa_kernel(SDPBackend.MATH) if device.type == "cuda" else nullcontext():
        results = torch.vmap(flat, randomness="different")(*flattened(nest))
    return refilled(given, results)


class Slots:
    """The places at which a module holds some of its parameters and buffers. A tied one has several."""

    def __init__(self, module: nn.Module, tensors: Sequence[Tensor]) -> None:
        places: dict[int, list[tuple[Any, str]]] = {id(tensor): [] for tensor in tensors}
        self._places = list(places.values())
        if not tensors:
            return
        for owner in module.modules():
            for table in (torch_private.own_parameters(owner), torch_private.own_buffers(owner)):
                for name, tensor in table.items():
                    if id(tensor) in places:
                        places[id(tensor)].append((table, name))

    def held(self) -> list[Any]:
        return [table[name] for (table, name), *_ in self._places]

    def _put(self, tensors: Sequence[Tensor]) -> None:
        for places, tensor in zip(self._places, tensors, strict=True):
            for table, name in places:
                table[name] = tensor

    @contextmanager
    def holding(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        """Like `torch.func.functional_call`, but for all of a task's methods, and in a tenth of the time."""
        before = self.held()
        self._put(tensors)
        try:
            yield
        finally:
            self._put(before)
