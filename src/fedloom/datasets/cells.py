"""What a table's cells mean: numbers in either decimal style, amounts, gaps and categories."""

import math
import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

#: What stands for a missing value, in lower case.
GAPS = frozenset(
    [
        *("", "?", "-", "--", "–", "—", ".", "n/a", "n.a.", "nil", "missing"),
        *("na", "<na>", "na_real_", "na_integer_", "na_character_"),  # R
        *("nan", "-nan", "+nan", "nat", "none", "#na", "#n/a n/a"),  # pandas
        *("1.#ind", "-1.#ind", "1.#qnan", "-1.#qnan"),  # older Windows programs
        *("null", "\\n", "(null)", "[null]", "<null>", "undefined"),  # databases, whose \N is in lower case here
        *("#n/a", "#nv", "#n/d", "#n/b", "#null!"),  # spreadsheets
    ]
)
LARGEST = 3.4e38  # of float32

_TRUTH = {"true": 1.0, "yes": 1.0, "on": 1.0, "false": 0.0, "no": 0.0, "off": 0.0}
_SIGNS = str.maketrans({"−": "-", "\xa0": " ", "\u202f": " ", "'": " ", "’": " ", "\uff0e": "."})
#: The form of a number for each decimal mark. The other mark, or a space, may part groups of three digits.
_STYLES = {
    mark: re.compile(rf"[-+]?(\d*|[1-9]\d{{0,2}}([ {group}]\d{{3}})+)([{mark}]\d*)?([eE][-+]?\d+)?")
    for mark, group in (".,", ",.")
}
_PLAIN_NUMBER = re.compile(r"-?[0-9]{1,30}(?:\.[0-9]+)?")
_START_OF_NUMBER = re.compile(r"[-+]?[.,]?\d")
_CURRENCY = "[A-Z]{0,2}[$¢-¥₠-⃀￠￡￥]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD"
_UNIT_FIRST = re.compile(rf"(?P<sign>[-+−]?)(?P<unit>{_CURRENCY})\s?(?P<digits>.+)")
_UNIT_LAST = re.compile(rf"(?P<sign>)(?P<digits>.+?)\s?(?P<unit>{_CURRENCY}|%)")


class Exact(str):
    """A number from a file that has types, so that its point is a decimal point."""


class UnitError(ValueError):
    """A column mixes units."""


class DoubtfulCell(NamedTuple):
    """A number such as 1.234, whose mark may part thousands or decimals."""

    #: None until the caller has found it, if the cell was converted with its whole column.
    line: int | None
    column: str
    text: str


@lru_cache(maxsize=2**16)
def number_values(cell: str) -> dict[str, float]:
    """The cell's value under each decimal mark that fits it: "1,234" has two, "1,5" has one, and a word has none."""
    text = cell.translate(_SIGNS)
    if text.casefold() in _TRUTH:
        return dict.fromkeys(_STYLES, _TRUTH[text.casefold()])
    if not _START_OF_NUMBER.match(text):
        return {}
    values = {}
    for mark, style in _STYLES.items():
        if style.fullmatch(text):
            group_mark = "," if mark == "." else "."
            ungrouped = text.replace(" ", "").replace(group_mark, "")
            value = float(ungrouped.replace(",", "."))
            if abs(value) < LARGEST:
                values[mark] = value
    return values


def amount(cell: str) -> tuple[dict[str, float], str]:
    """The `number_values` of a number that may have a unit, and that unit. "12%" is 0.12, and "($5)" is −5."""
    if values := number_values(cell):
        return values, ""
    is_debt = cell.startswith("(") and cell.endswith(")")
    text = cell[1:-1] if is_debt else cell[:100]
    parts = _UNIT_FIRST.fullmatch(text) or _UNIT_LAST.fullmatch(text)
    if not parts:
        return {}, ""
    number = parts["sign"] + parts["digits"]
    if number.isalpha():  # "yes" is a number, but "$yes" is none.
        return {}, parts["unit"]
    divisor = 100 if parts["unit"] == "%" else 1
    if is_debt:
        divisor = -divisor
    return {mark: value / divisor for mark, value in number_values(number).items()}, parts["unit"]


def amount_values(cell: str) -> dict[str, float]:
    return amount(cell)[0]


