"""Named tensors, their bytes, and tensors inside any nest of containers."""

import copy
import dataclasses
import functools
import hashlib
import json
import math
import struct
import weakref
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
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
_RECYCLED_BYTES = 64 << 10


def as_bytes(tensor: Tensor) -> Tensor:
    """The tensor's values as flat bytes: a view, unless it is not contiguous."""
    flat = tensor.detach().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)


def memory_of(tensor: Tensor) -> memoryview:
    is_plain = type(tensor) is Tensor and tensor.dtype is torch.float32 and not tensor.requires_grad
    if is_plain and tensor.is_cpu and tensor.is_contiguous() and tensor.numel():  # in a fifth of the time
        return tensor.numpy().data.cast("B")
    return as_bytes(tensor).cpu().numpy().data


def part_of(flat: Tensor, place: slice) -> Tensor:
    """`flat[place]`, or the tensor itself if that is all of it. A view costs as much as a sum of a thousand values."""
    return flat if place.start == 0 and place.stop == flat.numel() else flat[place]


def payload(tensors: Mapping[str, Any]) -> int:
    """The bytes of tensors, or of their descriptions."""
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


_LEAVES = frozenset([int, float, bool, str, type(None)])


def map_tensors(
    function: Callable[[Tensor], Tensor], value: Any, other: Callable[[Any], Any] = lambda leaf: leaf
) -> Any:
    """`value` with `function` applied to each tensor, and `other` to whatever is neither tensor nor container."""
    if isinstance(value, Tensor):
        return function(value)
    if type(value) in _LEAVES:  # the tests below are slow
        return other(value)
    if type(value) is list:
        return [map_tensors(function, item, other) for item in value]
    if isinstance(value, PackedSequence):  # its batch_sizes must stay on the CPU
        data, sizes, *indices = value
        return PackedSequence(function(data), sizes, *map_tensors(function, indices))
    if isinstance(value, tuple | list):
        items = [map_tensors(function, item, other) for item in value]
        if hasattr(value, "_fields"):  # a named tuple
            return type(value)(*items)
        return type(value)(items)
    if isinstance(value, Mapping):
        mapped = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            mapped[key] = map_tensors(function, item, other)
        return mapped
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        mapped_fields = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(mapped_fields, field.name, map_tensors(function, getattr(value, field.name), other))
        return mapped_fields
    return other(value)


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from tensors_in(item)
    elif isinstance(value, Mapping):
        for item in value.values():
            yield from tensors_in(item)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from tensors_in(getattr(value, field.name))


def moves_itself(value: Any) -> bool:
    """Whether it is a batch object with its own `to`, such as a graph of PyTorch Geometric."""
    return callable(getattr(type(value), "to", None))


def to_device(value: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return value

    def move(tensor: Tensor) -> Tensor:
        if device.type == "cuda" and tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested:
            # pin_memory() keeps the strides, and so refuses an expanded tensor.
            return torch.empty_like(tensor, pin_memory=True).copy_(tensor).to(device, non_blocking=True)
        return tensor.to(device)

    def move_object(leaf: Any) -> Any:
        if not moves_itself(leaf):
            return leaf
        # `to` may work in place, and the data set may keep the object.
        own = copy.copy(leaf)
        moved = own.to(device)
        return own if moved is None else moved

    return map_tensors(move, value, move_object)


def aligned(tensors: Mapping[str, Tensor]) -> Tensors:
    """The tensors in an order in which each one, laid end to end, starts at a multiple of its item size."""
    return dict(sorted(tensors.items(), key=lambda item: (-item[1].itemsize, item[0])))


def safetensors_header(tensors: Mapping[str, Any]) -> bytes:
    """For tensors, or for anything else with a dtype, a shape and nbytes."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, tensor in tensors.items():
        offsets = [start, start + tensor.nbytes]
        start += tensor.nbytes
        header[name] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def safetensors_pieces(tensors: Mapping[str, Tensor]) -> Iterator[bytes | memoryview]:
    """A safetensors file, piece by piece. The library's writer copies everything, and refuses views of one buffer."""
    ordered = aligned(tensors)
    yield safetensors_header(ordered)
    yield from map(memory_of, ordered.values())


def device_for(dtype: torch.dtype, device: torch.device) -> torch.device:
    """Where a worker on `device` keeps such a tensor. Apple's GPUs have no float64, so that stays on the CPU."""
    if dtype == torch.float64 and not _has_float64(device):
        return torch.device("cpu")
    return device


@functools.cache
def _has_float64(device: torch.device) -> bool:
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except TypeError:
        return False
    return True


class Recycler:
    """Reuses the memory of large tensors, since allocating host memory costs more than a pass over it.

    Memory is reused only when nothing refers to it. So a tensor that an algorithm keeps, or that an abandoned transfer
    still writes to, is never handed out a second time.
    """

    def __init__(self) -> None:
        self._blocks: dict[str, tuple[Tensor, weakref.ref[Any]]] = {}

    def empty(self, name: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        device = device_for(dtype, device)
        if device.type != "cpu" or size < _RECYCLED_BYTES:  # their allocators are quick
            return torch.empty(shape, dtype=dtype, device=device)
        block, user = self._blocks.get(name, (None, lambda: None))
        is_in_use = user() is not None
        if block is None or len(block) != size or is_in_use:
            block = torch.empty(size, dtype=torch.uint8)
        array = block.numpy()  # lives for as long as any tensor that is made from it
        self._blocks[name] = block, weakref.ref(array)
        return torch.from_numpy(array).view(dtype).view(shape)

    def clear(self) -> None:
        self._blocks.clear()
