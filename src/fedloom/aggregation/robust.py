"""The coordinate-wise median and trimmed mean (Yin et al. 2018), and the mean under `server.clip`.

Their memory does not grow with the cohort.
"""

import logging
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from fedloom.aggregation.clipping import clip_buffers, draw_in_outliers
from fedloom.aggregation.mean import Fold, Weight
from fedloom.aggregation.pipeline import Aggregator, Need, Uploads
from fedloom.algorithm import Server, Upload
from fedloom.config.job import Job
from fedloom.errors import InputError
from fedloom.model.layout import SEGMENTS
from fedloom.model.tensors import Tensors, memory_of
from fedloom.system.text import some_of

_VALUES_AT_ONCE = 1 << 21
_BUFFERS = SEGMENTS[1:]

log = logging.getLogger("fedloom")


class Deltas:
    """A matrix on disk, with a row for each client."""

    def __init__(self, upload: Upload, folder: Path) -> None:
        self._size, self._dtype, self._rows = upload.size, upload.dtype, 0
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115

    def append(self, row: Tensor) -> None:
        self._rows += 1
        self._file.write(memory_of(row))

    def close(self) -> None:
        self._file.close()

    def rows(self) -> Iterator[Tensor]:
        for index in range(self._rows):
            row = torch.empty(self._size, dtype=self._dtype)
            self._file.seek(index * row.nbytes)
            self._file.readinto(memory_of(row))
            yield row

    def clip(self, before: Tensor, bound: float) -> None:
        """For rows that are buffers' values."""
        if self._rows >= 3:  # of two, either may be the outlier
            for place, block in self.blocks():
                for index, part in enumerate(draw_in_outliers(block, bound)):
                    self._file.seek((index * self._size + place.start) * self._dtype.itemsize)
                    self._file.write(memory_of(part))
        for index, row in enumerate(clip_buffers(self.rows, before, bound)):
            self._file.seek(index * row.nbytes)
            self._file.write(memory_of(row))

    def blocks(self) -> Iterator[tuple[slice, Tensor]]:
        """A few columns at a time, of all rows."""
        width = max(1, _VALUES_AT_ONCE // self._rows)
        for start in range(0, self._size, width):
            block = torch.empty(self._rows, min(width, self._size - start), dtype=self._dtype)
            for row in range(self._rows):
                self._file.seek((row * self._size + start) * self._dtype.itemsize)
                self._file.readinto(memory_of(block[row]))
            yield slice(start, start + width), block

    def trimmed_mean(self, cut: int) -> Tensor:
        """Of each column, without its `cut` lowest and highest values."""
        result = torch.empty(self._size, dtype=self._dtype)
        for place, block in self.blocks():
            columns = block.T.contiguous()
            columns.numpy().sort()  # several times faster than torch's sort, which also makes indices
            result[place] = columns[:, cut : self._rows - cut].mean(1, dtype=torch.float64)
        return result

    def lower_median(self) -> Tensor:
        """Of each column. It is a value that some client has sent, as integers need."""
        return torch.cat([block.median(0).values for _, block in self.blocks()])

    def weighted_sum(self, weights: Tensor) -> Tensor:
        result = torch.empty(self._size, dtype=self._dtype)
        for place, block in self.blocks():
            result[place] = (weights[:, None] * block).sum(0)
        return result


class ClippedMean(Aggregator):
    """Takes groups of one, whose deltas have been clipped. Their buffers wait on disk until the cohort is whole."""

    def begin(self, uploads: Uploads) -> None:
        super().begin(uploads)
        self._uploads = uploads
        self._weights: list[Weight] = []
        self._buffers = {name: Deltas(uploads[name], self.scratch) for name in _BUFFERS if name in uploads}

    def add(self, tensors: Tensors, weight: Weight) -> None:
        self._weights.append(weight)
        for name, buffers in self._buffers.items():
            if name in tensors:  # a client that repeats gives its counters once
                buffers.append(tensors[name])
        super().add({name: tensor for name, tensor in tensors.items() if name not in self._buffers}, weight)

    def finish(self, server: Server) -> Tensors | None:
        tensors = super().finish(server) or {}
        for name, buffers in self._buffers.items():
            if self._weights:
                _clip(buffers, name, server, self.job)
                fold = Fold(self._uploads, self.memory)
                for row, weight in zip(buffers.rows(), self._weights, strict=False):
                    fold.add({name: row}, weight)
                tensors |= fold.tensors
            buffers.close()
        return tensors


def _clip(buffers: Deltas, name: str, server: Server, job: Job) -> None:
    if job.server.clip and name in server.state:
        buffers.clip(server.state[name], job.server.clip)


class FromDisk(Aggregator, ABC):
    """Takes groups of one, and keeps what would have been averaged on disk. Each client has one vote."""

    needs = Need.DELTAS | Need.SINGLE_DELTAS | Need.EQUAL_WEIGHTS

    def check_uploads(self, uploads: Uploads) -> None:
        """It ranks whatever would have been averaged, under any name."""
        own = {name: upload.reduce for name, upload in uploads.items() if name not in _BUFFERS}
        if own.get("parameters", "mean") != "mean" or "mean" not in own.values():
            raise InputError(
                f"server.aggregate: {self.job.server.aggregate.name} ranks the uploads that have reduce='mean', and "
                "this algorithm's delta is not one. Upload it so, or remove the key and combine in update()."
            )
        if others := [name for name, reduce in own.items() if reduce != "mean"]:
            log.warning("server.aggregate does not cover the algorithm's uploads %s", some_of(others))

    def begin(self, uploads: Uploads) -> None:
        super().begin(uploads)
        self._rows = 0
        ranked = [name for name, upload in uploads.items() if upload.reduce == "mean" or name == "counters"]
        self._deltas = {name: Deltas(uploads[name], self.scratch) for name in ranked}

    def add(self, tensors: Tensors, weight: Weight) -> None:
        self._rows += 1
        for name, deltas in self._deltas.items():
            if name in tensors:  # a client that repeats gives its counters once
                deltas.append(tensors[name])
        super().add({name: tensor for name, tensor in tensors.items() if name not in self._deltas}, weight)

    def finish(self, server: Server) -> Tensors | None:
        try:
            others = super().finish(server) or {}
            if not self._rows:
                return others
            if not self._has_enough(server):
                return None
            deltas = dict(self._deltas)
            for name in deltas.keys() & _BUFFERS:
                _clip(deltas[name], name, server, self.job)
            if "counters" in deltas:
                others["counters"] = deltas.pop("counters").lower_median()
            return others | self._combine(deltas)
        finally:
            for kept in self._deltas.values():
                kept.close()

    def _has_enough(self, server: Server) -> bool:
        """Whether so many clients count that the rule holds."""
        return True

    @abstractmethod
    def _combine(self, deltas: dict[str, Deltas]) -> Tensors: ...


class OrderStatistic(FromDisk):
    def _combine(self, deltas: dict[str, Deltas]) -> Tensors:
        fraction = self.job.server.aggregate.fraction
        # The median is the mean of the one or two values that the deepest cut leaves.
        cut = (self._rows - 1) // 2 if fraction is None else int(fraction * self._rows)
        return {name: part.trimmed_mean(cut) for name, part in deltas.items()}
