"""A link for a GPU whose transport works on host memory."""

import torch
from torch import Tensor

from fedloom.transport.link import Link

_WINDOW = 4  # chunks


class PinnedLink(Link):
    """Chunks pass through pinned memory, so that the GPU copies one window while the network carries another.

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
