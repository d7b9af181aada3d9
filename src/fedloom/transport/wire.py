"""Tensors' descriptions and metrics' totals as control messages, checked on the way in."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fedloom.evaluation.metrics import Totals
from fedloom.model.tensors import DTYPE_NAMES, DTYPES, Tensors, memory_of
from fedloom.protos import control_pb2 as pb
from fedloom.transport.channel import Faulty

#: A worker announces the sizes of this many clients, to tell replicas from namesakes.
_PROBES = 16
MAX_CLIENTS = 10_000_000
MAX_ID_LENGTH = 256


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


def describe(tensors: Mapping[str, Tensor]) -> list[pb.TensorSpec]:
    return [
        pb.TensorSpec(name=name, dtype=DTYPE_NAMES[tensor.dtype], shape=tensor.shape)
        for name, tensor in tensors.items()
    ]


def read_specs(messages: Iterable[pb.TensorSpec]) -> dict[str, Spec]:
    specs = {}
    for message in messages:
        lengths = [length or 1 for length in message.shape[:33]]  # an empty tensor's strides must not overflow either
        sound = len(lengths) <= 32 and min(lengths, default=1) > 0 and math.prod(lengths) < 1 << 48
        if not sound or message.dtype not in DTYPES or message.name in specs:
            raise Faulty(f"its description of the tensor {message.name!r:.80} makes no sense")
        specs[message.name] = Spec(DTYPES[message.dtype], tuple(message.shape))
    return specs


def allocate(specs: Mapping[str, Spec], device: torch.device | None = None) -> Tensors:
    return {name: torch.empty(spec.shape, dtype=spec.dtype, device=device) for name, spec in specs.items()}


def pack_totals(totals: Totals) -> pb.Totals:
    stats = [
        pb.Totals.Stats(spec=spec, data=bytes(memory_of(totals.stats[spec.name]))) for spec in describe(totals.stats)
    ]
    return pb.Totals(count=totals.count, sums=totals.sums, stats=stats)


def read_totals(message: pb.Totals) -> Totals:
    if not 0 <= message.count < 1e18:
        raise Faulty(f"its metrics are over a count of {message.count}")
    specs = read_specs(stats.spec for stats in message.stats)
    for stats, spec in zip(message.stats, specs.values(), strict=True):
        if spec.nbytes != len(stats.data) or spec.dtype not in (torch.float64, torch.int64):
            raise Faulty(f"its statistics for {stats.spec.name!r:.80} have the wrong size or type")
    tensors = allocate(specs)
    for stats, tensor in zip(message.stats, tensors.values(), strict=True):
        memory_of(tensor)[:] = stats.data
    return Totals(message.count, dict(message.sums), tensors)
