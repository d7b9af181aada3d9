"""The coordinate-wise median and trimmed mean (Yin et al. 2018), in memory that does not grow with the cohort."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from fedloom.algorithm import Upload
from fedloom.algorithms.aggregation import Mean
from fedloom.algorithms.weighting import Weight
from fedloom.config.job import Aggregate
from fedloom.model.tensors import Tensors, memory_of

_VALUES_AT_ONCE = 1 << 21


class OrderStatistic(Mean):
    """Takes groups of one, and keeps what would have been averaged on disk. Each client has one vote."""

    def __init__(self, uploads: Mapping[str, Upload], spare: Tensors, rule: Aggregate, scratch: Path) -> None:
        super().__init__(uploads, spare)
        self._rule, self._rows = rule, 0
        self._ranked = {name: upload for name, upload in uploads.items() if upload.reduce == "mean"}
        self._files = {name: tempfile.TemporaryFile(dir=scratch) for name in self._ranked}  # noqa: SIM115

    def add(self, tensors: Tensors, weight: Weight) -> None:
        self._rows += 1
        for name, file in self._files.items():
            file.write(memory_of(tensors[name]))
        super().add({name: tensor for name, tensor in tensors.items() if name not in self._files}, weight)

    def result(self) -> Tensors:
        ranked = {name: self._reduce(name) for name in self._ranked} if self._rows else {}
        for file in self._files.values():
            file.close()
        return super().result() | ranked

    def _reduce(self, name: str) -> Tensor:
        file, upload, rows = self._files[name], self._ranked[name], self._rows
        # The median is the mean of the one or two values that the deepest cut leaves.
        cut = (rows - 1) // 2 if self._rule.fraction is None else int(self._rule.fraction * rows)
        result = torch.empty(upload.size, dtype=upload.dtype)
        width = max(1, _VALUES_AT_ONCE // rows)
        for start in range(0, upload.size, width):
            block = torch.empty(rows, min(width, upload.size - start), dtype=upload.dtype)
            for row in range(rows):
                file.seek((row * upload.size + start) * upload.dtype.itemsize)
                file.readinto(memory_of(block[row]))
            columns = block.T.contiguous()
            columns.numpy().sort()  # several times faster than torch's sort, which also makes indices
            result[start : start + width] = columns[:, cut : rows - cut].mean(1, dtype=torch.float64)
        return result
