"""The rows of sums, means and the like that end a spreadsheet."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from fedloom.datasets.cells import GAPS, amount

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
    if _word(label) in _WORDS and (is_bare(label, cells) or any(amount(cell)[0] for cell in cells)):
        return label
    return None


def is_bare(label: str, cells: Sequence[str]) -> bool:
    """Whether the row has nothing but its label and numbers."""
    return all(cell == label or cell.casefold() in GAPS or amount(cell)[0] for cell in cells)


def _word(label: str) -> str:
    """Without a remark, as in "Mean (n=20)"."""
    return label.casefold().removeprefix("grand ").partition("(")[0].rstrip(" :.")


def is_sum(label: str) -> bool:
    return _word(label) in _SUMS


def first_summary(rows: Sequence[tuple[str, Sequence[str]]], above: ColumnAt) -> int:
    """Where the summaries begin among a table's last, labelled rows. A sum or a mean must prove them to be such."""
    first = len(rows)
    for start in reversed(range(len(rows))):

        def column(at: int, start: int = start) -> np.ndarray:
            examples = [next(iter(amount(cells[at])[0].values()), math.nan) for _, cells in rows[:start]]
            return np.concatenate([above(at), examples])

        if any(_proves(label, cells, column) for label, cells in rows[start:first]):
            first = start
    return first


def _proves(label: str, cells: Sequence[str], column: ColumnAt) -> bool:
    numbers = {at: found.values() for at, cell in enumerate(cells) if (found := amount(cell)[0])}
    if is_sum(label):  # One sum is enough, and a row with no number is no example.
        return not numbers or any(_near(value, np.nansum(column(at))) for at in numbers for value in numbers[at])
    if _word(label) not in _MEANS or not numbers:
        return False
    known = {at: (own := column(at))[~np.isnan(own)] for at in numbers}
    return all(len(own) > 1 and any(_near(one, own.mean(), 5e-3) for one in numbers[at]) for at, own in known.items())


def ends_in_sums(column: ColumnAt, columns: int) -> bool:
    """Whether each number in the last row is the sum of at least three others above it."""
    for at in range(columns):
        own = column(at)
        if np.count_nonzero(own[:-1]) < 3 or not _near(own[-1], np.nansum(own[:-1], dtype=np.float64)):
            return False
    return columns > 0


def _near(value: float, wanted: float, tolerance: float = 1e-3) -> bool:
    """The cells may be shown rounded. A column of zeros proves nothing."""
    return bool(wanted) and math.isclose(value, wanted, rel_tol=tolerance)
