"""What a table's cells mean: numbers in either decimal style, gaps, and categories."""

import math
import re
import unicodedata
from functools import lru_cache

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
