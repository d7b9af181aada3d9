"""What a table's cells mean: numbers in either decimal style, amounts, gaps and categories."""

import math
import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

GAPS = frozenset(
    [
        *("", "?", "-", "--", "–", "—", ".", "n/a", "n.a.", "nil", "missing"),
        *("na", "<na>", "na_real_", "na_integer_", "na_character_"),  # R
        *(
            "nan",
            "-nan",
            "+nan",
            "nat",
            "none",
            "#na",
            "#n/a n/a",
            "1.#ind",
            "-1.#ind",
            "1.#qnan",
            "-1.#qnan",
        ),  # pandas
        *("null", "\\n", "(null)", "[null]", "<null>", "undefined"),  # databases, whose \N is in lower case here
        *("#n/a", "#nv", "#n/d", "#n/b", "#null!"),  # spreadsheets
    ]
)
LARGEST = 3.4e38  # of float32

_TRUTH = {"true": 1.0, "yes": 1.0, "on": 1.0, "false": 0.0, "no": 0.0, "off": 0.0}
_SIGNS = str.maketrans({"−": "-", "\xa0": " ", "\u202f": " ", "'": " ", "’": " ", "\uff0e": "."})
_STYLES = {
    mark: re.compile(rf"[-+]?(\d*|[1-9]\d{{0,2}}([ {group}]\d{{3}})+)([{mark}]\d*)?([eE][-+]?\d+)?")
    for mark, group in (".,", ",.")
}
_CURRENCY = "[A-Z]{0,2}[$¢-¥₠-⃀￠￡￥]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD"
_AMOUNT = re.compile(rf"([-+−]?)({_CURRENCY})\s?(.+)|(.+?)\s?({_CURRENCY}|%)")


class Exact(str):
    """A number from a file that has types, so that its point is a decimal point."""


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
            if abs(value) < LARGEST:
                found[mark] = value
    return found


def amount(cell: str) -> tuple[dict[str, float], str]:
    """The readings of a number that may have a unit, and that unit. "12%" is 0.12, and "($5)" is −5."""
    owed = cell.startswith("(") and cell.endswith(")")
    if (found := readings(cell)) or not (parts := _AMOUNT.fullmatch(cell[1:-1] if owed else cell[:100])):
        return found, ""
    number, unit = parts[4] or parts[1] + parts[3], parts[2] or parts[5]
    divisor = (100 if unit == "%" else 1) * (-1 if owed else 1)
    return {mark: value / divisor for mark, value in readings(number).items() if not number.isalpha()}, unit


@lru_cache(maxsize=2**16)
def category(value: str | float) -> str | float:
    """One form for a value, be it in a cell or in the job: 1, "1.0" and "yes" are equal, and "A" and "a"."""
    if not isinstance(value, str):
        return float(value)
    text = " ".join(unicodedata.normalize("NFKC", value).casefold().split())
    return next(iter(readings(value.strip()).values()), text)


def spelling(value: str) -> tuple[str]:
    """The form of a value that the job tells apart from another of its `category`."""
    return (unicodedata.normalize("NFC", value.strip()),)


class Numbers:
    """A file's numbers. Those that read two ways take the decimal mark that the others show."""

    def __init__(self, decimal: str | None):
        self.decimal = decimal
        self._shown: set[str] = set()
        self._elsewhere: set[str] = set()
        self._units: dict[str, set[str]] = {}
        #: The first cell that was read by the mark shown so far: its line if that is known, its column, and itself.
        self.trusted: tuple[int | None, str, str] | None = None

    @property
    def mark(self) -> str | None:
        return self.decimal or (next(iter(self._shown)) if len(self._shown) == 1 else None)

    def read(self, cell: str, column: str, line: int | None = None) -> float | None:
        """NaN for a gap, and None for a cell that must wait for `settle`."""
        found, unit = amount(cell)
        if isinstance(cell, Exact) and found:
            found = dict.fromkeys(_STYLES, found["."])
        if not found or (self.decimal and self.decimal not in found):
            if cell.casefold() in GAPS:
                return math.nan
            raise ValueError(f"{cell!r:.60} is not a number")
        if unit or any(found.values()):
            self.use(unit, column)
        if self.decimal:
            return found[self.decimal]
        if len(found) == 1:
            self._shown.update(found)
        elif found["."] != found[","]:
            if not (mark := self.mark):
                return None
            self.trusted = self.trusted or (line, column, cell)
            return found[mark]
        return next(iter(found.values()))

    def use(self, unit: str, column: str) -> None:
        """Beside "$5", a 7 is in dollars. Beside "5%", it may be 7% or 700%."""
        units = self._units.setdefault(column, set())
        if unit not in units:
            if (others := units if "%" in units or unit == "%" else units - {""} if unit else set()) - {unit}:
                both = " and ".join(f"in {one}" if one else "with no unit" for one in (min(others), unit))
                raise UnitError(f"this column has numbers {both}. Write them all in one unit")
            units.add(unit)

    def glance(self, cells: Iterable[str]) -> None:
        """Cells that are not read settle nothing, since "1,2" may be a list. But they can cast doubt."""
        if not self.mark:
            for cell in cells:
                if ("," in cell or "." in cell) and len(cell) < 30 and len(found := amount(cell)[0]) == 1:
                    self._elsewhere.update(found)

    def settle(self, cell: str, semicolons: bool) -> float:
        found = amount(cell)[0]
        if mark := self.mark:
            return found[mark]
        if not self._shown and "." in cell and not semicolons and self._elsewhere != {","}:
            return found["."]
        raise ValueError(f"{cell!r} may be {found['.']:g} or {found[',']:g}. Set task.decimal to '.' or ','")


class UnitError(ValueError):
    """A column mixes units."""
