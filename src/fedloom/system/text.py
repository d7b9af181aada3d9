"""Other people's text on its way to a terminal, and numbers on their way to strict JSON."""

import math
from collections.abc import Iterable, Sequence
from typing import Any


def printable(text: str) -> str:
    """`text` with its control characters, other than newlines, spelt out."""
    if text.isprintable():  # many times as fast, and a page has thousands of texts
        return text
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", " ")


def is_under(key: str, sections: Iterable[str]) -> bool:
    """Whether a dotted key is one of `sections`, or lies below one."""
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


def some_of(names: Sequence[str], shown: int = 5) -> str:
    rest = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(map(repr, names[:shown])) + rest


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def strict(value: Any) -> Any:
    """`value` with null for each number that JSON cannot hold."""
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
