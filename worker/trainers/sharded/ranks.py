"""A worker's ranks as a process group: their devices, and what they exchange through host memory."""

from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fedloom.evaluation.metrics import Totals
from fedloom.model.tensors import Tensors, as_bytes, memory_of
from fedloom.protos import control_pb2 as pb
from fedloom.transport.wire import allocate, describe, joined, pack_totals, read_specs, read_totals

_CHUNK_BYTES = 64 << 20


def _chunks(tensor: Tensor) -> tuple[Tensor, ...]:
    return as_bytes(tensor).split(_CHUNK_BYTES) if tensor.numel() else ()


class Ranks:
    """Every rank makes the same calls in the same order, except that a `send` meets a `receive`."""

    def __init__(self, store: dist.Store, rank: int, count: int, device: torch.device, timeout: timedelta) -> None:
        self.rank = rank
        self.count = count
        self.device = device
        on_gpu = device.type == "cuda"
        backend = "nccl" if on_gpu else "gloo"
        device_id = device if on_gpu else None
        dist.init_process_group(backend, store=store, rank=rank, world_size=count, timeout=timeout, device_id=device_id)
        world: Any = dist.group.WORLD
        self._host: Any = dist.new_group(backend="gloo", timeout=timeout)
        self.mesh = DeviceMesh.from_group(world, device.type)

    def abort(self) -> None:
        """End NCCL's waits. Gloo's end by themselves when a peer exits."""
        if self.device.type == "cuda":
            self.mesh.get_group().abort()

    def total(self, tensor: Tensor) -> Tensor:
        """Add up a tensor on the device, in place."""
        dist.all_reduce(tensor)
        return tensor

    def poll(self, number: int) -> list[int]:
        """Every rank's number."""
        numbers = torch.zeros(self.count, dtype=torch.int64)
        numbers[self.rank] = number
        dist.all_reduce(numbers, group=self._host)
        return numbers.tolist()

    def exchange(self, data: bytes) -> list[bytes]:
        """Every rank's bytes."""
        sizes = self.poll(len(data))
        rows = torch.zeros(self.count, max(1, *sizes), dtype=torch.uint8)
        memory_of(rows[self.rank])[: len(data)] = data
        dist.all_reduce(rows, group=self._host)
        return [bytes(memory_of(row)[:size]) for row, size in zip(rows, sizes, strict=True)]

    def pool(self, totals: Totals) -> Totals:
        """The sum of every rank's metrics."""
        pooled = Totals()
        messages = self.exchange(pack_totals(totals).SerializeToString())
        for message, stats in zip(messages, self.exchange(bytes(memory_of(joined(totals.stats)))), strict=True):
            pooled.add(read_totals(pb.Totals.FromString(message), partial(_fill, stats)))
        return pooled

    def send(self, rank: int, tensors: Tensors) -> None:
        description = pb.Work.Broadcast(tensors=describe(tensors)).SerializeToString()
        header = torch.tensor(list(description), dtype=torch.uint8)
        for tensor in (torch.tensor(len(header)), header, *tensors.values()):
            for chunk in _chunks(tensor):
                dist.send(chunk.cpu(), rank, self._host)

    def receive(self, rank: int) -> Tensors:
        def filled(tensor: Tensor) -> Tensor:
            for chunk in _chunks(tensor):
                dist.recv(chunk, rank, self._host)
            return tensor

        header_size = int(filled(torch.tensor(0)))
        header = filled(torch.empty(header_size, dtype=torch.uint8))
        specs = read_specs(pb.Work.Broadcast.FromString(bytes(memory_of(header))).tensors)
        return {name: filled(tensor) for name, tensor in allocate(specs).items()}


def _fill(data: bytes, tensors: Tensors) -> None:
    [tensor] = tensors.values()
    memory_of(tensor)[:] = data
