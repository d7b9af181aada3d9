"""The server's state as a checkpoint's writer reads it, while the run goes on.

A large state is not copied. It stays as it is until the next step, and the writer has mostly finished by then. Only
what that has yet to read is copied before the step.
"""

import threading
from collections import deque
from collections.abc import Iterator

from fedloom.model.tensors import Tensors, aligned, as_bytes, memory_of, safetensors_header
from fedloom.system.processes import return_freed_memory

_PIECE_BYTES = 1 << 20


class Snapshot:
    def __init__(self, tensors: Tensors) -> None:
        ordered = aligned(tensors)
        self._header = safetensors_header(ordered)
        self._lock = threading.Lock()
        #: Each tensor's bytes that have not been read, and whether those are the server's own.
        self._unread = deque(
            (flat, True) if len(flat) > _PIECE_BYTES else (flat.clone(), False)
            for flat in map(as_bytes, ordered.values())
        )
        self._has_copied = False

    def detach(self) -> None:
        """Afterwards the server's tensors may change."""
        with self._lock:
            for index, (flat, is_shared) in enumerate(list(self._unread)):
                if is_shared:
                    self._unread[index] = flat.clone(), False
                    self._has_copied = True

    def pieces(self) -> Iterator[bytes | memoryview]:
        """A safetensors file. It can be read once."""
        yield self._header
        while (piece := self._next_piece()) is not None:
            yield piece

    def _next_piece(self) -> memoryview | None:
        with self._lock:
            if not self._unread:
                return None
            flat, is_shared = self._unread[0]
            if len(flat) > _PIECE_BYTES:
                self._unread[0] = flat[_PIECE_BYTES:], is_shared
            else:
                self._unread.popleft()
            return memory_of(flat[:_PIECE_BYTES].clone())  # so that a step never waits for the disk

    def close(self) -> None:
        with self._lock:
            self._unread.clear()
        if self._has_copied:
            return_freed_memory()
