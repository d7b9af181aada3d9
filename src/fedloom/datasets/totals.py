"""The row of sums that a spreadsheet puts under a table."""

import math
import re
from collections.abc import Sequence

import numpy as np

from fedloom.datasets.cells import GAPS, readings

_LABEL = re.compile(r"(grand )?(totals?|totale?|totaal|sum|summe|somme|suma|gesamt)( ?:)?", re.IGNORECASE)


def totals_label(cells: Sequence[str]) -> str | None:
    """The word "Total" or the like, if the row begins with it and has nothing else but numbers."""
    label = next(filter(None, cells), "")
    if _LABEL.fullmatch(label) and all(cell == label or cell.casefold() in GAPS or readings(cell) for cell in cells):
        return label
    return None


def adds_up(cells: Sequence[str], columns: np.ndarray) -> bool:
    """Whether one of the numbers among `cells` is the sum of its column, or there is no number to be one."""
    sums = np.atleast_1d(np.nansum(columns, axis=0, dtype=np.float64))
    pairs = [(value, total) for cell, total in zip(cells, sums, strict=True) for value in readings(cell).values()]
    # The cells above may be shown rounded. A column of zeros proves nothing.
    return not pairs or any(total and math.isclose(value, total, rel_tol=1e-3) for value, total in pairs)
