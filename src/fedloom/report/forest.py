"""The geometry of a forest plot: a row for each estimate, with its interval."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from fedloom.report.charts import ChartAxis

_ROW = 24
#: Ticks on a scale of ratios, from the finest to the coarsest: the leading digits in each power of ten.
_RATIO_TICKS = ((1, 1.2, 1.5, 2, 3, 5, 7), (1, 2, 5), (1,))
_MAX_TICKS = 8
#: Of a ratio's logarithm, so that every tick has a label.
_FARTHEST = 600.0


class ForestRow(NamedTuple):
    name: str
    y: float
    low: float
    estimate: float
    high: float


class Forest:
    width = 560
    left = 170
    right = 545

    def __init__(self, intervals: Mapping[str, tuple[float, float, float]], as_ratios: bool) -> None:
        """Each interval is its low end, the estimate and its high end. Ratios are given by their logarithms."""
        values = [0.0, *(value for interval in intervals.values() for value in interval)]
        margin = (max(values) - min(values)) / 25
        low = min(values) - margin
        high = max(values) + margin
        axis = ChartAxis([low, high], self.left, self.right)
        self.no_effect = axis.place(0)
        self.ticks = axis.ticks
        if as_ratios:
            self.ticks = [(axis.place(math.log(ratio)), f"{ratio:g}") for ratio in _round_ratios(low, high)]
        self.rows = [
            ForestRow(name, _ROW * (at + 0.5), *map(axis.place, interval))
            for at, (name, interval) in enumerate(intervals.items())
        ]
        self.bottom = _ROW * len(self.rows)


def _round_ratios(low: float, high: float) -> list[float]:
    """Those whose logarithms lie between these two, with 1 among them."""
    low = max(low, -_FARTHEST)
    high = min(high, _FARTHEST)
    if high - low < 1:  # so short a stretch is nearly linear
        marks = [float(label) for _, label in ChartAxis([math.exp(low), math.exp(high)], 0, 1).ticks]
        return [mark for mark in marks if mark > 0]
    powers = range(math.floor(low / math.log(10)), math.ceil(high / math.log(10)) + 1)
    for digits in _RATIO_TICKS:
        ratios = [digit * 10.0**power for power in powers for digit in digits]
        ratios = [ratio for ratio in ratios if low <= math.log(ratio) <= high]
        if len(ratios) <= _MAX_TICKS:
            return ratios
    every = math.ceil(len(ratios) / _MAX_TICKS)
    return [ratio for ratio in ratios if round(math.log10(ratio)) % every == 0]
