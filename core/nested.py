"""Batches, outputs and targets: tensors inside any nest of containers."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """`value` with `function` applied to each tensor. Everything else passes through."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, PackedSequence):  # its batch_sizes must stay on the CPU
        data, sizes, *indices = value
        return PackedSequence(function(data), sizes, *map_tensors(function, indices))
    if isinstance(value, tuple | list):
        items = [map_tensors(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        mapped = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            mapped[key] = map_tensors(function, item)
        return mapped
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        mapped_fields = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(mapped_fields, field.name, map_tensors(function, getattr(value, field.name)))
        return mapped_fields
    return value


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from tensors_in(getattr(value, field.name))


def to_device(value: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return value

    def move(tensor: Tensor) -> Tensor:
        if device.type == "cuda" and tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested:
            # pin_memory() keeps the strides, and so refuses an expanded tensor.
            return torch.empty_like(tensor, pin_memory=True).copy_(tensor).to(device, non_blocking=True)
        return tensor.to(device)

    return map_tensors(move, value)
