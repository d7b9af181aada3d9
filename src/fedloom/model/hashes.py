"""Noticing that tensors have changed, with no copy of them. Every check of frozen weights compares these hashes."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fedloom.model.tensors import as_bytes

_WORDS_AT_ONCE = 1 << 20
#: By the size of a tensor's items. Larger items are read as several int32.
_WORD_TYPES = {1: torch.uint8, 2: torch.int16}


def quick_hash(tensor: Tensor) -> int:
    """A sum of the tensor's bits, each word weighted by its place. It is exact, and made on the tensor's device."""
    if hasattr(tensor, "to_local"):  # a sharded tensor
        tensor = tensor.detach().to_local()  # type: ignore[attr-defined]
    words = as_bytes(tensor).view(_WORD_TYPES.get(tensor.dtype.itemsize, torch.int32))
    odd_numbers = torch.arange(1, 2 * min(len(words), _WORDS_AT_ONCE) + 1, 2, device=words.device)
    # Multiplying in place is eight times as fast as a product of two dtypes, which takes fresh memory twice.
    wide = torch.empty_like(odd_numbers)
    sums = [wide[: len(part)].copy_(part).mul_(odd_numbers[: len(part)]).sum() for part in words.split(_WORDS_AT_ONCE)]
    return hash(tuple(torch.stack(sums).tolist()))


def has_values(tensor: Tensor) -> bool:
    return tensor.numel() > 0 and not tensor.is_meta


class Hashes:
    """Of some named tensors, as they are now."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._hashes = {name: quick_hash(tensor) for name, tensor in tensors.items() if has_values(tensor)}

    def changed_since(self, earlier: "Hashes") -> list[str]:
        """The names of the tensors that are new, or that have other values."""
        return [name for name, value in self._hashes.items() if earlier._hashes.get(name) != value]
