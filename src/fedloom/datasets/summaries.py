"""The rows of sums, means and the like that end a spreadsheet.

None is ever left out, since it may be an example. The user is told its line, and decides.
"""

import math
from collections.abc import Sequence

import numpy as np

from fedloom.datasets.cells import GAPS, amount_values
from fedloom.errors import InputError

_SUMS = ("total", "totals", "totale", "totaal", "sum", "summe", "somme", "suma", "gesamt", "итого", "合计", "合計")
_MEANS = ("mean", "average", "avg", "mittelwert", "durchschnitt", "moyenne", "promedio", "media", "média", "平均")
_SPREADS = ("min", "max", "minimum", "maximum", "sd", "std", "stdev", "std dev", "standard deviation", "variance")
WORDS = (*_SUMS, *_MEANS, *_SPREADS, "subtotal", "sub-total", "overall", "median", "count")
_WORDS = frozenset(WORDS)


def label_of(cells: Sequence[str]) -> str | None:
    """The word "Total" or the like, if the row begins with it, and has some number or no other text."""
    label = next(filter(None, cells), "")
    if _word(label) not in _WORDS:
        return None
    has_other_text = any(cell != label and cell.casefold() not in GAPS for cell in cells)
    if has_other_text and not any(map(amount_values, cells)):
        return None
    return label


def refuse_totals(label: str, where: str) -> None:
    """Refuses one of a table's last rows if its label means a sum or a mean. "Max" or "SD" may well be a name."""
    if _word(label) in (*_SUMS, *_MEANS):
        raise InputError(
            f"{where}: this row is labelled {label!r:.40}, like a row of totals. "
            "Delete it, and any other summary beside it. If it is data, move it up."
        )


def _word(label: str) -> str:
    """The label in lower case, and without a remark as in "Mean (n=20)"."""
    return label.casefold().removeprefix("grand ").partition("(")[0].rstrip(" :.")


def ends_in_sum(column: np.ndarray) -> bool:
    """Whether the last number is the sum of at least three others, as far as a cell that was saved rounded shows."""
    above = column[:-1]
    if np.count_nonzero(above) < 3:
        return False
    total = np.nansum(above, dtype=np.float64)
    return total != 0 and math.isclose(column[-1], total, rel_tol=1e-3)
