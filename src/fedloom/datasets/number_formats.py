"""A number as its cell's format shows it. Only the usual formats are known."""

import re
from decimal import ROUND_HALF_UP, Context, Decimal
from functools import cache

#: The formats that a workbook names by a number alone.
BUILT_IN = {"1": "0", "2": "0.00", "3": "#,##0", "4": "#,##0.00", "9": "0%", "10": "0.00%"}

_WORDS = r'(?:"[^"]*"|\\.|[_*].|\[[^\]]*\]|[ $£€¥%])*'
_AMOUNT = re.compile(
    rf"(?P<before>{_WORDS})(?P<groups>#,#*)?#*(?P<digits>0+)(?:\.(?P<decimals>0+))?(?P<after>{_WORDS})"
)
_WORD = re.compile(r'"([^"]*)"|\\(.)|[_*].|\[\$([^\]-]*)[^\]]*\]|\[[^\]]*\]|(.)')
#: The formats of postal codes and record numbers: 00000, or 000-00-0000.
_CODE = re.compile(r"0(?:\\?[- ]?0)+")
_EXACT = Context(prec=400, rounding=ROUND_HALF_UP)


@cache
def pads_with_zeros(code: str) -> bool:
    return set(code) == {"0"} and len(code) > 1


def shown(value: float, code: str) -> str | None:
    """The value as the format `code` shows it, or None if that format is not known here."""
    section, *for_other_signs = code.split(";")
    if for_other_signs and value < 0:
        return None
    if _CODE.fullmatch(section):
        return _as_code(value, section.replace("\\", ""))
    parts = _AMOUNT.fullmatch(section)
    if not parts:
        return None
    number = abs(Decimal(repr(value)))
    if any(word[4] == "%" for word in _WORD.finditer(section)):
        number *= 100
    number = number.quantize(Decimal(f"0.{parts['decimals'] or ''}"), context=_EXACT)
    whole, point, decimals = format(number, ",f" if parts["groups"] else "f").partition(".")
    digits = whole.zfill(len(parts["digits"])) + point + decimals
    sign = "-" if value < 0 and number else ""
    return (sign + _words(parts["before"]) + digits + _words(parts["after"])).strip()


def _as_code(value: float, pattern: str) -> str | None:
    if value < 0 or value != int(value):
        return None
    places = pattern.count("0")
    digits = str(int(value)).zfill(places)
    return digits[:-places] + pattern.replace("0", "{}").format(*digits[-places:])


def _words(code: str) -> str:
    return "".join("".join(groups) for groups in _WORD.findall(code))
