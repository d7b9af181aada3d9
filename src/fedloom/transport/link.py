"""A worker's data link: flat bytes both ways, in chunks."""

import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import BinaryIO

import torch
from torch import Tensor

from fedloom.model.tensors import as_bytes, memory_of, payload
from fedloom.protos import control_pb2 as pb
from fedloom.transport.channel import Channel, Faulty

CHUNK_BYTES = 4 << 20
#: Up to this size, a copy into the message costs less than waking the link's threads at both ends.
ENCLOSED_BYTES = 64 << 10
#: The link takes each tensor by itself, so from so many tensors on, that size holds for each, up to one chunk in all.
_MANY_TENSORS = 8


class Link(ABC):
    """One thread uses it. A transfer raises `Disconnected` once the link's channel has closed.

    Both ends cut a tensor at the same places, so either may stream it to or from a file.
    """

    #: Whether small tensors may travel inside their message instead.
    encloses = False

    @abstractmethod
    def _send(self, chunks: list[Tensor]) -> None: ...

    @abstractmethod
    def _receive(self, chunks: list[Tensor]) -> None: ...

    def release(self) -> None:  # noqa: B027
        """Free its sockets and threads."""

    def send(self, tensors: Mapping[str, Tensor]) -> None:
        if tensors:
            self._send(_chunks(tensors))

    def receive(self, tensors: Mapping[str, Tensor]) -> None:
        """Fill contiguous tensors, on any device."""
        self._receive(_chunks(tensors))

    def send_pieces(self, pieces: Iterable[Tensor]) -> None:
        """Send flat bytes in host memory, each piece as soon as it is given. Another thread may iterate."""
        for piece in pieces:
            self._send([piece])

    def receive_pieces(self, pieces: Iterable[Tensor], arrived: Callable[[Tensor], None]) -> None:
        """Fill the pieces that `send_pieces` sends, and call `arrived` with each, perhaps on another thread."""
        for piece in pieces:
            self._receive([piece])
            arrived(piece)

    def enclose(self, tensors: Mapping[str, Tensor], message: pb.Work | pb.Result) -> Mapping[str, Tensor]:
        """Put small tensors in the message that describes them. Gives what is left to send: nothing, or all."""
        limit = min(ENCLOSED_BYTES * len(tensors), CHUNK_BYTES) if len(tensors) >= _MANY_TENSORS else ENCLOSED_BYTES
        if not self.encloses or payload(tensors) > limit:
            return tensors
        message.enclosed = b"".join(map(memory_of, tensors.values()))
        return {}

    @contextmanager
    def tensors_of(self, message: pb.Work | pb.Result) -> Iterator["Link"]:
        """Where to receive a message's tensors from: the message itself, or this link."""
        enclosure = _Enclosure(message.enclosed)
        if message.enclosed and not self.encloses:
            raise Faulty("its message encloses tensors, which must follow it here")
        yield enclosure if enclosure.rest else self
        if enclosure.rest:
            raise Faulty("its message encloses more bytes than its tensors have")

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
    """The same buffer again and again, cut to the length of each chunk of `size` bytes."""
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
                rest[: len(piece)] = piece
                rest = rest[len(piece) :]
            if landing is not chunk:
                chunk.copy_(landing)


class _Enclosure(Link):
    """Reads the tensors that came inside a message."""

    def __init__(self, data: bytes) -> None:
        self.rest = memoryview(data)

    def _send(self, chunks: list[Tensor]) -> None:
        raise TypeError("an enclosure can only be read")

    def _receive(self, chunks: list[Tensor]) -> None:
        for tensor in chunks:
            piece = self.rest[: tensor.nbytes]
            self.rest = self.rest[tensor.nbytes :]
            if len(piece) < tensor.nbytes:
                raise Faulty("its message encloses fewer bytes than its tensors have")
            if tensor.is_cpu:
                memory_of(tensor)[:] = piece
            elif piece:
                as_bytes(tensor).copy_(torch.frombuffer(bytearray(piece), dtype=torch.uint8))

    def receive(self, tensors: Mapping[str, Tensor]) -> None:
        self._receive(list(tensors.values()))  # none is longer than a chunk


_WINDOW = 4  # chunks


class PinnedLink(Link):
    """Wraps a link that works on host memory, for a GPU.

    Chunks pass through pinned memory, so that the GPU copies one window while the network carries another.
    torch's allocator keeps pinned blocks for reuse, and knows when a copy has finished with one.
    """

    def __init__(self, inner: Link, device: torch.device) -> None:
        self._inner = inner
        self._device = device

    def _send(self, chunks: list[Tensor]) -> None:
        windows = (_fetch(chunks[at : at + _WINDOW], self._device) for at in range(0, len(chunks), _WINDOW))
        ahead = next(windows, None)
        while ahead:
            copies, copied = ahead
            ahead = next(windows, None)  # starts the next copy before this window is sent
            copied.synchronize()
            self._inner._send(copies)

    def _receive(self, chunks: list[Tensor]) -> None:
        for at in range(0, len(chunks), _WINDOW):
            window = chunks[at : at + _WINDOW]
            landings = [_pinned_like(chunk) if chunk.is_cuda else chunk for chunk in window]
            self._inner._receive(landings)
            for chunk, landing in zip(window, landings, strict=True):
                chunk.copy_(landing, non_blocking=True)

    def send_pieces(self, pieces: Iterable[Tensor]) -> None:
        self._inner.send_pieces(pieces)

    def receive_pieces(self, pieces: Iterable[Tensor], arrived: Callable[[Tensor], None]) -> None:
        self._inner.receive_pieces(pieces, arrived)

    def release(self) -> None:
        self._inner.release()


def _pinned_like(chunk: Tensor) -> Tensor:
    return torch.empty_like(chunk, device="cpu", pin_memory=True)


def _fetch(window: list[Tensor], device: torch.device) -> tuple[list[Tensor], torch.cuda.Event]:
    """Start copying chunks to host memory. The event says when the copies are whole."""
    copies = [_pinned_like(chunk).copy_(chunk, non_blocking=True) if chunk.is_cuda else chunk for chunk in window]
    return copies, torch.cuda.current_stream(device).record_event()
