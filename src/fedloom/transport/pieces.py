"""Cutting tensors into the small pieces in which workers pass them on. Both ends cut at the same places.

Each worker on a piece's way delays it by the piece's own time on the wire. So pieces must be a small part of the whole,
but not so small that their handling costs more than their bytes.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

from fedloom.model.tensors import as_bytes, payload
from fedloom.transport.link import Link

_PIECES = 64
_SMALLEST_BYTES = 64 << 10
_LARGEST_BYTES = 1 << 20


def piece_bytes(tensors: Mapping[str, Any]) -> int:
    """For tensors or their descriptions. It is a power of two, and so divides a link's chunks."""
    size = min(max(payload(tensors) // _PIECES, _SMALLEST_BYTES), _LARGEST_BYTES)
    return 1 << (size.bit_length() - 1)


def places(tensors: Mapping[str, Any]) -> Iterator[tuple[str, slice]]:
    """Each piece's tensor, and its bytes in that."""
    step = piece_bytes(tensors)
    for name, tensor in tensors.items():
        for start in range(0, tensor.nbytes, step):
            yield name, slice(start, min(start + step, tensor.nbytes))


def sizes(tensors: Mapping[str, Any]) -> Iterator[int]:
    return (place.stop - place.start for _, place in places(tensors))


def cut(tensors: Mapping[str, Tensor]) -> list[Tensor]:
    return list(cut_parts([tensors], piece_bytes(tensors)))


def cut_parts(parts: Iterable[Mapping[str, Tensor]], step: int) -> Iterator[Tensor]:
    """As `cut`, for tensors that come in parts. A part must end where a tensor or one of a link's chunks does."""
    for part in parts:
        for flat in map(as_bytes, part.values()):
            for start in range(0, len(flat), step):
                yield flat[start : start + step]


class PieceLink(Link):
    """Wraps a link whose other end moves these tensors as pieces. This end takes them whole, or from a file."""

    def __init__(self, inner: Link, tensors: Mapping[str, Any]) -> None:
        self._inner = inner
        self._step = piece_bytes(tensors)

    def _split(self, chunks: list[Tensor]) -> Iterator[Tensor]:
        return (piece for chunk in chunks for piece in chunk.split(self._step))

    def _send(self, chunks: list[Tensor]) -> None:
        self._inner.send_pieces(self._split(chunks))

    def _receive(self, chunks: list[Tensor]) -> None:
        self._inner.receive_pieces(self._split(chunks), lambda piece: None)
