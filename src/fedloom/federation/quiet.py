"""The built-in tasks as a site runs them under DP-SGD: a bad example teaches nothing, and only the site's log tells.

If it failed the job, or were left out of a client's size, the master could test for a value at no cost.
"""

import logging
import math
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from torch import Tensor

from fedloom.config.components import ParentKeys
from fedloom.config.protections import Protections
from fedloom.datasets.cells import Numbers
from fedloom.datasets.features import Column
from fedloom.errors import InputError
from fedloom.federation.few_bad_rows import forgiving_csv
from fedloom.federation.policy import Policy
from fedloom.model.seeding import derive
from fedloom.program import Program
from fedloom.task import Task
from fedloom.tasks.classifier import Classifier
from fedloom.tasks.image_folder import ImageFolder, Pictures, class_key
from fedloom.tasks.tabular import Csv

_NO_CLASS = -1

log = logging.getLogger("fedloom")


@cache
def _warn(what: str, effect: str) -> None:
    log.warning("the job cannot read %s, so %s. Its master is not told", what, effect)


def _loss_with_no_class(loss: Tensor, target: Tensor) -> Tensor:
    """DP-SGD gives a task one example at a time."""
    return loss * (target >= 0).all()


@dataclass(frozen=True)
class _QuietColumn(Column):
    decimal: str | None = None

    def read(self, cell: str, numbers: Numbers, trained: bool = False, line: int | None = None) -> float | None:
        """Read the cell on its own, since one row must not decide the decimal mark of the others."""
        own = Numbers(self.decimal)
        cells = f"some cells of {self.name!r}"
        try:
            value = super().read(cell, own)
            if value is None:
                _warn(cells, "without task.decimal it takes the dot in 1.234 for a decimal point")
                return own.settle(cell, may_be_european=False)
            return value
        except ValueError:
            _warn(cells, "their rows teach it nothing" if self.required else "they count as gaps")
            return _NO_CLASS if self.required and self.codes else math.nan


class QuietCsv(Csv):
    def __init__(self, **kwargs: ParentKeys) -> None:
        super().__init__(**kwargs)
        schema = self.schema
        *features, target = (
            _QuietColumn(**vars(column), decimal=schema.decimal) for column in (*schema.features, schema.target)
        )
        self.schema = replace(schema, features=features, target=target, takes_any_row=True, needs_person=False)

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        """A target that is no number gives a gradient that is not finite, which DP-SGD drops."""
        if not self.schema.target.codes:
            return super().loss(output, target)
        return _loss_with_no_class(super().loss(output, target.clamp(min=0)), target)


class BudgetedCsv(QuietCsv):
    """No row is taken for the header, or passed over, because of the names that the job has."""

    def __init__(self, **kwargs: ParentKeys) -> None:
        super().__init__(**kwargs)
        self.schema = replace(self.schema, search=False)


class _QuietPictures(Pictures):
    def __getitem__(self, row: int) -> tuple[Tensor, int]:
        try:
            return super().__getitem__(row)
        except InputError:
            _warn(self.paths[row], "that picture teaches it nothing")
            return self.blank(), _NO_CLASS


class QuietImageFolder(ImageFolder):
    pictures = _QuietPictures

    def label_of_unlisted(self, folder: Path) -> int:
        _warn(f"the class {folder.name!r}", "its pictures teach it nothing")
        # Each class keeps a label of its own, since a picture that is linked into several counts once in each.
        return _NO_CLASS - derive("class", class_key(folder.name)) % 2**62

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return _loss_with_no_class(Classifier.loss(self, output, target.clamp(min=0)), target)


def for_site(program: Program, policy: Policy) -> Program:
    """The approved program, as the site runs it."""
    protections = Protections.of(program.job)
    if protections.noise_at_site:
        return quietly(program, under_budget=bool(policy.max_epsilon))
    if protections.masks and program.task.cls is Csv:
        return replace(program, task=replace(program.task, cls=forgiving_csv(policy.min_examples)))
    return program


def quietly(program: Program, under_budget: bool) -> Program:
    """The program, with the quiet form of its task if that has one."""
    forms: dict[type, type[Task]] = {Csv: BudgetedCsv if under_budget else QuietCsv, ImageFolder: QuietImageFolder}
    task = program.task
    if task.cls.__module__.startswith("fedloom.tasks.llm."):
        from fedloom.tasks.llm.quiet import QUIET_FORMS  # other tasks must not need transformers

        forms |= QUIET_FORMS
    return replace(program, task=replace(task, cls=forms.get(task.cls, task.cls)))
