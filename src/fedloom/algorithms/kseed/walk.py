"""One model's moves along the directions: the rebuild from K scalars, and the local step's parts."""

import tempfile
import weakref
from collections.abc import Callable, Iterator
from typing import IO

import numpy as np
import torch
from torch import Tensor, nn

from fedloom.algorithms.kseed.directions import Directions
from fedloom.algorithms.kseed.probe import perturbed
from fedloom.algorithms.kseed.weights import Weights
from fedloom.errors import FedloomError
from fedloom.model.tensors import memory_of
from fedloom.system.files import cache_folder

COPY_SLICE = 2**20


class WeightsFile:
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
                f"fedkseed could not keep a copy of the weights in the cache: {error.strerror}. "
                "Set FEDLOOM_CACHE to a folder with room for twice the model."
            ) from None

    def restore(self) -> None:
        self._file.seek(0)
        for part in self._parts():
            direct = part.is_cpu and part.is_contiguous()
            staged = part
            if not direct:
                staged = torch.empty(part.shape, dtype=part.dtype, device="cpu", pin_memory=part.is_cuda)
            self._file.readinto(memory_of(staged))  # type: ignore[attr-defined]
            if not direct:
                part.copy_(staged, non_blocking=part.is_cuda)

    def _parts(self) -> Iterator[Tensor]:
        for parameter in self._weights.parameters:
            if parameter.numel():
                values = parameter.detach().view(-1) if parameter.is_contiguous() else parameter.detach()
                yield from values.split(max(1, COPY_SLICE * len(values) // values.numel()))


def _scratch_file() -> IO[bytes]:
    """A file in the cache if that can be written, since the system's temporary folder is often memory."""
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=cache_folder())
    except OSError:
        return tempfile.TemporaryFile()


class Walk:
    """Takes the model's present weights as the start, x₀."""

    def __init__(self, model: nn.Module, directions: Directions) -> None:
        self.weights = Weights(model)
        self._directions = directions
        self._origin = WeightsFile(self.weights)
        self._origin.save()
        self._scalars = np.zeros(0, np.float32)
        # The last rebuild. Kept only once a worker has had to go back to one, as between the clients of a round.
        self._rebuilt: WeightsFile | None = None

    def rebuild(self, scalars: Tensor) -> None:
        """Make the weights x₀ − Σ aⱼzⱼ, rounded once. Even an evaluation may have written to them since."""
        values = np.trim_zeros(scalars.cpu().numpy().copy(), "b")
        again = np.array_equal(values, self._scalars)
        if not values.size:
            self._origin.restore()
        elif again and self._rebuilt:
            self._rebuilt.restore()
        else:
            self._scalars = values[:0]  # so that an interrupted rebuild is not taken for a finished one
            self._origin.restore()
            self.weights.add(self._directions.combine(np.arange(values.size), -values))
            if again or self._rebuilt:
                self._rebuilt = self._rebuilt or WeightsFile(self.weights)
                self._rebuilt.save()
            self._scalars = values

    def probe(self, seed: int, distance: float, loss: Callable[[], Tensor]) -> Tensor:
        """The loss at y + distance·zⱼ."""
        # Not inference mode: a tensor that the model made in it could not be updated afterwards.
        with perturbed(self.weights, self._directions.combine([seed], [distance])), torch.no_grad():
            return loss()

    def descend(self, seed: int, amount: float, dither: int) -> None:
        """y ← y − amount·zⱼ. 16-bit weights are rounded stochastically, with noise keyed by `dither`."""
        self.weights.add(self._directions.combine([seed], [-amount], dither))
