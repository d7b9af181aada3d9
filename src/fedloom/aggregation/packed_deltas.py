"""A group's deltas under compression.

Each client's delta is packed on its own, as on a real device, so the size of a group changes only the rounding. The
packed deltas travel side by side. Where that would take more bytes, the worker unpacks them and sends their mean.
"""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from fedloom.aggregation.mean import Fold, Weight
from fedloom.algorithm import Upload
from fedloom.model.tensors import Recycler, Tensors

DELTA = "parameters"


class Packing(Protocol):
    """What a compression does to one client's delta."""

    def packed(self, flat: Upload) -> dict[str, Upload]: ...

    def pack_delta(self, delta: Tensor, seed: int) -> Tensors: ...

    def unpack(self, packed: Tensors, size: int) -> Tensor: ...


def bytes_of(uploads: dict[str, Upload]) -> int:
    return sum(upload.size * upload.dtype.itemsize for upload in uploads.values())


def _name(part: str, place: int) -> str:
    return f"{part} {place}" if place else part


def _travel_packed(packing: Packing, delta: Upload, clients: int) -> bool:
    return clients == 1 or clients * bytes_of(packing.packed(delta)) <= bytes_of({DELTA: delta})


def declare(packing: Packing, delta: Upload, clients: int) -> dict[str, Upload]:
    """What travels in place of the mean of so many clients' deltas."""
    if not _travel_packed(packing, delta, clients):
        return {DELTA: delta}
    parts = packing.packed(delta)
    return {_name(part, place): upload for place in range(clients) for part, upload in parts.items()}


class PackedDeltas:
    """The worker's half."""

    def __init__(self, packing: Packing, delta: Upload, memory: Recycler) -> None:
        self._packing = packing
        self._delta = delta
        self._clients = 0
        self._waiting: list[tuple[Tensors, Weight]] = []
        self._mean = Fold({DELTA: delta}, memory)

    def add(self, delta: Tensor, weight: Weight, seed: int) -> None:
        self._waiting.append((self._packing.pack_delta(delta, seed), weight))
        self._clients += 1
        if not _travel_packed(self._packing, self._delta, self._clients):
            for packed, its_weight in self._waiting:
                self._mean.add({DELTA: self._packing.unpack(packed, self._delta.size)}, its_weight)
            self._waiting.clear()

    def tensors(self) -> Tensors:
        tensors = dict(self._mean.tensors)
        for place, (packed, _) in enumerate(self._waiting):
            tensors |= {_name(part, place): tensor for part, tensor in packed.items()}
        return tensors


def unpack_mean(packing: Packing, delta: Upload, wire: Tensors, weights: Sequence[Weight]) -> Tensors:
    """The master's half: a group's upload, with its clients' mean delta in place of their packed ones."""
    if not _travel_packed(packing, delta, len(weights)):
        return wire
    rest = dict(wire)
    mean = Fold({DELTA: delta}, Recycler())
    for place, weight in enumerate(weights):
        packed = {part: rest.pop(_name(part, place)) for part in packing.packed(delta)}
        unpacked = {DELTA: packing.unpack(packed, delta.size)}
        if len(weights) == 1:  # it needs no copy
            return rest | unpacked
        mean.add(unpacked, weight)
    return rest | mean.tensors
