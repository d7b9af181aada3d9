"""The rows of sums, means and the like that end a spreadsheet.

A label alone never drops a row. Last rows are left out only if a sum or a mean among them fits the rows above.
Either way, the caller tells the user the line.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from fedloom.datasets.cells import GAPS, amount_values

_SUMS = ("total", "totals", "totale", "totaal", "sum", "summe", "somme", "suma", "gesamt", "итого", "合计", "合計")
_MEANS = ("mean", "average", "avg", "mittelwert", "durchschnitt", "moyenne", "promedio", "media", "média", "平均")
_SPREADS = ("min", "max", "minimum", "maximum", "sd", "std", "stdev", "std dev", "standard deviation", "variance")
WORDS = (*_SUMS, *_MEANS, *_SPREADS, "subtotal", "sub-total", "overall", "median", "count")
_WORDS = frozenset(WORDS)

#: Gives one of the columns of numbers, by its place among them.
ColumnAt = Callable[[int], np.ndarray]


def label_of(cells: Sequence[str]) -> str | None:
    """The word "Total" or the like, if the row begins with it, and has some number or no other text."""
    label = next(filter(None, cells), "")
    if _word(label) in _WORDS and (is_bare(label, cells) or any(map(amount_values, cells))):
        return label
    return None


def is_bare(label: str, cells: Sequence[str]) -> bool:
    """Whether the row has nothing but its label and numbers."""
    return all(cell == label or cell.casefold() in GAPS or amount_values(cell) for cell in cells)


def _word(label: str) -> str:
    """The label in lower case, and without a remark as in "Mean (n=20)"."""
    return label.casefold().removeprefix("grand ").partition("(")[0].rstrip(" :.")


def is_sum(label: str) -> bool:
    return _word(label) in _SUMS


def first_summary(rows: Sequence[tuple[str, Sequence[str]]], above: ColumnAt) -> int:
    """Where the summaries begin among a table's last `rows`, each of which is a label and its cells of numbers."""

    def column_before(start: int, at: int) -> np.ndarray:
        """The labelled rows before `start` count as examples."""
        examples = [next(iter(amount_values(cells[at]).values()), math.nan) for _, cells in rows[:start]]
        return np.concatenate([above(at), examples])

    first = len(rows)
    for start in reversed(range(len(rows))):
        column = partial(column_before, start)
        if any(_fits_columns(label, cells, column) for label, cells in rows[start:first]):
            first = start
    return first


def _fits_columns(label: str, cells: Sequence[str], column: ColumnAt) -> bool:
    """Whether a row has the sums or the means that its label promises."""
    numbers = {at: amount_values(cell).values() for at, cell in enumerate(cells) if amount_values(cell)}
    if is_sum(label):
        if not numbers:  # Such a row is no example.
            return True
        return any(_is_near(value, np.nansum(column(at))) for at, values in numbers.items() for value in values)
    if _word(label) not in _MEANS or not numbers:
        return False
    for at, values in numbers.items():
        examples = column(at)
        known = examples[~np.isnan(examples)]
        if len(known) < 2 or not any(_is_near(value, known.mean(), 5e-3) for value in values):
            return False
    return True


def ends_in_sums(column: ColumnAt, columns: int) -> bool:
    """Whether each number in the last row is the sum of at least three others above it."""
    for at in range(columns):
        values = column(at)
        above = values[:-1]
        if np.count_nonzero(above) < 3 or not _is_near(values[-1], np.nansum(above, dtype=np.float64)):
            return False
    return columns > 0


def _is_near(value: float, wanted: float, tolerance: float = 1e-3) -> bool:
    """The tolerance allows for cells that were saved rounded. A column of zeros proves nothing."""
    return wanted != 0 and math.isclose(value, wanted, rel_tol=tolerance)
