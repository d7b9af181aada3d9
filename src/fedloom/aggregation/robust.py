"""The coordinate-wise median and trimmed mean (Yin et al. 2018), in memory that does not grow with the cohort."""

import logging
import tempfile

import torch
from torch import Tensor

from fedloom.aggregation.mean import Weight
from fedloom.aggregation.pipeline import Aggregator, Need, Uploads
from fedloom.algorithm import Server
from fedloom.errors import InputError
from fedloom.model.layout import SEGMENTS
from fedloom.model.tensors import Tensors, memory_of
from fedloom.system.text import some_of

_VALUES_AT_ONCE = 1 << 21

log = logging.getLogger("fedloom")


class OrderStatistic(Aggregator):
    """Takes groups of one, and keeps what would have been averaged on disk. Each client has one vote."""

    needs = Need.DELTAS | Need.SINGLE_DELTAS | Need.EQUAL_WEIGHTS

    def check_uploads(self, uploads: Uploads) -> None:
        """It ranks whatever would have been averaged, under any name."""
        own = {name: upload.reduce for name, upload in uploads.items() if name not in SEGMENTS[1:]}
        if own.get("parameters", "mean") != "mean" or "mean" not in own.values():
            raise InputError(
                f"server.aggregate: {self.job.server.aggregate.name} ranks the uploads that have reduce='mean', and "
                "this algorithm's delta is not one. Upload it so, or remove the key and combine in update()."
            )
        if others := [name for name, reduce in own.items() if reduce != "mean"]:
            log.warning("server.aggregate does not cover the algorithm's uploads %s", some_of(others))

    def begin(self, uploads: Uploads) -> None:
        super().begin(uploads)
        self._rule, self._rows = self.job.server.aggregate, 0
        self._ranked = {name: upload for name, upload in uploads.items() if upload.reduce == "mean"}
        self._files = {name: tempfile.TemporaryFile(dir=self.scratch) for name in self._ranked}  # noqa: SIM115

    def add(self, tensors: Tensors, weight: Weight) -> None:
        self._rows += 1
        for name, file in self._files.items():
            file.write(memory_of(tensors[name]))
        super().add({name: tensor for name, tensor in tensors.items() if name not in self._files}, weight)

    def finish(self, server: Server) -> Tensors:
        ranked = {name: self._reduce(name) for name in self._ranked} if self._rows else {}
        for file in self._files.values():
            file.close()
        return super().finish(server) | ranked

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
