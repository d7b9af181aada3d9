"""The rows of embeddings that no example can train. They get no noise either, so they stay as they are."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedloom.model.tensors import tensors_in


def _padding_of(function: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Tensor | None, int | None]:
    """The table that a call looks rows up in, and its padding row."""
    if function in (functional.embedding, functional.embedding_bag):  # they pass all else on by keyword
        table = args[1]
        row = kwargs.get("padding_idx")
        return table, None if row is None else row % len(table)
    if function is torch.embedding and len(args) > 2:
        return args[0], args[2] if args[2] >= 0 else None
    return None, None


class PaddingRows(TorchFunctionMode):
    """Watches a forward pass. A table with any other use, as by a tied output layer, trains all its rows."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._uses: dict[int, set[int | None]] = {id(parameter): set() for parameter in parameters}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if any(tensor.requires_grad for tensor in tensors_in(result)):
            table, row = _padding_of(function, args, kwargs)
            for tensor in tensors_in([args, kwargs]):
                if id(tensor) in self._uses:
                    self._uses[id(tensor)].add(row if tensor is table else None)
        return result

    def found(self) -> dict[int, int]:
        """By its id, the padding row of each parameter whose every use has that same padding row."""
        found = {}
        for key, rows in self._uses.items():
            if len(rows) == 1:
                (row,) = rows
                if row is not None:
                    found[key] = row
        return found
