"""What the reducers that look at each client share. The updates wait on disk, so memory does not grow with a cohort."""

import logging
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from fedloom.aggregation.part import DELTA, Need, Uploads
from fedloom.aggregation.reducer import Reducer
from fedloom.aggregation.sums import RunningMean, Update, Weight
from fedloom.aggregation.transforms.clip import clip_buffers, draw_in_outliers
from fedloom.algorithm import Server, Upload
from fedloom.errors import InputError
from fedloom.model.layout import SEGMENTS
from fedloom.model.tensors import Recycler, Tensors, memory_of
from fedloom.system.files import writing
from fedloom.system.text import some_of

_VALUES_AT_ONCE = 1 << 21
_BUFFERS: tuple[str, ...] = SEGMENTS[1:]

log = logging.getLogger("fedloom")


class Deltas:
    """A matrix on disk, with a row for each client."""

    def __init__(self, upload: Upload, folder: Path) -> None:
        self._size = upload.size
        self._dtype = upload.dtype
        self._rows = 0
        self._folder = folder
        with writing(folder):
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115

    def append(self, row: Tensor) -> None:
        self._write(self._rows, 0, row)
        self._rows += 1

    def _seek(self, row: int, column: int) -> None:
        self._file.seek((row * self._size + column) * self._dtype.itemsize)

    def _write(self, row: int, column: int, values: Tensor) -> None:
        with writing(self._folder):
            self._seek(row, column)
            self._file.write(memory_of(values))
            self._file.flush()  # or a full disk would show only at some later read

    def close(self) -> None:
        with suppress(OSError):  # it tries again what `_write` could not flush, and has reported
            self._file.close()

    def rows(self) -> Iterator[Tensor]:
        for index in range(self._rows):
            row = torch.empty(self._size, dtype=self._dtype)
            self._seek(index, 0)
            self._file.readinto(memory_of(row))
            yield row

    def clip(self, before: Tensor, bound: float) -> None:
        """Bound how far each row moves a buffer from its values `before`."""
        if self._rows >= 3:  # of two, either may be the outlier
            for place, block in self.blocks():
                for index, part in enumerate(draw_in_outliers(block, bound)):
                    self._write(index, place.start, part)
        for index, row in enumerate(clip_buffers(self.rows, before, bound)):
            self._write(index, 0, row)

    def blocks(self) -> Iterator[tuple[slice, Tensor]]:
        """A few columns at a time, of all rows."""
        width = max(1, _VALUES_AT_ONCE // self._rows)
        for start in range(0, self._size, width):
            block = torch.empty(self._rows, min(width, self._size - start), dtype=self._dtype)
            # Whole rows lie end to end, and take one read.
            for row, part in enumerate([block] if width >= self._size else block):
                self._seek(row, start)
                self._file.readinto(memory_of(part))
            yield slice(start, start + width), block

    def trimmed_mean(self, cut: int) -> Tensor:
        """The mean of each column, without its `cut` lowest and highest values."""
        result = torch.empty(self._size, dtype=self._dtype)
        for place, block in self.blocks():
            columns = block.T.contiguous()
            columns.numpy().sort()  # several times faster than torch's sort, which also makes indices
            result[place] = columns[:, cut : self._rows - cut].mean(1, dtype=torch.float64)
        return result

    def lower_median(self) -> Tensor:
        """The lower median of each column. It is a value that some client has sent, as integers need."""
        return torch.cat([block.median(0).values for _, block in self.blocks()])

    def weighted_sum(self, weights: Tensor) -> Tensor:
        result = torch.empty(self._size, dtype=self._dtype)
        for place, block in self.blocks():
            result[place] = (weights[:, None] * block).sum(0)
        return result


def _append(matrices: dict[str, Deltas], update: Update) -> None:
    """A client that repeats has a row for each time, but gives its counters once."""
    tensors = update.tensors
    for name, matrix in matrices.items():
        for _ in range(1 if name == "counters" else update.repeats):
            matrix.append(tensors[name])


def _clip(buffers: Deltas, name: str, server: Server, bound: float | None) -> None:
    if bound and name in server.state:
        buffers.clip(server.state[name], bound)


class ClippedMean(Reducer):
    """The mean under `server.clip`. The bound on buffers follows from the whole cohort, so those wait on disk."""

    key = "server.clip"
    needs = Need.SINGLE_DELTAS

    def begin(self, uploads: Uploads) -> None:
        self._uploads = uploads
        self._weights: list[Weight] = []
        self._buffers = {name: Deltas(uploads[name], self.run.scratch) for name in _BUFFERS if name in uploads}

    def add(self, update: Update) -> Update:
        self._weights += [Weight(update.weight.size / update.repeats, update.weight.exponent)] * update.repeats
        _append(self._buffers, update)
        return update.without(self._buffers)

    def finish(self, mean: Tensors, server: Server) -> Tensors:
        for name, buffers in self._buffers.items():
            if self._weights:
                _clip(buffers, name, server, self.bound)
                of_buffers = RunningMean(self._uploads, Recycler())
                for row, weight in zip(buffers.rows(), self._weights, strict=False):
                    of_buffers.add({name: row}, weight)
                mean |= of_buffers.tensors
            buffers.close()
        return mean


class RobustRule(Reducer, ABC):
    """Each client has one vote on whatever would have been averaged. A subclass says how the votes are combined."""

    needs = Need.DELTAS | Need.SINGLE_DELTAS | Need.EQUAL_WEIGHTS
    #: How many votes the round has.
    votes = 0

    def check_uploads(self, uploads: Uploads) -> None:
        own = {name: upload.reduce for name, upload in uploads.items() if name not in _BUFFERS}
        if own.get(DELTA, "mean") != "mean" or "mean" not in own.values():
            raise InputError(
                f"server.aggregate: {self.rule.name} ranks the uploads that have reduce='mean', and "
                "this algorithm's delta is not one. Upload it so, or remove the key and combine in update()."
            )
        if others := [name for name, reduce in own.items() if reduce != "mean"]:
            log.warning("server.aggregate does not cover the algorithm's uploads %s", some_of(others))

    def begin(self, uploads: Uploads) -> None:
        self.votes = 0
        ranked = [name for name, upload in uploads.items() if upload.reduce == "mean" or name == "counters"]
        self._deltas = {name: Deltas(uploads[name], self.run.scratch) for name in ranked}

    def add(self, update: Update) -> Update | None:
        self.votes += update.repeats
        _append(self._deltas, update)
        has_more = update.staged.specs.keys() - self._deltas.keys()
        return update.without(self._deltas) if has_more else None

    def finish(self, mean: Tensors, server: Server) -> Tensors | None:
        try:
            if not self.votes:
                return mean
            if not self.has_enough(server):
                return None
            deltas = dict(self._deltas)
            for name in deltas.keys() & _BUFFERS:
                _clip(deltas[name], name, server, self.bound)
            if "counters" in deltas:
                mean["counters"] = deltas.pop("counters").lower_median()
            return mean | self.combine(deltas)
        finally:
            for matrix in self._deltas.values():
                matrix.close()

    def has_enough(self, server: Server) -> bool:
        """Whether so many clients count that the rule holds."""
        return True

    @abstractmethod
    def combine(self, deltas: dict[str, Deltas]) -> Tensors:
        """Make one tensor of each upload's matrix."""


class ByDistance(RobustRule):
    """A rule that judges each client's delta as a whole, and gives it a share in the result."""

    def combine(self, deltas: dict[str, Deltas]) -> Tensors:
        """Buffers are judged apart: their scale is another, and would hide a bad delta or be hidden by a good one."""
        buffers = {"buffers": deltas.pop("buffers")} if "buffers" in deltas else {}
        combined: Tensors = {}
        for together in filter(None, (deltas, buffers)):
            shares = self.shares(list(together.values()))
            combined |= {name: part.weighted_sum(shares) for name, part in together.items()}
        return combined

    @abstractmethod
    def shares(self, parts: list[Deltas]) -> Tensor:
        """Each client's share in the result. The `parts`, end to end, are the clients' vectors."""
