"""A site's uploads in a secure sum. Large tensors travel as integers, at a scale that all sites share."""

import math
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fedloom.algorithm import Upload
from fedloom.errors import FedloomError
from fedloom.model.flat import sendable
from fedloom.model.layout import SEGMENTS, Layout
from fedloom.model.tensors import Recycler, Tensors
from fedloom.secure.client import Encoder
from fedloom.secure.figures import LEVELS, Figure, Figures, Misfit, Unmasked, pack
from fedloom.secure.masks import add_masks
from fedloom.secure.messages import DELTA, SCALE, SITES, FormatName, Slot, Terms
from fedloom.secure.tallies import tally_places
from fedloom.secure.threads import in_parallel, threads_for
from fedloom.secure.words import RUN, lanes_for, magnitude_bits, read_words, word_count, working_type, write_words

#: What is settled under compression: how many values of the delta share a word.
LANES = "lanes"
#: As in a plain job, compression is for this upload alone.
_COMPRESSED = "parameters"
#: The figure that tells whether the scale is too fine for any site.
_TOO_FINE = "too fine"
#: A buffer of up to so many values travels as figures, since statistics of very different sizes may share it.
_SMALL = 1 << 14
#: The exponent that the lowest level of the scale's sum stands for. The highest level means that no scale will do.
_LOWEST_EXPONENT = -72
#: Scales stay where float64 has room for them.
_MAX_SCALE = 900


class _Rule(Enum):
    """How the sites' parts of a tensor combine. Weights on a count of examples or steps would tell their sizes."""

    WEIGHTED_MEAN = auto()
    SUM = auto()
    #: For integer buffers, whose usual maximum is no sum.
    MEAN_OF_SITES = auto()
    #: For a buffer that adds something up. It grows by all that the clients have added, as `tallies.py` explains.
    INCREMENTS = auto()


@dataclass(frozen=True)
class _Piece:
    """One tensor of the model, within a flat upload."""

    upload: str
    start: int
    size: int
    rule: _Rule

    @property
    def name(self) -> str:
        return f"upload/{self.upload}/{self.start}"

    def of(self, tensors: Mapping[str, Tensor]) -> Tensor:
        return tensors[self.upload][self.start : self.start + self.size]

    def times(self, weight: int) -> int:
        """What a site of this weight multiplies its part by."""
        return weight if self.rule is _Rule.WEIGHTED_MEAN else 1

    def over(self, weight: int, sites: int) -> int:
        """What the master divides the sum by."""
        return sites if self.rule is _Rule.MEAN_OF_SITES else self.times(weight)

    def lanes(self, settled: Mapping[str, list[float]]) -> int:
        return int(settled[LANES][0]) if LANES in settled and self.upload == _COMPRESSED else 1

    def write(self, part: Tensor, weight: int, round: int, scale: float, lanes: int, words: np.ndarray) -> None:
        write_words(_array(part), self.times(weight) / 2.0**scale, words, lanes, label=f"{round} {self.name}")


def _rule(name: str, upload: Upload) -> _Rule:
    if upload.reduce == "sum":
        return _Rule.SUM
    return _Rule.MEAN_OF_SITES if name == "counters" else _Rule.WEIGHTED_MEAN


