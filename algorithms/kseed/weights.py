"""A model's trainable parameters as one vector, which the directions index."""

import itertools
import tempfile
import weakref
from collections.abc import Iterator
from typing import IO

import torch
from torch import Tensor, nn

from fedloom.algorithms.kseed import kernels
from fedloom.algorithms.kseed.directions import Combination
from fedloom.cache import cache_folder
from fedloom.errors import FedloomError, InputError

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
COPY_SLICE = 2**20


class Weights:
    """In the order of `model.parameters()`, which names a tied one once."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        named = {name: p for name, p in model.named_parameters() if p.requires_grad}
        for name, parameter in named.items():
            if parameter.dtype not in DTYPES:
                raise InputError(
                    f"fedkseed trains real numbers of 16, 32 or 64 bits, but '{name}' is {parameter.dtype}. "
                    "Freeze or convert it."
                )
            if type(parameter.data) is not Tensor or parameter.layout != torch.strided:
                raise InputError(f"fedkseed needs whole, dense weights, but '{name}' is sharded, sparse or packed")
        self.parameters = list(named.values())
        *self.starts, self.size = itertools.accumulate((p.numel() for p in self.parameters), initial=0)
        self.devices = {p.device for p in self.parameters}
        scripts = (module for module in model.modules() if isinstance(module, torch.jit.ScriptModule))
        self.scripted = {id(p) for module in scripts for p in module.parameters()}

    @torch.no_grad()
    def add(self, combination: Combination) -> None:
        copies = {device: combination.to(device) for device in self.devices}
        for parameter, start in zip(self.parameters, self.starts, strict=True):
            kernels.add(parameter, parameter, copies[parameter.device], start)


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
                self._file.write(_bytes(part.cpu().contiguous()))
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
            staged = part if direct else torch.empty(part.shape, dtype=part.dtype, device="cpu")
            self._file.readinto(_bytes(staged))  # type: ignore[attr-defined]
            if not direct:
                part.copy_(staged)

    def _parts(self) -> Iterator[Tensor]:
        for parameter in self._weights.parameters:
            if parameter.numel():
                values = parameter.detach().view(-1) if parameter.is_contiguous() else parameter.detach()
                yield from values.split(max(1, COPY_SLICE * len(values) // values.numel()))


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


def _scratch_file() -> IO[bytes]:
    """In the cache if that can be written, since the system's temporary folder is often memory."""
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=cache_folder())
    except OSError:
        return tempfile.TemporaryFile()
