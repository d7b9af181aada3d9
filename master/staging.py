"""Where an upload waits, whole, for its turn: in one of a few buffers, or past that on disk."""

import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from fedloom.model.tensors import Tensors, memory_of
from fedloom.system.files import writing
from fedloom.transport.link import CHUNK_BYTES, Link
from fedloom.transport.wire import Spec

_ALIGNMENT = 64
_SMALL_BYTES = 32 << 20  # small models may have as many buffers as fit in this


def _padded(spec: Spec) -> int:
    return spec.nbytes + -spec.nbytes % _ALIGNMENT


def early_buffers(size: int) -> int:
    """How many uploads of this size may wait for their turn in memory."""
    return max(1, _SMALL_BYTES // max(size, 1))


class Staging:
    """Sessions take buffers, and the driver gives them back. No other lock is taken under its lock."""

    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        self._lock = threading.Lock()
        self._free: list[Tensor] = []
        self._early = 0

    def take(self, size: int, due: bool) -> Tensor | None:
        """A buffer for the upload whose turn it is, or for an early one if that leaves one over."""
        with self._lock:
            if not due:
                if self._early >= early_buffers(size):
                    return None
                self._early += 1
            while self._free:
                if len(buffer := self._free.pop()) >= size:
                    return buffer
        return torch.empty(size, dtype=torch.uint8)

    def give_back(self, buffer: Tensor | None, due: bool) -> None:
        with self._lock:
            self._early -= not due
            if buffer is not None:
                self._free.append(buffer)

    def release_memory(self) -> None:
        with self._lock:
            self._free.clear()


class Staged:
    """One upload. Call `release` when it has been counted or given up."""

    def __init__(self, staging: Staging, specs: Mapping[str, Spec], link: Link, due: bool) -> None:
        self._staging, self._specs, self._due = staging, specs, due
        self._size = sum(map(_padded, specs.values()))
        self._buffer = staging.take(self._size, due)
        self._path: Path | None = None
        self._tensors: Tensors = {}
        try:
            if self._buffer is not None:
                self._tensors = self._views(self._buffer)
                link.receive(self._tensors)
                return
            # Closed at once, since a straggler can keep thousands waiting.
            with writing(staging.scratch), tempfile.NamedTemporaryFile(dir=staging.scratch, delete=False) as file:
                self._path = Path(file.name)
                for spec in specs.values():
                    link.receive_file(file, spec.nbytes)  # type: ignore[arg-type]
        except BaseException:
            if self._buffer is not None:  # an abandoned transfer may still write to it
                self._buffer = staging.give_back(None, due)  # type: ignore[func-returns-value]
            self.release()
            raise

    def _views(self, buffer: Tensor) -> Tensors:
        views, offset = {}, 0
        for name, spec in self._specs.items():
            views[name] = buffer[offset : offset + spec.nbytes].view(spec.dtype).view(spec.shape)
            offset += _padded(spec)
        return views

    def tensors(self) -> Tensors:
        if self._buffer is None:
            self._buffer, self._due = self._staging.take(self._size, due=True), True
            assert self._buffer is not None and self._path is not None
            self._tensors = self._views(self._buffer)
            with self._path.open("rb") as file:
                for view in self._tensors.values():
                    file.readinto(memory_of(view))
        return dict(self._tensors)

    def parts(self) -> Iterator[tuple[str, slice, Tensor]]:
        """Its flat tensors, or stretches of them, without taking a buffer. Each is valid until the next."""
        if self._path is None:
            yield from ((name, slice(None), tensor) for name, tensor in self.tensors().items())
            return
        with self._path.open("rb") as file:
            for name, spec in self._specs.items():
                chunk = torch.empty(min(spec.nbytes, CHUNK_BYTES) // spec.dtype.itemsize, dtype=spec.dtype)
                for start in range(0, spec.shape[0], max(1, len(chunk))):
                    file.readinto(memory_of(part := chunk[: spec.shape[0] - start]))
                    yield name, slice(start, start + len(part)), part

    def keep(self) -> None:
        """Hold it in memory until it is released, in the place of the upload whose turn it is."""
        self.tensors()
        self._staging.give_back(None, self._due)
        if self._path is not None:
            self._path.unlink()
        self._due, self._path = True, None

    def release(self) -> None:
        if self._buffer is not None:
            self._staging.give_back(self._buffer, self._due)
        if self._path is not None:
            self._path.unlink(missing_ok=True)
        self._buffer, self._path, self._tensors = None, None, {}
