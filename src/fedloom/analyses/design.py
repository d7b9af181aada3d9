"""A regression's design matrix, the first sum over it, and the rows that it needs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fedloom.analyses.columns import Columns, check_pooled_counts, complete_rows, is_binary, objection_to_column
from fedloom.analysis import SiteLimits, Sums
from fedloom.errors import InputError
from fedloom.system.text import counted
from fedloom.tasks.tabular import Csv

INTERCEPT = "intercept"
MAX_PARAMETERS = 200
ROWS_PER_PARAMETER = 3
#: So many rows of a design stay in the processor's cache.
BLOCK = 4096


class Term(NamedTuple):
    """A column of the design matrix."""

    name: str
    column: str
    #: For a category: the code of the level that it marks.
    level: int | None = None


class CompleteRows(NamedTuple):
    """A client's rows that have no gap."""

    x: np.ndarray
    outcomes: dict[str, np.ndarray]
    #: The places of the other rows.
    left_out: np.ndarray


class Design:
    """A number is one term. A category has one for each level but the first, with which the others are compared."""

    def __init__(self, task: Csv, outcomes: Sequence[str], has_intercept: bool) -> None:
        self._levels = task.levels
        self._outcomes = outcomes
        self._features = [name for name in task.description["features"] if name not in outcomes]
        self._terms = [term for name in self._features for term in self._terms_of(name)]
        #: Of the parameters.
        self.names = [INTERCEPT] * has_intercept + [term.name for term in self._terms]
        if not self._terms:
            raise InputError("task.features must list the columns of the regression.")
        if len(set(self.names)) < len(self.names):
            twice = next(name for name in self.names if self.names.count(name) > 1)
            raise InputError(f"two coefficients would be called '{twice}'. Rename that column, or list it once.")
        if len(self.names) > MAX_PARAMETERS:
            raise InputError(
                f"the regression has {len(self.names):,} parameters, and the limit is {MAX_PARAMETERS}. List fewer "
                "task.features, or join categories."
            )

    def _terms_of(self, column: str) -> list[Term]:
        if column not in self._levels:
            return [Term(column, column)]
        if len(self._levels[column]) == 1:
            raise InputError(f"task.categories: '{column}' has one value, so it is constant. Remove it, or list more.")
        return [Term(f"{column}={level}", column, code) for code, level in enumerate(self._levels[column]) if code]

    def complete_rows(self, columns: Columns) -> CompleteRows:
        used = [*self._features, *self._outcomes]
        size = len(columns[used[0]])
        x = np.empty((size, len(self._terms)))
        complete = np.empty(size, bool)
        kept = 0
        for start in range(0, size, BLOCK):
            block = {name: columns[name][start : start + BLOCK].copy() for name in used}
            keep = complete[start : start + BLOCK] = complete_rows(block, used)
            terms = [block[column] if level is None else block[column] == level for _, column, level in self._terms]
            rows = np.array(terms, np.float64).T[keep]
            x[kept : kept + len(rows)] = rows
            kept += len(rows)
        outcomes = {name: columns[name][complete] for name in self._outcomes}
        return CompleteRows(x[:kept], outcomes, np.flatnonzero(~complete))

    def totals(self, rows: CompleteRows) -> dict[str, Any]:
        """A client's part of the first sum."""
        candidates = np.flatnonzero(np.isin(rows.x[:BLOCK], (0, 1)).all(0))
        binary = [at for at in candidates if is_binary(rows.x[:, at])]
        return {
            "examples": len(rows.x),
            "left_out": len(rows.left_out),
            "columns": rows.x.sum(0),
            "not_binary": ~np.isin(np.arange(len(self._terms)), binary),
        }

    def check_totals(self, totals: Sums, minimum: int) -> None:
        """On the master, before it asks for any product of two columns."""
        examples = int(totals["examples"])
        if examples < ROWS_PER_PARAMETER * len(self.names):
            raise InputError(
                f"there are too few rows: {examples:,} have no gap, and {counted(len(self.names), 'parameter')} need "
                f"{ROWS_PER_PARAMETER * len(self.names)}. Add rows, or list fewer task.features."
            )
        for column in self._features:
            places = [at for at, term in enumerate(self._terms) if term.column == column]
            if totals["not_binary"][places].any():
                continue
            marked = totals["columns"][places]
            counts = [examples - marked.sum(), *marked]
            if column in self._levels and 0 in counts:
                raise InputError(
                    f"no row without a gap has the value {self._levels[column][counts.index(0)]!r} of '{column}'. "
                    "Join it with another in task.categories, as in [a, [b, c]]."
                )
            check_pooled_counts(counts, column, minimum)

    def objection(self, clients: Sequence[CompleteRows], limits: SiteLimits) -> str | None:
        needed = max(limits.min_examples, ROWS_PER_PARAMETER * len(self.names))
        if sum(len(rows.x) for rows in clients) < needed:
            return (
                f"the site has too few rows: {counted(len(self.names), 'parameter')} need {needed} without a gap. List "
                "fewer task.features, or leave the site out."
            )
        if limits.masked:
            return None
        for name in (*self._features, *self._outcomes):
            values = np.concatenate([self._values(rows, name) for rows in clients])
            if reason := objection_to_column(values, name, name in self._levels, limits.min_examples):
                return reason
        return None

    def _values(self, rows: CompleteRows, column: str) -> np.ndarray:
        """The column as the table has it."""
        if column in rows.outcomes:
            return rows.outcomes[column]
        parts = (rows.x[:, at] * (term.level or 1) for at, term in enumerate(self._terms) if term.column == column)
        return sum(parts, np.zeros(len(rows.x)))


def objection_to_weights(sums: Sums, limits: SiteLimits) -> str | None:
    """The master chooses the coefficients, and so the rows' weights. A row that outweighed the rest would be shown.

    Kish's effective number of rows is below the true one in any fit, so half of `min_examples` must do.
    """
    if "_weights" not in sums or limits.min_examples == 1:
        return None
    total, squares = sums["_weights"]
    if total == 0 and not sums["information"].any() and not sums["score"].any():  # as at a site with no events
        return None
    if 0 < squares < np.inf and total * (total / squares) >= limits.min_examples / 2:
        return None
    return (
        "at the coefficients that the master asks about, a few rows would outweigh all others of the site. In an "
        "honest fit, that means separation or an extreme value. List fewer task.features, or mend the value."
    )
