"""Tensors' descriptions and metrics' totals as control messages, checked on the way in."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fedloom.evaluation.metrics import Totals
from fedloom.model.tensors import DTYPE_NAMES, DTYPES, Tensors, as_bytes, device_for
from fedloom.protos import control_pb2 as pb
from fedloom.transport.channel import Faulty

#: A worker announces the sizes of this many clients, to tell replicas from namesakes.
_PROBES = 16
#: Under secure aggregation, a keyed hash of the client's id stands for its size, from this number up.
HIDDEN_SIZE = 1 << 41
MAX_CLIENTS = 10_000_000
MAX_ID_LENGTH = 256
#: Clients' states up to this size may travel in a bundle, which has at most so many bytes.
SMALL_STATE_BYTES = 512 << 10
BUNDLE_BYTES = 4 << 20
_MAX_DIMENSIONS = 32
_MAX_ELEMENTS = 1 << 48
_MAX_STATS_BYTES = 32 << 20


def probed(count: int) -> range:
    """The places, among `count` sorted clients, of those whose sizes are announced."""
    return range(0, count, max(1, math.ceil(count / _PROBES)))


@dataclass(frozen=True)
class Spec:
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def describe(tensors: Mapping[str, Tensor | Spec]) -> list[pb.TensorSpec]:
    return [
        pb.TensorSpec(name=name, dtype=DTYPE_NAMES[tensor.dtype], shape=tensor.shape)
        for name, tensor in tensors.items()
    ]


def _is_sound(shape: Sequence[int]) -> bool:
    if len(shape) > _MAX_DIMENSIONS or any(length < 0 for length in shape):
        return False
    # A length of 0 counts as 1, since an empty tensor's strides must not overflow either.
    return math.prod(max(1, length) for length in shape) < _MAX_ELEMENTS


def read_specs(messages: Iterable[pb.TensorSpec]) -> dict[str, Spec]:
    specs = {}
    for message in messages:
        if not _is_sound(message.shape) or message.dtype not in DTYPES or message.name in specs:
            raise Faulty(f"its description of the tensor {message.name!r:.80} makes no sense")
        specs[message.name] = Spec(DTYPES[message.dtype], tuple(message.shape))
    return specs


def allocate(specs: Mapping[str, Spec], device: torch.device | None = None) -> Tensors:
    return {
        name: torch.empty(spec.shape, dtype=spec.dtype, device=device and device_for(spec.dtype, device))
        for name, spec in specs.items()
    }


def joined(tensors: Mapping[str, Tensor]) -> Tensor:
    """The tensors' bytes end to end, since a transfer for each of many small tensors is slow."""
    return torch.cat([torch.empty(0, dtype=torch.uint8), *(as_bytes(tensor).cpu() for tensor in tensors.values())])


def receive_joined(specs: Mapping[str, Spec], receive: Callable[[Tensors], object], device: Any = None) -> Tensors:
    sizes = [spec.nbytes for spec in specs.values()]
    tensors = allocate(specs, device)
    if sum(sizes):
        flat = torch.empty(sum(sizes), dtype=torch.uint8)
        receive({"joined": flat})
        for tensor, part in zip(tensors.values(), flat.split(sizes), strict=True):
            as_bytes(tensor).copy_(part)
    return tensors


def stacked_from(specs: Mapping[str, Spec], rows: Tensor) -> Tensors:
    """`rows` has the joined bytes of several clients' tensors. Gives each tensor with a row for each client."""
    if not specs:
        return {}
    sizes = [spec.nbytes for spec in specs.values()]
    stacks = {name: torch.empty(len(rows), *spec.shape, dtype=spec.dtype) for name, spec in specs.items()}
    for stack, columns in zip(stacks.values(), rows.split(sizes, dim=1), strict=True):
        as_bytes(stack).view(columns.shape).copy_(columns)
    return stacks


def pack_totals(totals: Totals) -> pb.Totals:
    counts = {name: count for name, count in totals.counts.items() if count != totals.count}
    return pb.Totals(count=totals.count, sums=totals.sums, counts=counts, stats=describe(totals.stats))


def read_totals(message: pb.Totals, receive: Callable[[Tensors], object]) -> Totals:
    counts = {name: message.counts.get(name, message.count) for name in message.sums}
    for count in (message.count, *counts.values()):
        if not 0 <= count < 1e18:
            raise Faulty(f"its metrics are over a count of {count}")
    if not message.stats:
        return Totals(message.count, dict(message.sums), {}, counts)
    specs = read_specs(message.stats)
    summable = all(spec.dtype in (torch.float64, torch.int64) for spec in specs.values())
    if not summable or sum(spec.nbytes for spec in specs.values()) > _MAX_STATS_BYTES:
        raise Faulty(f"its metrics' statistics have the wrong type, or are over {_MAX_STATS_BYTES >> 20} MiB")
    return Totals(message.count, dict(message.sums), receive_joined(specs, receive), counts)
