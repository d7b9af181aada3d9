"""What a table's cells mean: numbers in either decimal style, gaps, categories, and a spreadsheet's row of sums."""

import math
import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

GAPS = frozenset(["", "?", "-", ".", "na", "n/a", "#n/a", "nan", "none", "null"])

_TRUTH = {"true": 1.0, "yes": 1.0, "on": 1.0, "false": 0.0, "no": 0.0, "off": 0.0}
_LARGEST = 3.4e38  # of float32
_SIGNS = str.maketrans({"−": "-", "\xa0": " ", "\u202f": " ", "'": " ", "’": " ", "\uff0e": "."})
_STYLES = {
    mark: re.compile(rf"[-+]?(\d*|[1-9]\d{{0,2}}([ {group}]\d{{3}})+)([{mark}]\d*)?([eE][-+]?\d+)?")
    for mark, group in (".,", ",.")
}


@lru_cache(maxsize=2**16)
def readings(cell: str) -> dict[str, float]:
    """The cell's value under each decimal mark that fits it: "1,234" has two, and "1,5" has one."""
    text = cell.translate(_SIGNS)
    if text.casefold() in _TRUTH:
        return dict.fromkeys(_STYLES, _TRUTH[text.casefold()])
    found = {}
    for mark, style in _STYLES.items():
        if style.fullmatch(text) and re.match(r"[-+]?[.,]?\d", text):
            value = float(re.sub("[ ,]" if mark == "." else "[ .]", "", text).replace(",", "."))
            if abs(value) < _LARGEST:
                found[mark] = value
    return found


@lru_cache(maxsize=2**16)
def category(value: str | float) -> str | float:
    """One form for a value, be it in a cell or in the job: 1, "1.0" and "yes" are equal, and "A" and "a"."""
    if not isinstance(value, str):
        return float(value)
    text = " ".join(unicodedata.normalize("NFKC", value).casefold().split())
    return next(iter(readings(value.strip()).values()), text)


class Numbers:
    """A file's numbers. Those that read two ways wait until the others have shown its decimal mark."""

    def __init__(self, decimal: str | None):
        self._decimal = decimal
        self._shown: set[str] = set()

    def read(self, cell: str) -> float | None:
        """NaN for a gap, and None for a cell that must wait for `settle`."""
        found = readings(cell)
        if self._decimal in found:
            return found[self._decimal]
        if cell.casefold() in GAPS:
            return math.nan
        if not found or self._decimal:
            raise ValueError(f"{cell!r:.60} is not a number")
        if len(found) == 1:
            self._shown.update(found)
        elif found["."] != found[","]:
            return None
        return next(iter(found.values()))

    def settle(self, cell: str, separator: str) -> float:
        if len(self._shown) == 1:
            return readings(cell)[next(iter(self._shown))]
        if not self._shown and "." in cell and separator != ";":
            return readings(cell)["."]
        dot, comma = readings(cell).values()
        raise ValueError(f"{cell!r} may be {dot:g} or {comma:g}. Set task.decimal to '.' or ','")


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
