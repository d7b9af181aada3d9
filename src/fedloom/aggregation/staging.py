"""Where uploads and partial sums wait for their turn: in memory while they fit a small budget, and else on disk.

So no process grows with the cohort, the workers or the depth of the tree. While a reducer adds large uploads as they
come, one that finds no memory stays at its worker until some is free.
"""

import os
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from fedloom.model.tensors import Recycler, Tensors, is_finite, memory_of, part_of, payload
from fedloom.system.files import writing
from fedloom.system.processes import return_freed_memory
from fedloom.transport.link import CHUNK_BYTES, Link
from fedloom.transport.wire import Spec

#: Memory holds a few of the largest uploads, or as many small ones as fit in this.
_SMALL_BYTES = 48 << 20
#: An accelerator may have no room for a sum past this size, which then waits in the host's memory.
_LARGEST_ON_DEVICE = 1 << 30
#: Bytes a second. If memory comes free more slowly, the links are thin, and each upload had better use its own.
_DISK_RATE = 100 << 20
#: Well within the time after which a link that stands still is dropped.
_LONGEST_WAIT_SECONDS = 60.0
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
        self._lock = threading.Condition(threading.Lock())
        #: While uploads are added as they come: each owner's leaf in the tree.
        self._leaves: Mapping[Hashable, int] = {}
        #: The leaves of the uploads that wait at their workers, and of the one that was last given memory.
        self._queued: list[int] = []
        self._last_leaf = 0
        self._moved_at = 0.0
        self._memory_in_use = 0
        self._largest = 0
        #: By size: memory and stretches of the file that have been given back.
        self._free_memory: dict[int, list[Recycler]] = defaultdict(list)
        self._free_offsets: dict[int, list[int]] = defaultdict(list)
        self._file: IO[bytes] | None = None
        self._file_end = 0
        self._disk_in_use = 0

    @contextmanager
    def draining(self, leaves: Mapping[Hashable, int]) -> Iterator[None]:
        """The block adds the uploads of these owners as they come, and so keeps freeing memory."""
        with self._lock:
            self._leaves = leaves
        try:
            yield
        finally:
            with self._lock:
                self._leaves = {}
                self._lock.notify_all()

    def room_for(self, size: int) -> int:
        """How many uploads of this size the memory holds."""
        return self._budget() // max(size, 1)

    def receive(self, specs: Mapping[str, Spec], link: Link, owner: Hashable = None) -> "Staged":
        """Take a whole upload from a link."""
        staged = self._allocate(specs, _CPU, owner)
        try:
            if staged.in_memory:
                link.receive(staged.tensors())
            else:
                for name, spec in specs.items():
                    link.receive_file(_Appender(staged, name), spec.nbytes)  # type: ignore[arg-type]
            if staged.in_memory and staged.size > CHUNK_BYTES:
                staged._is_finite = staged.is_finite()  # here, sessions do that side by side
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
        return_freed_memory()

    def _allocate(self, specs: Mapping[str, Spec], device: torch.device, owner: Hashable = None) -> "Staged":
        staged = Staged(specs, self)
        with self._lock:
            self._largest = max(self._largest, staged.size)
            if owner in self._leaves:
                self._wait_for_memory(staged.size, self._leaves[owner])
            if self._fits(staged.size):
                staged._hold_in(self._take_memory(staged.size), device)
            else:
                staged._offset = self._take_disk(staged.size)
        return staged

    def _budget(self) -> int:
        return max(_SMALL_BYTES, self._room * self._largest)

    def _fits(self, size: int) -> bool:
        return self._memory_in_use + size <= self._budget()

    def _wait_for_memory(self, size: int, leaf: int) -> None:
        """Or until waiting no longer pays. The leaf nearest to the last one goes first, so that siblings meet."""
        began = time.monotonic()
        self._queued.append(leaf)
        try:
            while self._leaves:
                if self._fits(size) and leaf == min(self._queued, key=lambda other: other ^ self._last_leaf):
                    self._last_leaf = leaf
                    return
                deadline = min(max(began, self._moved_at) + size / _DISK_RATE, began + _LONGEST_WAIT_SECONDS)
                if time.monotonic() >= deadline:
                    return
                self._lock.wait(deadline - time.monotonic())
        finally:
            self._queued.remove(leaf)
            self._lock.notify_all()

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
                if self._queued:
                    self._moved_at = time.monotonic()
                    self._lock.notify_all()
            if offset is not None:
                self._disk_in_use -= size
                self._free_offsets[size].append(offset)
            if self._file is not None and not self._disk_in_use:
                self._file.close()
                self._file = None
                self._file_end = 0
                self._free_offsets.clear()
        if offset is not None and size > CHUNK_BYTES:
            return_freed_memory()  # the chunks that were read have left holes in the heap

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
        #: Known from its arrival until its values are first handed out.
        self._is_finite: bool | None = None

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
        self._is_finite = None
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
        self._is_finite = None
        if self._staging is None or self.in_memory:
            return part_of(self._tensors[name], place)
        chunk = torch.empty(place.stop - place.start, dtype=self.specs[name].dtype)
        self._staging._read(self._offset_of(name, place), memory_of(chunk))
        return chunk

    def write(self, name: str, place: slice, chunk: Tensor) -> None:
        self._is_finite = None
        if self._staging is None or self.in_memory:
            self._tensors[name][place].copy_(chunk)
        else:
            self._staging._write(self._offset_of(name, place), memory_of(chunk))

    def move_to_disk(self) -> None:
        assert self._staging is not None and self.in_memory
        with self._staging._lock:
            self._offset = self._staging._take_disk(self.size)
        for name, place in self.chunks():
            self.write(name, place, self._tensors[name][place])
        memory = self._memory
        self._tensors = {}
        self._memory = None
        self._staging._give_back(self.size, memory, None)

    def is_finite(self) -> bool:
        if self._is_finite is not None:
            return self._is_finite
        if self.in_memory:
            return all(map(is_finite, self._tensors.values()))
        return all(is_finite(self.read(name, place)) for name, place in self.chunks())

    def release(self) -> None:
        self._tensors = {}  # first, or the next upload would find the memory in use
        if self._staging is not None:
            self._staging._give_back(self.size, self._memory, self._offset)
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
