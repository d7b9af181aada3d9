"""`server.clip`: a bound on how far each client can move the parameters and the buffers."""

import logging
import math
import statistics
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from fedloom.aggregation.part import DELTA, Need, Transform, Uploads
from fedloom.config.job import Job
from fedloom.model.flat import FlatModel, sendable
from fedloom.model.layout import SEGMENTS, Entry
from fedloom.model.tensors import Tensors
from fedloom.system.text import some_of

_SLICE = 1 << 20
_USUAL_DISTANCES = 3

log = logging.getLogger("fedloom")


def _slices(delta: Tensor) -> Sequence[Tensor]:
    return delta.split(_SLICE) if delta.numel() > _SLICE else [delta]


def _norm(delta: Tensor) -> float:
    """In float64, where the square of a hostile value cannot overflow."""
    return math.hypot(*(float(torch.linalg.vector_norm(part, dtype=torch.float64)) for part in _slices(delta)))


def clip_norm(delta: Tensor, bound: float) -> bool:
    """Scale `delta` in place so that its norm is at most `bound`. Gives whether it was larger."""
    norm = _norm(delta)
    if norm > bound:
        factor = bound / norm * (1 - 1e-6)  # so that rounding cannot carry it past the bound
        for part in _slices(delta):
            part.copy_(part.double() * factor)
    return norm > bound


def draw_in_outliers(block: Tensor, clip: float) -> Tensor:
    """Each column's values, within `clip` of its median or within three times their usual distance from it.

    One norm over all buffers is not enough. The largest would set it, and one client could spend it on the smallest.
    """
    values = block.double()
    centre = values.median(0).values
    radius = (_USUAL_DISTANCES * (values - centre).abs().median(0).values).clamp(min=clip)
    drawn_in = values.clamp(centre - radius, centre + radius)
    drawn_in = drawn_in if block.is_floating_point() else drawn_in.round()
    return torch.where((values - centre).abs() > radius, drawn_in.to(block.dtype), block)


def clip_buffers(uploads: Callable[[], Iterator[Tensor]], before: Tensor, clip: float) -> Iterator[Tensor]:
    """Each client's buffers, moved no further from `before` than by `clip` or by the cohort's median change.

    Buffers have the data's scale, and not a step's, so `clip` alone would hold an honest cohort back. A change is
    scaled as a whole, which keeps the ratios of sums to their counts.
    """
    start = sendable(before).double()
    norms = [_norm(values.double() - start) for values in uploads()]
    bound = max(clip, statistics.median_low(norms)) if len(norms) > 1 else clip
    for values, norm in zip(uploads(), norms, strict=True):
        if norm > bound:
            moved = start.lerp(values.double(), bound / norm)
            values = (moved if values.is_floating_point() else moved.round()).to(values.dtype)
        yield values


class Clip(Transform):
    """It has no worker's half, since the master trusts no worker to keep to the bound.

    The bound on buffers follows from the whole cohort, so the reducer applies it.
    """

    key = "server.clip"
    needs = Need.DELTAS | Need.SINGLE_DELTAS

    def __init__(self, job: Job, bound: float) -> None:
        super().__init__(job)
        self._bound = bound
        self._variances: Sequence[Entry] = ()

    def check_uploads(self, uploads: Uploads) -> None:
        super().check_uploads(uploads)
        if others := sorted(uploads.keys() - set(SEGMENTS)):
            log.warning("server.clip does not bound the algorithm's own uploads %s", some_of(others))

    def check_model(self, model: Callable[[], FlatModel]) -> None:
        buffers = model().layout.entries["buffers"]
        self._variances = [entry for entry in buffers if entry.name.endswith("running_var")]

    def decode(self, tensors: Tensors, uploads: Uploads, age: int) -> Tensors:
        clip_norm(tensors[DELTA], self._bound)
        if "buffers" not in tensors:
            return tensors
        for entry in self._variances:
            entry.view(tensors["buffers"]).clamp_(min=0)  # however small, a negative one would make the model NaN
        return tensors
