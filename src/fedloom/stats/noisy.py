"""A site's sums with noise, for a job with example-level privacy. They cost as much as one sum with the given noise.

The classes and each column have an equal share of it. A column of numbers with no public scale spends half of its share
on finding a range. Its values are then clipped to that range, and give the bins, the mean and the deviation.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from fedloom.dpsgd import log_bins
from fedloom.model.noise import add_noise, key_for
from fedloom.stats.pooling import REACH
from fedloom.stats.rows import Outline, Rows
from fedloom.stats.sums import ColumnSums, Counts, Moments, Sums

#: A range is cut into about so many bins.
_BINS = 6


def noisy_sum_up(
    rows: Rows, clients: int, outline: Outline, scale: Mapping[str, Sequence[float]], noise: float, key: bytes
) -> Sums:
    """`scale` has the public centres and spreads. Classes are counted only if the task names them."""
    counts_classes = bool(outline.classes) and rows.labels is not None
    deviation = noise * math.sqrt(len(outline.columns) + counts_classes)
    classes = None
    if counts_classes:
        codes = torch.from_numpy(np.asarray(rows.labels, np.float64))
        classes = _categories(codes, outline.class_limit, deviation, key_for(key, "classes")).counts
    columns = {}
    for at, (name, categories) in enumerate(outline.columns.items()):
        assert rows.cells is not None
        cells = torch.from_numpy(rows.cells[at].astype(np.float64))
        own_key = key_for(key, "column", at)
        if categories:
            columns[name] = _categories(cells, len(categories), deviation, own_key)
        elif name in scale:
            centre, spread = scale[name]
            columns[name] = _numbers(cells, centre - REACH * spread, centre + REACH * spread, deviation, own_key)
        else:
            columns[name] = _unscaled_numbers(cells, deviation * math.sqrt(2), own_key)
    return Sums(clients=clients, examples=rows.examples, min_examples=0, classes=classes, columns=columns)


def _noisy(exact: Tensor, deviation: float, key: bytes) -> Tensor:
    noisy = exact.double().clone()
    add_noise(noisy.view(-1), deviation, key)
    return noisy


def _noisy_counts(codes: Tensor, size: int, deviation: float, key: bytes) -> tuple[int, list[int]]:
    """The gaps, and the count of each code. What is no code is a gap."""
    places = torch.where((codes >= 0) & (codes < size), codes + 1, 0).long()
    counts = _noisy(places.bincount(minlength=size + 1), deviation, key)
    gaps, *others = counts.round().clamp(0, len(codes)).long().tolist()
    return gaps, others


def _categories(codes: Tensor, size: int, deviation: float, key: bytes) -> ColumnSums:
    gaps, counts = _noisy_counts(codes, size, deviation, key)
    return ColumnSums(gaps=gaps, counts=Counts(shown=[(code, count) for code, count in enumerate(counts) if count]))


def _unscaled_numbers(cells: Tensor, deviation: float, key: bytes) -> ColumnSums:
    counts = _noisy(log_bins.count(cells[None], torch.ones_like(cells)), deviation, key_for(key, "range"))
    found = log_bins.middles()[log_bins.standing_out(counts / deviation)[0]]
    if not len(found):
        return ColumnSums(gaps=None, counts=Counts(withheld=len(cells)))
    # One more bin on each side, for the tails that the noise has hidden.
    margin = log_bins.REACH**3
    ends = torch.cat([found * margin, found / margin])
    low, high = float(ends.min()), float(ends.max())
    return _numbers(cells, low, high if high > low else 1.0, deviation, key)


def _numbers(cells: Tensor, low: float, high: float, deviation: float, key: bytes) -> ColumnSums:
    """The bins have half of the share, and each of the two moments a quarter."""
    clipped = cells.clamp(low, high)
    width = 2.0 ** round(math.log2((high - low) / _BINS))
    first = math.floor(low / width)
    size = math.floor(high / width) - first + 1
    gaps, counts = _noisy_counts(
        (clipped / width).floor() - first, size, deviation * math.sqrt(2), key_for(key, "bins")
    )
    shown = Counts(shown=[((first + at) * width, count) for at, count in enumerate(counts) if count])
    values = len(cells) - gaps
    if not values:
        return ColumnSums(gaps=gaps, counts=Counts())

    centre, reach = (high + low) / 2, (high - low) / 2
    scaled = ((clipped - centre) / reach).clamp(-1, 1)
    exact = torch.stack([scaled.nansum(), (2 * scaled.square() - 1).nansum()])
    mean, centred_square = (_noisy(exact, 2 * deviation, key_for(key, "moments")) / values).clamp(-1, 1).tolist()
    variance = max((centred_square + 1) / 2 - mean**2, 0)
    moments = Moments(count=values, total=(centre + reach * mean) * values, spread=variance * reach**2 * values)
    return ColumnSums(gaps=gaps, counts=shown, moments=moments, width=width)
