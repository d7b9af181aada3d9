"""Where uploads and partial sums wait for their turn: in memory while they fit a small budget, and else on disk.

So no process grows with the cohort, the workers or the depth of the tree.
"""

import os
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from fedloom.model.tensors import Recycler, Tensors, is_finite, memory_of, part_of, payload
from fedloom.system.files import writing
from fedloom.transport.link import CHUNK_BYTES, Link
from fedloom.transport.wire import Spec

#: Memory holds a few of the largest uploads, or as many small ones as fit in this.
_SMALL_BYTES = 48 << 20
#: An accelerator may have no room for a sum past this size, which then waits in the host's memory.
_LARGEST_ON_DEVICE = 1 << 30
_CPU = torch.device("cpu")


def room_in_memory(size: int) -> int:
    """How many uploads of this size can wait in memory."""
    return max(2, _SMALL_BYTES // max(size, 1))


class Staging:
    """Any thread may use it. No other lock is taken under its lock."""

    def __init__(self, folder: Path | None = None, room: int = 2) -> None:
        """The scratch file lies in `folder`, or among the system's temporary files. It has no name.

        Memory has `room` for so many of the largest uploads.
        """
        self._room = room
        self._folder = folder
        self._lock = threading.Lock()
        self._memory_in_use = 0
        self._largest = 0
        #: By size: memory and stretches of the file that have been given back.
        self._free_memory: dict[int, list[Recycler]] = defaultdict(list)
        self._free_offsets: dict[int, list[int]] = defaultdict(list)
        self._file: IO[bytes] | None = None
        self._file_end = 0
        self._disk_in_use = 0

    def receive(self, specs: Mapping[str, Spec], link: Link) -> "Staged":
        """Take a whole upload from a link."""
        staged = self._allocate(specs, _CPU)
        try:
            if staged.in_memory:
                link.receive(staged.tensors())
            else:
                for name, spec in specs.items():
                    link.receive_file(_Appender(staged, name), spec.nbytes)  # type: ignore[arg-type]
        except BaseException:
            staged.release()
            raise
        return staged

    def copy(self, tensors: Tensors) -> "Staged":
        device = next((tensor.device for tensor in tensors.values() if not tensor.is_cpu), _CPU)
        staged = self._allocate(_specs_of(tensors), device if payload(tensors) <= _LARGEST_ON_DEVICE else _CPU)
        for name, place in staged.chunks():
            staged.write(name, place, tensors[name][place])
        return staged

    def release_memory(self) -> None:
        with self._lock:
            self._free_memory.clear()

    def _allocate(self, specs: Mapping[str, Spec], device: torch.device) -> "Staged":
        staged = Staged(specs, self)
        with self._lock:
            self._largest = max(self._largest, staged.size)
            if self._memory_in_use + staged.size <= max(_SMALL_BYTES, self._room * self._largest):
                staged._hold_in(self._take_memory(staged.size), device)
            else:
                staged._offset = self._take_disk(staged.size)
        return staged

    def _take_memory(self, size: int) -> Recycler:
        self._memory_in_use += size
        if self._is_minor(size):
            return Recycler()
        if self._free_memory[size]:
            return self._free_memory[size].pop()
        self._free_memory.clear()  # what is left there has other sizes
        return Recycler()

    def _is_minor(self, size: int) -> bool:
        """A small upload between large ones, such as a secure sum's scale, must not cost those their memory."""
        return 16 * size < self._largest

    def _take_disk(self, size: int) -> int:
        if self._file is None:
            with writing(self._place):
                self._file = tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
        self._disk_in_use += size
        if self._free_offsets[size]:
            return self._free_offsets[size].pop()
        self._file_end += size
        return self._file_end - size

    @property
    def _place(self) -> Path:
        return self._folder or Path(tempfile.gettempdir())

    def _give_back(self, size: int, memory: Recycler | None, offset: int | None) -> None:
        with self._lock:
            if memory is not None:
                self._memory_in_use -= size
                if not self._is_minor(size):
                    self._free_memory[size].append(memory)
            if offset is not None:
                self._disk_in_use -= size
                self._free_offsets[size].append(offset)
            if self._file is not None and not self._disk_in_use:
                self._file.close()
                self._file = None
                self._file_end = 0
                self._free_offsets.clear()

    def _read(self, offset: int, into: memoryview) -> None:
        assert self._file is not None
        os.preadv(self._file.fileno(), [into], offset)

    def _write(self, offset: int, data: memoryview) -> None:
        assert self._file is not None
        with writing(self._place):
            while data:
                written = os.pwrite(self._file.fileno(), data, offset)
                data = data[written:]
                offset += written


class Staged:
    """Flat tensors that wait in memory or on disk. One thread at a time uses it, and ends with `release`."""

    def __init__(self, specs: Mapping[str, Spec], staging: Staging | None) -> None:
        self.specs = specs
        self.size = payload(specs)
        self._staging = staging
        self._tensors: Tensors = {}
        self._memory: Recycler | None = None
        self._offset: int | None = None

    @classmethod
    def borrow(cls, tensors: Tensors) -> "Staged":
        """Wraps tensors that belong to the caller. They must not be changed, or be kept past the call."""
        staged = cls(_specs_of(tensors), None)
        staged._tensors = tensors
        return staged

    @property
    def borrowed(self) -> bool:
        return self._staging is None

    @property
    def in_memory(self) -> bool:
        return self._offset is None

    def tensors(self) -> Tensors:
        """All of it, in memory, even if that exceeds the budget. The caller may keep the tensors past `release`."""
        if self._staging is not None and self._offset is not None:
            with self._staging._lock:
                self._hold_in(self._staging._take_memory(self.size), _CPU)
            for name, place in self.chunks():
                self._staging._read(self._offset_of(name, place), memory_of(self._tensors[name][place]))
            self._staging._give_back(self.size, None, self._offset)
            self._offset = None
        return dict(self._tensors)

    def chunks(self) -> Iterator[tuple[str, slice]]:
        """The places at which to read and write it piece by piece."""
        for name, spec in self.specs.items():
            length = spec.shape[0]
            step = CHUNK_BYTES // spec.dtype.itemsize
            for start in range(0, length, step):
                yield name, slice(start, min(start + step, length))

    def read(self, name: str, place: slice) -> Tensor:
        """A view if it is in memory, and else a copy."""
        if self._staging is None or self.in_memory:
            return part_of(self._tensors[name], place)
        chunk = torch.empty(place.stop - place.start, dtype=self.specs[name].dtype)
        self._staging._read(self._offset_of(name, place), memory_of(chunk))
        return chunk

    def write(self, name: str, place: slice, chunk: Tensor) -> None:
        if self._staging is None or self.in_memory:
            self._tensors[name][place].copy_(chunk)
        else:
            self._staging._write(self._offset_of(name, place), memory_of(chunk))

    def is_finite(self) -> bool:
        if self.in_memory:
            return all(map(is_finite, self._tensors.values()))
        return all(is_finite(self.read(name, place)) for name, place in self.chunks())

    def release(self) -> None:
        if self._staging is not None:
            self._staging._give_back(self.size, self._memory, self._offset)
        self._tensors = {}
        self._memory = None
        self._offset = None

    def _hold_in(self, memory: Recycler, device: torch.device) -> None:
        self._memory = memory
        self._tensors = {name: memory.empty(name, spec.shape, spec.dtype, device) for name, spec in self.specs.items()}

    def _offset_of(self, name: str, place: slice) -> int:
        assert self._offset is not None
        offset = self._offset
        for other, spec in self.specs.items():
            if other == name:
                break
            offset += spec.nbytes
        return offset + place.start * self.specs[name].dtype.itemsize


class _Appender:
    """The file into which a link writes one tensor of an upload that waits on disk."""

    def __init__(self, staged: Staged, name: str) -> None:
        assert staged._staging is not None
        self._staging = staged._staging
        self._offset = staged._offset_of(name, slice(0, 0))

    def write(self, data: memoryview) -> None:
        self._staging._write(self._offset, data)
        self._offset += len(data)


def _specs_of(tensors: Tensors) -> dict[str, Spec]:
    return {name: Spec(tensor.dtype, tuple(tensor.shape)) for name, tensor in tensors.items()}
