"""Small helpers on named tensors."""

import hashlib
import math
from collections.abc import Mapping

import torch
from torch import Tensor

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
