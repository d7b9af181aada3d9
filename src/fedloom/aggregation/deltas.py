"""The deltas of a round's clients, side by side. They wait on disk, so memory does not grow with a cohort."""

import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from fedloom.aggregation.transforms.clip import clip_buffers, draw_in_outliers
from fedloom.algorithm import Upload
from fedloom.model.tensors import memory_of
from fedloom.system.files import writing

_VALUES_AT_ONCE = 1 << 21


class Deltas:
    """A matrix on disk, with a row for each client."""

    def __init__(self, upload: Upload, folder: Path) -> None:
        self._size = upload.size
        self._dtype = upload.dtype
        #: Each row's client.
        self.clients: list[str] = []
        self._folder = folder
        with writing(folder):
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115

    def __len__(self) -> int:
        return len(self.clients)

    def append(self, client: str, *parts: Tensor) -> None:
        """Add a row, of these parts end to end."""
        column = 0
        for part in parts:
            self._write(len(self), column, part.to(self._dtype))
            column += len(part)
        self.clients.append(client)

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

    def matrix(self) -> Tensor:
        """All of it in memory. `rows` and `blocks` need less."""
        whole = torch.empty(len(self), self._size, dtype=self._dtype)
        self._seek(0, 0)
        self._file.readinto(memory_of(whole))
        return whole

    def rows(self) -> Iterator[Tensor]:
        for index in range(len(self)):
            row = torch.empty(self._size, dtype=self._dtype)
            self._seek(index, 0)
            self._file.readinto(memory_of(row))
            yield row

    def clip(self, before: Tensor, bound: float) -> None:
        """Bound how far each row moves a buffer from its values `before`."""
        if len(self) >= 3:  # of two, either may be the outlier
            for place, block in self.blocks():
                for index, part in enumerate(draw_in_outliers(block, bound)):
                    self._write(index, place.start, part)
        for index, row in enumerate(clip_buffers(self.rows, before, bound)):
            self._write(index, 0, row)

    def blocks(self) -> Iterator[tuple[slice, Tensor]]:
        """A few columns at a time, of all rows."""
        width = max(1, _VALUES_AT_ONCE // len(self))
        for start in range(0, self._size, width):
            block = torch.empty(len(self), min(width, self._size - start), dtype=self._dtype)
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
            result[place] = columns[:, cut : len(self) - cut].mean(1, dtype=torch.float64)
        return result

    def median(self) -> Tensor:
        return self.trimmed_mean((len(self) - 1) // 2)  # which leaves the one or two values in the middle

    def lower_median(self) -> Tensor:
        """The lower median of each column. It is a value that some client has sent, as integers need."""
        return torch.cat([block.median(0).values for _, block in self.blocks()])

    def weighted_sum(self, weights: Tensor) -> Tensor:
        result = torch.empty(self._size, dtype=self._dtype)
        for place, block in self.blocks():
            result[place] = (weights[:, None] * block).sum(0)
        return result
