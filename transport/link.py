"""A worker's data link: flat bytes both ways, in chunks."""

import mmap
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import BinaryIO

import torch
from torch import Tensor

from fedloom.tensors import as_bytes, memory_of

CHUNK_BYTES = 4 << 20


class Link(ABC):
    """One thread uses it. A transfer raises `Disconnected` once the link's channel has closed.

    Both ends cut a tensor at the same places, so either may stream it to or from a file.
    """

    @abstractmethod
    def _send(self, chunks: list[Tensor]) -> None: ...

    @abstractmethod
    def _receive(self, chunks: list[Tensor]) -> None: ...

    def release(self) -> None:  # noqa: B027
        """Free its sockets and threads."""

    def send(self, tensors: Mapping[str, Tensor]) -> None:
        self._send(_chunks(tensors))

    def receive(self, tensors: Mapping[str, Tensor]) -> None:
        """Fill contiguous tensors, on any device."""
        self._receive(_chunks(tensors))

    def send_file(self, file: BinaryIO, size: int) -> None:
        for chunk in _scratch(size):
            file.readinto(memory_of(chunk))  # type: ignore[attr-defined]
            self._send([chunk])

    def receive_file(self, file: BinaryIO, size: int) -> None:
        for chunk in _scratch(size):
            self._receive([chunk])
            file.write(memory_of(chunk))


def _chunks(tensors: Mapping[str, Tensor]) -> list[Tensor]:
    flats = [as_bytes(tensor) for tensor in tensors.values()]
    return [flat[start : start + CHUNK_BYTES] for flat in flats for start in range(0, len(flat), CHUNK_BYTES)]


def _scratch(size: int) -> Iterator[Tensor]:
    if size < CHUNK_BYTES:
        buffer = torch.empty(size, dtype=torch.uint8)
    else:  # malloc would keep a few of these for each thread, so that a master would grow with its workers
        buffer = torch.frombuffer(mmap.mmap(-1, CHUNK_BYTES, mmap.MAP_PRIVATE), dtype=torch.uint8)
    return (buffer[: size - start] for start in range(0, size, CHUNK_BYTES))