@lru_cache(maxsize=2**16)
def category(value: str | float) -> str | float:
    """One form for a value, be it in a cell or in the job: 1, "1.0" and "yes" are equal, and so are "A" and "a"."""
    if not isinstance(value, str) or _PLAIN_NUMBER.fullmatch(value):  # The general way is much slower.
        return float(value)
    if values := number_values(value.strip()):
        return next(iter(values.values()))
    return " ".join(unicodedata.normalize("NFKC", value).casefold().split())


def spelling(value: str) -> tuple[str]:
    """The form of a value that the job tells apart from another of its `category`. No category is a tuple."""
    return (unicodedata.normalize("NFC", value.strip()),)


class Numbers:
    """Reads one file's numbers. A doubtful one, such as 35.000, takes the decimal mark that the others show.

    `decimal` is the mark that the job names, if it does.
    """

    def __init__(self, decimal: str | None):
        self.decimal = decimal
        #: The first doubtful cell that was read by the mark shown so far. It is refused if the other mark turns up too.
        self.first_doubtful: DoubtfulCell | None = None
        self._marks_shown: set[str] = set()
        self._marks_in_unread_cells: set[str] = set()
        self._units_by_column: dict[str, set[str]] = {}

    @property
    def mark(self) -> str | None:
        """The file's decimal mark. None if its numbers have shown none so far, or both."""
        if self.decimal:
            return self.decimal
        return next(iter(self._marks_shown)) if len(self._marks_shown) == 1 else None

    @property
    def awaits_doubtful_cell(self) -> bool:
        return not self.decimal and not self.first_doubtful

    def read(self, cell: str, column: str, line: int | None = None) -> float | None:
        """The cell's value: NaN for a gap, and None for a doubtful cell that must wait for `settle`."""
        values, unit = amount(cell)
        if isinstance(cell, Exact) and values:
            values = dict.fromkeys(_STYLES, values["."])
        if not values or (self.decimal and self.decimal not in values):
            if cell.casefold() in GAPS:
                return math.nan
            raise ValueError(f"{cell!r:.60} is not a number")
        if unit or any(values.values()):  # A bare 0 fits every unit.
            self.check_unit(unit, column)
        if self.decimal:
            return values[self.decimal]
        if len(values) == 1:
            self._marks_shown.update(values)
            return next(iter(values.values()))
        if values["."] == values[","]:
            return values["."]

        mark = self.mark
        if not mark:
            return None
        if not self.first_doubtful:
            self.first_doubtful = DoubtfulCell(line, column, cell)
        return values[mark]

    def check_unit(self, unit: str, column: str) -> None:
        """Refuses a second unit in a column. Beside "$5", a 7 is in dollars. Beside "5%", it may be 7% or 700%."""
        units = self._units_by_column.setdefault(column, set())
        if unit in units:
            return
        if unit == "%" or "%" in units:
            clashing = units
        elif unit:
            clashing = units - {""}
        else:
            clashing = set()
        if clashing:
            both = " and ".join(f"in {one}" if one else "with no unit" for one in (min(clashing), unit))
            raise UnitError(f"this column has numbers {both}. Write them all in one unit")
        units.add(unit)

    def note_marks(self, cells: Iterable[str]) -> None:
        """Looks at cells that are not read. They settle nothing, since "1,2" may be a list, but they can cast doubt."""
        if self.mark:
            return
        for cell in cells:
            if ("," in cell or "." in cell) and len(cell) < 30:
                values = amount_values(cell)
                if len(values) == 1:
                    self._marks_in_unread_cells.update(values)

    def settle(self, cell: str, may_be_european: bool) -> float:
        """The value of a doubtful cell, once all cells were read.

        If no number shows a mark, 35.000 is 35, unless the file `may_be_european` or an unread cell is like 72,5.
        """
        values = amount_values(cell)
        if mark := self.mark:
            return values[mark]
        hints_at_comma = may_be_european or self._marks_in_unread_cells == {","}
        if not self._marks_shown and "." in cell and not hints_at_comma:
            return values["."]
        raise ValueError(f"{cell!r} may be {values['.']:g} or {values[',']:g}. Set task.decimal to '.' or ','")
