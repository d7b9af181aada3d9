"""A tensor as the 32-bit words of a secure sum. Under compression, a word has several lanes, each with one value."""

from collections.abc import Iterator

import numpy as np

from fedloom.secure.masks import digest, random_words

#: Values at a time. The rounding and the places of the lanes depend on it.
RUN = 1 << 15
#: The places in the table of draws at which a run may begin.
_STARTS = 1024
#: So many of a tensor's values go into the seed of its rounding.
_PROBED_VALUES = 1024


def lanes_for(bits: int, sites: int) -> int:
    """How many values fit in a word, if each site's has so many bits. A lane also needs room for the carries."""
    return max(1, 32 // (bits + sites.bit_length()))


def magnitude_bits(lanes: int, sites: int) -> int:
    """If no site adds more than 2 to this power, a lane holds the sum and its sign."""
    return min(32 // lanes, 31) - 1 - sites.bit_length()


def word_count(size: int, lanes: int) -> int:
    return -(-size // lanes)


def _runs(size: int, lanes: int) -> Iterator[tuple[slice, slice, int]]:
    """For each run of up to `RUN` values: its place among the values, its place among the words, and its lane."""
    for first_word in range(0, word_count(size, lanes), RUN):
        length = min(RUN, word_count(size, lanes) - first_word)
        for lane in range(lanes):
            first = first_word * lanes + lane * length
            count = min(length, size - first)
            if count > 0:
                yield slice(first, first + count), slice(first_word, first_word + count), lane


def working_type(dtype: np.dtype, factor: float) -> type[np.float32] | type[np.float64]:
    """The type in which to multiply such values. float32 is twice as fast, and they have no more bits than it has."""
    return np.float32 if dtype.itemsize <= 4 and 2.0**-126 < factor < 2.0**127 else np.float64


def _dithers(values: np.ndarray, label: str, runs: int) -> Iterator[np.ndarray]:
    """For each run of values, uniform draws between -½ and ½.

    They follow from the values, which the master does not know, so a job gives the same bits every time. Each value
    needs only that its own draw is uniform. So all runs share one table, each from a random place on.
    """
    length = min(len(values), RUN)
    probe = values[:: len(values) // _PROBED_VALUES + 1]
    draws = random_words(digest([label.encode(), probe.tobytes()]), runs + length + _STARTS)
    table = (draws[runs:] >> 9).astype(np.float32)
    table -= 2**22 - 0.5
    table *= 2.0**-23
    for start in (draws[:runs] % _STARTS).tolist():
        yield table[start : start + length]


def write_words(values: np.ndarray, factor: float, words: np.ndarray, lanes: int = 1, label: str = "") -> None:
    """Round each product up or down at random, without bias. Under another `label`, the draws are others.

    Rounded to the nearest, a smaller site would add only zeros at a coarse scale, and leave the largest alone in the
    sum.
    """
    runs = list(_runs(len(values), lanes))
    times = working_type(values.dtype, factor)(factor)
    buffer = np.empty(min(RUN, len(values)), times.dtype)
    signed = words.view(np.int32)
    for (place, target, lane), dither in zip(runs, _dithers(values, label, len(runs)), strict=True):
        part = np.multiply(values[place], times, out=buffer[: place.stop - place.start], dtype=times.dtype)
        part += dither[: len(part)]
        np.rint(part, out=part)
        if lane == 0:
            signed[target] = part
        else:  # a negative value borrows from the lane above, which `read_words` undoes for the whole sum
            signed[target] += part.astype(np.int32) << lane * (32 // lanes)


def read_words(words: np.ndarray, size: int, lanes: int) -> Iterator[tuple[slice, np.ndarray]]:
    """The sums in these words of the type int32, a run at a time, each with its place among the values."""
    width = 32 // lanes
    half = 1 << width - 1
    # With this added, no lane is negative, and so none has borrowed.
    offset = sum(half << lane * width for lane in range(lanes))
    for place, source, lane in _runs(size, lanes):
        if lanes == 1:
            yield place, words[source]
            continue
        raised = words[source].view(np.uint32) + np.uint32(offset)
        raised >>= lane * width
        raised &= 2 * half - 1
        yield place, raised.view(np.int32) - half
