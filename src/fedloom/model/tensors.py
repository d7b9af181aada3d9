"""Named tensors, their bytes, and tensors inside any nest of containers."""

import copy
import dataclasses
import hashlib
import json
import math
import struct
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

Tensors = dict[str, Tensor]

#: The dtypes that can be sent and stored, under their safetensors names.
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def as_bytes(tensor: Tensor) -> Tensor:
    """The tensor's values as flat bytes: a view, unless it is not contiguous."""
    flat = tensor.detach().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)


def memory_of(tensor: Tensor) -> memoryview:
    return as_bytes(tensor).cpu().numpy().data


def payload(tensors: Mapping[str, Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def is_finite(tensor: Tensor) -> bool:
    if not tensor.is_floating_point():
        return True
    # A sum reads the tensor once and allocates nothing. Only its own overflow needs a second look.
    return math.isfinite(tensor.sum().item()) or bool(torch.stack(tensor.aminmax()).isfinite().all())


def checksums(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    return {name: hashlib.sha256(memory_of(tensor)).hexdigest()[:16] for name, tensor in tensors.items()}


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    """The tensors that `prefixed(prefix, ...)` named, under their own names again."""
    start = f"{prefix}/"
    return {name.removeprefix(start): tensor for name, tensor in tensors.items() if name.startswith(start)}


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


def safetensors_pieces(tensors: Mapping[str, Tensor]) -> Iterator[bytes | memoryview]:
    """A safetensors file, piece by piece. The library's writer takes only a path or copies everything,
    and refuses views of one buffer."""
    names = sorted(tensors, key=lambda name: (-tensors[name].itemsize, name))  # keeps each one aligned
    ends = accumulate(tensors[name].nbytes for name in names)
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    for name, end in zip(names, ends, strict=True):
        tensor = tensors[name]
        offsets = [end - tensor.nbytes, end]
        header[name] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield struct.pack("<Q", len(text)) + text
    for name in names:
        yield memory_of(tensors[name])