class Values:
    """What a round's uploads become in a secure sum. The master and each site make the same one."""

    def __init__(self, uploads: Mapping[str, Upload], layout: Layout, broadcast: Tensors, bits: int = 32) -> None:
        """Under compression, a site's delta has at least so many `bits` for each value."""
        self._uploads = uploads
        self._bits = bits
        self._scaled: list[_Piece] = []
        self._wide: dict[_Piece, FormatName] = {}
        tallies = {("buffers", place.start) for place in tally_places(uploads, layout, broadcast)}
        for name, upload in uploads.items():
            # An upload of the parameters' size, such as a control variate, is cut up as they are.
            candidates = (role for role in SEGMENTS[::-1] if role in (name, "parameters"))
            role = next((role for role in candidates if upload.size == layout.sizes[role]), None)
            stretches = [(one.offset, one.size) for one in layout.entries[role]] if role else [(0, upload.size)]
            for start, size in stretches:
                rule = _Rule.INCREMENTS if (name, start) in tallies else _rule(name, upload)
                if size:
                    self._add(_Piece(name, start, size, rule), role)
        # A large buffer travels as its change, so that a constant one keeps its bits. So does one that has no weights.
        unweighted = [piece for piece in self._wide if piece.rule in (_Rule.INCREMENTS, _Rule.MEAN_OF_SITES)]
        buffers = {"buffers", "counters"} & broadcast.keys()
        self._changes = {piece for piece in self._scaled + unweighted if piece.upload in buffers}
        self._bases = {name: sendable(broadcast[name]) for name in {piece.upload for piece in self._changes}}
        self.slots = {piece.name: Slot(format=format, shape=(piece.size,)) for piece, format in self._wide.items()}
        self.slots[_TOO_FINE] = Slot(format="largest")
        self.scale_slots = {SCALE: Slot(format="largest", shape=(len(self._scaled),))}

    def _add(self, piece: _Piece, role: str | None) -> None:
        dtype = self._uploads[piece.upload].dtype
        small = role != "parameters" and piece.size <= _SMALL
        if not dtype.is_floating_point and (small or role != "counters"):
            self._wide[piece] = "whole"
        elif small:
            self._wide[piece] = "exact" if dtype == torch.float64 else "real"
        else:
            self._scaled.append(piece)

    def words(self, settled: Mapping[str, list[float]]) -> int:
        """How many words follow the figures."""
        return sum(word_count(piece.size, piece.lanes(settled)) for piece in self._scaled)

    def _places(self, terms: Terms, words: np.ndarray) -> Iterator[tuple[_Piece, np.ndarray, float]]:
        """Each large tensor, with its words and its scale."""
        at = 0
        for piece, scale in zip(self._scaled, terms.settled[SCALE], strict=True):
            count = word_count(piece.size, piece.lanes(terms.settled))
            yield piece, words[at : at + count], scale
            at += count

    # At a site

    def _part(self, piece: _Piece, tensors: Tensors) -> Tensor:
        """What the site adds, before its weight."""
        if not tensors:
            return torch.zeros(piece.size, dtype=self._uploads[piece.upload].dtype)
        if piece not in self._changes:
            return piece.of(tensors)
        return piece.of(tensors).cpu().double() - piece.of(self._bases).cpu()  # not every device has float64

    def _exponent(self, piece: _Piece, tensors: Tensors, weight: int) -> float:
        """All that the site adds to the tensor is below 2 to this power."""
        low, high = self._part(piece, tensors).aminmax()
        largest = max(-float(low), float(high)) * piece.times(weight)
        if not math.isfinite(largest):
            return math.inf
        return max(math.frexp(largest)[1], _LOWEST_EXPONENT) if largest else _LOWEST_EXPONENT

    def encoders(
        self, figures: Figures, tensors: Tensors, weight: int, memory: Recycler, census: Figures | None = None
    ) -> dict[str, Encoder]:
        """What a site adds to each of the round's sums. `tensors` are its clients' mean, and `weight` is theirs."""
        tensors = tensors if weight else {}  # none of its clients counts, so it adds zeros
        exponents = [self._exponent(piece, tensors, weight) for piece in self._scaled]

        def delta(terms: Terms) -> np.ndarray:
            self._check(terms)
            fits = self._fits(terms, exponents)
            own = {_TOO_FINE: Figure("largest", int(not fits))}
            for piece, format in self._wide.items():
                own[piece.name] = Figure(format, _array(self._part(piece, tensors)), piece.times(weight))
            words = pack(terms, {**figures, **own}, self.words(terms.settled), memory)
            if fits:
                self._encode(terms, tensors, weight, words[terms.head :])
            else:
                _spoil(words[terms.head :])
            return words

        levels = [int(min(exponent - _LOWEST_EXPONENT, LEVELS - 1)) for exponent in exponents]
        return {SCALE: partial(pack, figures={**(census or {}), SCALE: Figure("largest", levels)}), DELTA: delta}

    def _check(self, terms: Terms) -> None:
        """The master sees who refuses, so nothing here may depend on the site's data."""
        if any(terms.slots.get(name) != slot for name, slot in self.slots.items()):
            raise Misfit("the master's terms are not for this model")
        scales = terms.settled.get(SCALE)
        if scales is None or len(scales) != len(self._scaled) or not all(map(_is_scale, scales)):
            raise Misfit("the master's scales are not for this model")
        most_lanes = lanes_for(self._bits, len(terms.members))
        if terms.settled.get(LANES, [1]) not in [[lanes] for lanes in range(1, most_lanes + 1)]:
            raise Misfit("the master asks for fewer bits than the job's compression has")

    def _fits(self, terms: Terms, exponents: list[float]) -> bool:
        sites = len(terms.members)
        return all(
            exponent <= scale + magnitude_bits(piece.lanes(terms.settled), sites)
            for piece, scale, exponent in zip(self._scaled, terms.settled[SCALE], exponents, strict=True)
        )

    def _encode(self, terms: Terms, tensors: Tensors, weight: int, words: np.ndarray) -> None:
        for piece, place, scale in self._places(terms, words):
            piece.write(self._part(piece, tensors), weight, terms.round, scale, piece.lanes(terms.settled), place)

    def delta_times(self, weight: int) -> int:
        """What a site of this weight multiplies its mean delta by."""
        return 1 if self._uploads[_COMPRESSED].reduce == "sum" else weight

    def rounding_error(self, delta: Tensor, weight: int, round: int, settled: Mapping[str, list[float]]) -> Tensor:
        """What a site with this mean delta should have added to that round's sum, less what it did add."""
        error = delta.cpu() * self.delta_times(weight)
        for piece, scale in zip(self._scaled, settled[SCALE], strict=True):
            if piece.upload != _COMPRESSED:
                continue
            lanes = piece.lanes(settled)
            words = np.empty(word_count(piece.size, lanes), np.int32)
            piece.write(piece.of({_COMPRESSED: delta}), weight, round, scale, lanes, words)
            for place, steps in read_words(words, piece.size, lanes):
                piece.of({_COMPRESSED: error})[place] -= torch.from_numpy(steps * 2.0**scale)
        return error

    # On the master

    def settled_by(self, opened: Unmasked) -> dict[str, list[float]]:
        """The scales at which no sum overflows, of all the sites in the scale's sum or of some."""
        [sites] = opened.wholes(SITES)
        lanes = lanes_for(self._bits, sites)
        settled = {LANES: [float(lanes)]} if lanes > 1 else {}
        scales = []
        for piece, level in zip(self._scaled, _levels(opened), strict=True):
            if level >= LEVELS - 1:
                raise FedloomError(
                    f"a site's update in round {opened.terms.round} is too large for any number. Lower the learning "
                    "rate."
                )
            scales.append(float(level + _LOWEST_EXPONENT - magnitude_bits(piece.lanes(settled), sites)))
        return settled | {SCALE: scales}

    def decode(self, opened: Unmasked, weight: int, memory: Recycler) -> Tensors:
        """The round's reduced uploads. `weight` is that of all sites."""
        if opened.largest(_TOO_FINE) != [0]:
            raise FedloomError(
                f"the scale of round {opened.terms.round} is too fine for a site's update, so the sum is void. Check "
                "that all sites run the same fedloom, and go on from the last checkpoint with another seed."
            )
        [sites] = opened.wholes(SITES)
        cpu = torch.device("cpu")
        tensors = {name: memory.empty(name, (one.size,), one.dtype, cpu) for name, one in self._uploads.items()}
        for piece, format in self._wide.items():
            over = piece.over(weight, sites)
            if format == "whole":
                part = torch.tensor([(2 * total + over) // (2 * over) for total in opened.wholes(piece.name)])
            else:
                part = torch.from_numpy(opened.floats(piece.name, over))
            if piece in self._changes:
                part += piece.of(self._bases)
            piece.of(tensors).copy_(part)

        def decode_large(piece: _Piece, words: np.ndarray, scale: float) -> None:
            runs = read_words(words, piece.size, piece.lanes(opened.terms.settled))
            self._decode_large(piece, runs, 2.0**scale / piece.over(weight, sites), piece.of(tensors))

        places = list(self._places(opened.terms, opened.values))
        in_parallel(lambda place: decode_large(*place), places, threads_for(len(opened.values)))
        return tensors

    def _decode_large(
        self, piece: _Piece, runs: Iterator[tuple[slice, np.ndarray]], step: float, target: Tensor
    ) -> None:
        if target.dtype in (torch.float32, torch.float64) and piece not in self._changes:
            array = target.numpy()
            exact_enough = working_type(array.dtype, step)(step)
            with np.errstate(over="ignore"):  # the caller looks for values that are not finite
                for place, sums in runs:
                    array[place] = sums
                    array[place] *= exact_enough
            return
        buffer = np.empty(RUN)
        for place, sums in runs:
            part = torch.from_numpy(np.multiply(sums, step, out=buffer[: len(sums)]))
            if piece in self._changes:
                base = piece.of(self._bases)[place]
                part = base + (part if base.is_floating_point() else part.round().long())
            target[place] = part


def _levels(opened: Unmasked) -> list[int]:
    if opened.terms.slots[SCALE].format == "largest":
        return opened.largest(SCALE)
    # A stored run may have stopped in a round whose scale's sum holds the sums of the sites' largest values.
    exponents = (math.frexp(bound)[1] if math.isfinite(bound) else LEVELS for bound in opened.floats(SCALE))
    return [max(exponent - _LOWEST_EXPONENT, 0) for exponent in exponents]


def _is_scale(scale: float) -> bool:
    return float(scale).is_integer() and abs(scale) <= _MAX_SCALE


def _spoil(words: np.ndarray) -> None:
    """Make the whole sum noise. A refusal would name the site, and zeros would leave the others alone in the sum."""
    words.fill(0)
    add_masks(words, 0, [(secrets.token_bytes(32), 1)])


def _array(tensor: Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
