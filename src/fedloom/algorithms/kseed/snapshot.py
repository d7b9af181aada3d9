"""A copy of the weights on disk."""

import tempfile
import weakref
from collections.abc import Iterator
from typing import IO

import torch
from torch import Tensor

from fedloom.algorithms.kseed.weights import Weights
from fedloom.errors import FedloomError
from fedloom.model.tensors import memory_of
from fedloom.system.files import cache_folder

COPY_SLICE = 2**20


class Snapshot:
    """The weights' values in a file with no name, so they take no memory and outlive no process."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._file = _scratch_file()
        weakref.finalize(self, self._file.close)

    def save(self) -> None:
        self._file.seek(0)
        try:
            for part in self._parts():
                self._file.write(memory_of(part.cpu().contiguous()))
            self._file.flush()
        except OSError as error:
            raise FedloomError(
                f"fedkseed could not keep a copy of the weights under {cache_folder()}: {error.strerror}. "
                "Set FEDLOOM_CACHE to a folder with room for twice the model."
            ) from None

    def restore(self) -> None:
        self._file.seek(0)
        for part in self._parts():
            direct = part.is_cpu and part.is_contiguous()
            staged = (
                part if direct else torch.empty(part.shape, dtype=part.dtype, device="cpu", pin_memory=part.is_cuda)
            )
            self._file.readinto(memory_of(staged))  # type: ignore[attr-defined]
            if not direct:
                part.copy_(staged, non_blocking=part.is_cuda)

    def _parts(self) -> Iterator[Tensor]:
        for parameter in self._weights.parameters:
            if parameter.numel():
                values = parameter.detach().view(-1) if parameter.is_contiguous() else parameter.detach()
                yield from values.split(max(1, COPY_SLICE * len(values) // values.numel()))


def _scratch_file() -> IO[bytes]:
    """In the cache if that can be written, since the system's temporary folder is often memory."""
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=cache_folder())
    except OSError:
        return tempfile.TemporaryFile()
