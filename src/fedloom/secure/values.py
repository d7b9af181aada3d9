"""A site's uploads in a secure sum. Large tensors take 32 bits a value, at a scale that a small sum has settled."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import torch
from torch import Tensor

from fedloom.algorithm import Upload
from fedloom.errors import FedloomError
from fedloom.model.flat import sendable
from fedloom.model.layout import SEGMENTS, Layout
from fedloom.model.tensors import Recycler, Tensors
from fedloom.secure.figures import Figure, Misfit, Unmasked
from fedloom.secure.masks import CHUNK, digest, random_words, secret_digest
from fedloom.secure.messages import FormatName, Slot, Terms

#: The purposes of a round's two sums. The first is also the name of its figure, and of what that settles.
SCALE = "scale"
DELTA = "delta"
#: A buffer of up to so many values travels as figures, since statistics of very different sizes may share it.
_SMALL = 1 << 14
#: The sum of a tensor's values is below 2 to this power, in steps of 2 to the power of its scale.
_BITS = 30
#: Scales stay where float64 has room for them.
_MAX_SCALE = 900


@dataclass(frozen=True)
class _Piece:
    """One tensor of the model, within a flat upload."""

    upload: str
    start: int
    size: int

    @property
    def name(self) -> str:
        return f"upload/{self.upload}/{self.start}"

    def of(self, tensors: Mapping[str, Tensor]) -> Tensor:
        return tensors[self.upload][self.start : self.start + self.size]


class Values:
    """A site adds its mean times its weight. Integer buffers too, since their usual maximum is no sum."""

    def __init__(self, uploads: Mapping[str, Upload], layout: Layout, broadcast: Tensors) -> None:
        self._uploads = uploads
        self._scaled: list[_Piece] = []
        self._wide: dict[_Piece, FormatName] = {}
        for name, upload in uploads.items():
            # An upload of the parameters' size, such as a control variate, is cut up as they are.
            candidates = (role for role in SEGMENTS[::-1] if role in (name, "parameters"))
            role = next((role for role in candidates if upload.size == layout.sizes[role]), None)
            stretches = [(one.offset, one.size) for one in layout.entries[role]] if role else [(0, upload.size)]
            for piece in (_Piece(name, start, size) for start, size in stretches if size):
                small = role != "parameters" and piece.size <= _SMALL
                if not upload.dtype.is_floating_point and (small or role != "counters"):
                    self._wide[piece] = "whole"
                elif small:
                    self._wide[piece] = "exact" if upload.dtype == torch.float64 else "real"
                else:
                    self._scaled.append(piece)
        # A large buffer travels as its change, so that a constant one keeps its bits.
        buffers = {piece.upload for piece in self._scaled} & {"buffers", "counters"} & broadcast.keys()
        self._bases = {name: sendable(broadcast[name]) for name in buffers}
        self.count = sum(piece.size for piece in self._scaled)
        self.slots = {piece.name: Slot(format=format, shape=(piece.size,)) for piece, format in self._wide.items()}
        self.scale_slots = {SCALE: Slot(format="exact", shape=(len(self._scaled),))}

    def _times(self, piece: _Piece, weight: int) -> int:
        return 1 if self._uploads[piece.upload].reduce == "sum" else weight

    def _plain(self, piece: _Piece, tensors: Tensors) -> Tensor:
        values = piece.of(tensors)
        if piece.upload not in self._bases:
            return values
        return values.cpu().double() - piece.of(self._bases).cpu()  # not every device has float64

    def _places(self, values: np.ndarray) -> Iterator[tuple[_Piece, np.ndarray]]:
        at = 0
        for piece in self._scaled:
            yield piece, values[at : at + piece.size]
            at += piece.size

    # At a site

    def bounds(self, tensors: Tensors, weight: int) -> list[Fraction | float]:
        """The largest of what the site adds to each tensor."""
        ends = (self._plain(piece, tensors).aminmax() for piece in self._scaled)
        largest = zip((max(-float(low), float(high)) for low, high in ends), self._scaled, strict=True)
        return [Fraction(one) * self._times(piece, weight) if math.isfinite(one) else one for one, piece in largest]

    def figures(self, tensors: Tensors, weight: int) -> dict[str, Figure]:
        wide = self._wide.items()
        return {one.name: Figure(format, _array(one.of(tensors)), self._times(one, weight)) for one, format in wide}

    def encode(
        self, terms: Terms, tensors: Tensors, weight: int, bounds: list[Fraction | float], words: np.ndarray
    ) -> None:
        """Fill in the values of what `pack` has given."""
        scales = terms.settled.get(SCALE, [])
        if len(scales) != len(bounds) or not all(float(scale).is_integer() for scale in scales):
            raise Misfit("the master's scales are not for this model")
        for (piece, place), scale, bound in zip(self._places(words[terms.head :]), scales, bounds, strict=True):
            if not (abs(scale) <= _MAX_SCALE and bound <= 2.0 ** (scale + _BITS)):
                raise Misfit("the master's scale is too fine for the site's values, which would be clipped")
            _round(_array(self._plain(piece, tensors)), self._times(piece, weight) / 2.0**scale, place)

    # On the master

    def scales(self, opened: Unmasked) -> list[float]:
        """The sum of the sites' largest values bounds each value of the sum, of all these sites or of some."""
        scales = []
        for bound in opened.exact(SCALE):
            bits = bound.numerator.bit_length() - bound.denominator.bit_length() + 1 if bound else 0
            if bound is None or bits - _BITS > _MAX_SCALE:
                raise _diverged(opened)
            scales.append(float(max(bits - _BITS, -_MAX_SCALE)))
        return scales

    def decode(self, opened: Unmasked, weight: int, memory: Recycler) -> Tensors:
        """The round's reduced uploads. `weight` is that of all sites."""
        cpu = torch.device("cpu")
        buffer = np.empty(CHUNK)
        tensors = {name: memory.empty(name, (one.size,), one.dtype, cpu) for name, one in self._uploads.items()}
        for piece, format in self._wide.items():
            over = self._times(piece, weight)
            target = piece.of(tensors)
            if format == "whole":
                target.copy_(torch.tensor([(2 * total + over) // (2 * over) for total in opened.wholes(piece.name)]))
            else:
                target.copy_(torch.from_numpy(opened.floats(piece.name, over)))
        for (piece, place), scale in zip(self._places(opened.values), opened.terms.settled[SCALE], strict=True):
            target = piece.of(tensors)
            step = 2.0**scale / self._times(piece, weight)
            for at in range(0, piece.size, CHUNK):
                part = torch.from_numpy(np.multiply(place[at : at + CHUNK], step, out=buffer[: piece.size - at]))
                if piece.upload in self._bases:
                    base = piece.of(self._bases)[at : at + CHUNK]
                    part = base + (part if base.is_floating_point() else part.round().long())
                target[at : at + CHUNK] = part
        return tensors


def _round(values: np.ndarray, factor: float, words: np.ndarray) -> None:
    """Round each product up or down at random, without bias.

    Rounded to the nearest, a smaller site would add only zeros at a coarse scale, and leave the largest alone in the
    sum. The draws follow from the values, which the master does not know, so every run has the same bits.
    """
    seed = digest([secret_digest(bytes(32), [values.view(np.uint8).data]), factor.hex().encode()])
    fixed = np.empty(min(CHUNK, len(values)), np.int64)
    with_fraction = np.float64(factor * 2**32)
    for at, draws in zip(range(0, len(values), CHUNK), random_words(seed, len(values)), strict=True):
        part = np.multiply(values[at : at + CHUNK], with_fraction, out=fixed[: len(draws)], casting="unsafe")
        part += draws
        np.right_shift(part, 32, out=words[at : at + CHUNK], casting="unsafe")


def _array(tensor: Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def _diverged(opened: Unmasked) -> FedloomError:
    return FedloomError(
        f"a site's update in round {opened.terms.round} is too large for any number. Lower the learning rate."
    )
