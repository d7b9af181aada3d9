"""A worker's data link: flat bytes both ways, in chunks."""

import mmap
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import BinaryIO

import torch
from torch import Tensor

from fedloom.model.tensors import as_bytes, memory_of
from fedloom.transport.channel import Channel, Faulty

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


class StreamLink(Link):
    """The `grpc` transport: chunks on the control stream itself."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def _send(self, chunks: list[Tensor]) -> None:
        for chunk in chunks:
            self._channel.send_bytes(memory_of(chunk))

    def _receive(self, chunks: list[Tensor]) -> None:
        for chunk in chunks:
            landing = chunk if chunk.is_cpu else chunk.new_empty(chunk.shape, device="cpu")
            rest = memory_of(landing)
            while rest:
                piece = self._channel.receive_bytes()
                if not 0 < len(piece) <= len(rest):
                    raise Faulty(f"it sent {len(piece)} bytes of a tensor where {len(rest)} were due")
                rest[: len(piece)], rest = piece, rest[len(piece) :]
            if landing is not chunk:
                chunk.copy_(landing)


_WINDOW = 4  # chunks


class PinnedLink(Link):
    """Wraps a link that works on host memory, for a GPU.

    Chunks pass through pinned memory, so that the GPU copies one window while the network carries another.
    torch's allocator keeps pinned blocks for reuse, and knows when a copy has finished with one.
    """

    def __init__(self, inner: Link, device: torch.device) -> None:
        self._inner, self._device = inner, device

    def _send(self, chunks: list[Tensor]) -> None:
        windows = (_fetch(chunks[at : at + _WINDOW], self._device) for at in range(0, len(chunks), _WINDOW))
        ahead = next(windows, None)
        while ahead:
            (copies, copied), ahead = ahead, next(windows, None)
            copied.synchronize()
            self._inner._send(copies)

    def _receive(self, chunks: list[Tensor]) -> None:
        for at in range(0, len(chunks), _WINDOW):
            window = chunks[at : at + _WINDOW]
            landings = [_pinned_like(chunk) if chunk.is_cuda else chunk for chunk in window]
            self._inner._receive(landings)
            for chunk, landing in zip(window, landings, strict=True):
                chunk.copy_(landing, non_blocking=True)

    def release(self) -> None:
        self._inner.release()


def _pinned_like(chunk: Tensor) -> Tensor:
    return torch.empty_like(chunk, device="cpu", pin_memory=True)


def _fetch(window: list[Tensor], device: torch.device) -> tuple[list[Tensor], torch.cuda.Event]:
    copies = [_pinned_like(chunk).copy_(chunk, non_blocking=True) if chunk.is_cuda else chunk for chunk in window]
    return copies, torch.cuda.current_stream(device).record_event()
