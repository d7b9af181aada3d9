"""Weights, counts and metrics in a secure sum. End to end they are one huge integer, which is masked as a whole."""

import math
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from fedloom.model.tensors import Recycler
from fedloom.secure.messages import FORMATS, SITES, FormatName, Slot, Terms

#: A slot's top bits: one for the sign, ten for the carries of a thousand sites, and the rest to count misfits.
_SPARE_BITS = 24
_CARRY_BITS = 11
#: A figure in the format `largest` is a whole number below this. Each level has so many bits in the slot.
LEVELS = 256
_LEVEL_BITS = 40


class Misfit(Exception):
    """The terms do not fit the site's input."""


@dataclass(frozen=True)
class Figure:
    format: FormatName
    values: Any
    #: A weight, by which the values are multiplied without rounding.
    times: int = 1

    @property
    def slot(self) -> Slot:
        return Slot(format=self.format, shape=np.shape(self.values))


Figures = Mapping[str, Figure]


def _limit(name: FormatName) -> int:
    return 1 << 8 * FORMATS[name].size - _SPARE_BITS


def _unary(level: int) -> bytes:
    """Random bits in each level up to this one, and zeros in the rest.

    A sum is then uniform up to the largest level, whichever sites have reached it. The lowest level has the highest
    bits, so carries run only into levels that are random anyway. Once in 2⁴⁰ sums, the largest level adds up to zero.
    """
    bits = secrets.randbits(_LEVEL_BITS * (level + 1)) << _LEVEL_BITS * (LEVELS - 1 - level)
    return bits.to_bytes(FORMATS["largest"].size, "little")


def _encoded(figure: Figure) -> Iterator[bytes]:
    """A value that is not finite, or is too large, sets a bit that the master finds. So none is ever clipped."""
    if figure.format == "largest":
        yield from map(_unary, np.ravel(figure.values).tolist())
        return
    size, fraction_bits = FORMATS[figure.format]
    limit = _limit(figure.format)
    for value in np.ravel(figure.values).tolist():
        fixed = limit
        if not isinstance(value, float) or math.isfinite(value):
            above, below = value.as_integer_ratio()
            fixed = (above * figure.times << fraction_bits) // below
        yield (fixed + limit if abs(fixed) < limit else limit << _CARRY_BITS).to_bytes(size, "little")


def pack(terms: Terms, figures: Figures, values: int = 0, memory: Recycler | None = None) -> np.ndarray:
    """A site's upload before its masks, with room for the values. A figure that the site lacks is zero."""
    if terms.values != values:
        raise Misfit(f"the master asks for {terms.values} values, and the site has {values}")
    head = bytearray()
    figures = {**figures, SITES: Figure("whole", 1)}
    for name, slot in terms.slots.items():
        figure = figures.get(name)
        if figure and figure.slot == slot:
            head += b"".join(_encoded(figure))
        else:
            head += next(_encoded(Figure(slot.format, 0))) * math.prod(slot.shape)
    empty = (memory or Recycler()).empty("words", (terms.head + terms.values,), torch.int32, torch.device("cpu"))
    words = empty.numpy().view(np.uint32)
    words[: terms.head] = np.frombuffer(head, np.uint32)
    return words


class Unmasked:
    """A sum without its masks."""

    def __init__(self, terms: Terms, words: np.ndarray) -> None:
        self.terms = terms
        self.head = words[: terms.head].tobytes()
        self.values = words[terms.head :].view(np.int32)
        self._starts: dict[str, int] = {}
        at = 0
        for name, slot in terms.slots.items():
            self._starts[name] = at
            at += slot.nbytes
        self._sites = self._count_sites()

    def _count_sites(self) -> int:
        """Each site has added 1 and the offset that makes its figures positive."""
        start = self._starts[SITES]
        total = int.from_bytes(self.head[start : start + FORMATS["whole"].size], "little")
        return total // (_limit("whole") + 1)

    def _fixed(self, name: str) -> Iterator[int | None]:
        slot = self.terms.slots[name]
        start = self._starts[name]
        size = FORMATS[slot.format].size
        limit = _limit(slot.format)
        for at in range(start, start + slot.nbytes, size):
            total = int.from_bytes(self.head[at : at + size], "little")
            yield total - limit * self._sites if total < limit << _CARRY_BITS else None

    def exact(self, name: str) -> list[Fraction | None]:
        """None where a site's value did not fit."""
        unit = 1 << FORMATS[self.terms.slots[name].format].fraction_bits
        return [None if fixed is None else Fraction(fixed, unit) for fixed in self._fixed(name)]

    def largest(self, name: str) -> list[int]:
        start = self._starts[name]
        size = FORMATS["largest"].size
        levels = []
        for at in range(start, start + self.terms.slots[name].nbytes, size):
            zero_bits = 8 * (size - len(self.head[at : at + size].lstrip(b"\0")))
            levels.append(max(LEVELS - 1 - zero_bits // _LEVEL_BITS, 0))
        return levels

    def wholes(self, name: str) -> list[int]:
        return [fixed or 0 for fixed in self._fixed(name)]  # any count fits

    def floats(self, name: str, over: int = 1) -> np.ndarray:
        """In the figure's shape, with NaN where a site's value did not fit."""
        slot = self.terms.slots[name]
        unit = over << FORMATS[slot.format].fraction_bits
        fits = (
            math.nan if fixed is None or abs(fixed) >> 1023 >= unit else fixed / unit for fixed in self._fixed(name)
        )
        return np.fromiter(fits, np.float64).reshape(slot.shape)
