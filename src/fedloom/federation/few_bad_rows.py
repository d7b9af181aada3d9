"""The `csv` task as a site runs it under masks: a few rows that cannot be read do not fail the job.

The master would see that failure, and it would tell of one person. A column with `min_examples` such cells or more is
a mistake in the job or the table, and still fails it.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import TensorDataset

from fedloom.datasets.cells import Numbers
from fedloom.datasets.features import Column, Schema
from fedloom.datasets.mapped import Arrays
from fedloom.datasets.persons import with_person_ids
from fedloom.datasets.reporting import note
from fedloom.errors import InputError
from fedloom.tasks.tabular import Csv, only_rows

_NO_CLASS = -1


@dataclass(frozen=True)
class _CountingColumn(Column):
    unread: Counter[str] = field(default_factory=Counter)

    def read(self, cell: str, numbers: Numbers, trained: bool = False, line: int | None = None) -> float | None:
        try:
            return super().read(cell, numbers, trained, line)
        except ValueError:
            self.unread[self.name] += 1
            return _NO_CLASS if self.required and self.codes else math.nan


@dataclass(frozen=True)
class _ForgivingSchema(Schema):
    minimum: int = 1

    def read(self, files: Sequence[Path], group_by: str | None = None, person: str | None = None) -> Arrays:
        try:
            return Schema.read(replace(self, takes_any_row=False), files, group_by, person)
        except InputError as error:
            unread: Counter[str] = Counter()
            *features, target = (_CountingColumn(**vars(one), unread=unread) for one in (*self.features, self.target))
            arrays = Schema.read(replace(self, features=features, target=target), files, group_by, person)
            if not 0 < max(unread.values(), default=0) < self.minimum:
                raise
            effect = "Such a cell is a gap, a row with no target is left out, and the master is not told."
            note(f"{error} {effect}", f"{unread.total()} of the cells cannot be read")
            return arrays


def forgiving_csv(minimum: int) -> type[Csv]:
    class ForgivingCsv(Csv):
        def _read(
            self, files: list[Path], group_by: str | None, person: str | None = None
        ) -> tuple[Arrays, TensorDataset]:
            self.schema = replace(_ForgivingSchema(**vars(self.schema)), takes_any_row=True, minimum=minimum)
            arrays, _ = super()._read(files, group_by, person)
            targets = arrays["y"]
            if self.schema.target.required:
                arrays = only_rows(targets != _NO_CLASS if self.schema.target.codes else np.isfinite(targets), arrays)
            dataset = TensorDataset(torch.from_numpy(arrays["x"]), torch.from_numpy(arrays["y"]))
            return arrays, with_person_ids(dataset, arrays["persons"] if person else None)

    return ForgivingCsv
