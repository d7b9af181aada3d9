"""What `Algorithm.message` gives for the clients of one request. Like a version, it never changes."""

import tempfile
import threading
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fedloom.model.tensors import Recycler, Tensors, memory_of, payload
from fedloom.system.files import writing
from fedloom.transport.wire import Spec

#: A worker's executor gets a client's message beside its stored state, under this prefix.
MESSAGE = "message"
#: Past so many bytes, the messages wait in a scratch file, so that memory does not grow with the cohort.
_IN_MEMORY_BYTES = 48 << 20
_CPU = torch.device("cpu")


class _Entry(NamedTuple):
    offset: int
    specs: dict[str, Spec]


class Messages:
    """The loop adds all of them before any work goes out, and then sessions read them."""

    def __init__(self, broadcast: Mapping[str, Tensor], scratch: Path) -> None:
        self._broadcast_bytes = {name: tensor.nbytes for name, tensor in broadcast.items()}
        self._scratch = scratch
        self._entries: dict[str, _Entry] = {}
        self._lock = threading.Lock()
        # It lasts as long as any work refers to it, even work that has been taken back.
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES, dir=str(scratch))  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def add(self, client: str, message: Tensors) -> None:
        """Takes a copy."""
        specs = {name: Spec(tensor.dtype, tuple(tensor.shape)) for name, tensor in message.items()}
        self._entries[client] = _Entry(self._file.tell(), specs)
        with writing(self._scratch):
            for tensor in message.values():
                self._file.write(memory_of(tensor))

    def read(self, client: str, memory: Recycler) -> Tensors:
        offset, specs = self._entries[client]
        message = {name: memory.empty(name, spec.shape, spec.dtype, _CPU) for name, spec in specs.items()}
        with self._lock:
            self._file.seek(offset)
            for tensor in message.values():
                self._file.readinto(memory_of(tensor))
        return message

    def device_bytes(self, client: str, saved: int) -> int:
        """What the client would download as a device: its message, and what that leaves of the broadcast.

        Compression has `saved` so many bytes of the broadcast's parameters.
        """
        specs = self._entries[client].specs
        shared = sum(size for name, size in self._broadcast_bytes.items() if name not in specs)
        return payload(specs) + shared - (0 if "parameters" in specs else saved)
