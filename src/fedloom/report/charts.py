"""The geometry of the report's charts. The page's template draws them as SVG."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

WIDTH = 340
HEIGHT = 220
#: The edges of the area inside the axes.
LEFT = 46
RIGHT = 326
TOP = 8
BOTTOM = 184
_MAX_POINTS = 300
_BINS = 20
_MARKS = 4
#: Larger values are drawn as this, so that differences between them stay finite.
_HUGE = 1e100


@dataclass(frozen=True)
class CurvePoint:
    x: float
    y: float
    low: float
    high: float


class ChartAxis:
    """Maps values to a stretch of the drawing, and marks round ones."""

    def __init__(self, values: Sequence[float], start: float, end: float, whole: bool = False) -> None:
        """With `whole`, only whole numbers are marked."""
        low = _bounded(min(values))
        high = _bounded(max(values))
        if high - low <= 1e-9 * abs(high) + 1 / _HUGE:  # all values are alike, so the axis needs a margin
            margin = max(abs(high) / 10, 1 if whole else 1e-3)
            low = max(0, low - margin) if low >= 0 else low - margin
            high += margin
        self._low = low
        self._high = high
        self._start = start
        self._end = end
        # About five steps, each 1, 2 or 5 times a power of ten.
        rough = max((high - low) / 5, 1 if whole else 0)
        unit = 10.0 ** math.floor(math.log10(rough))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough * (1 - 1e-9))
        marks = range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)
        self.ticks = [(self.place(mark * step), _label(mark * step)) for mark in marks]

    def place(self, value: float) -> float:
        share = (_bounded(value) - self._low) / (self._high - self._low)
        return round(self._start + share * (self._end - self._start), 1)


def _bounded(value: float) -> float:
    return max(-_HUGE, min(_HUGE, value))


def _label(value: float) -> str:
    return f"{value:.6g}" if abs(value) < 1e6 else f"{value:.3g}"


def _thinned(points: Sequence[CurvePoint]) -> Sequence[CurvePoint]:
    """Few enough points for a small file. Each stretch keeps its extremes, so that a spike stays in view."""
    if len(points) <= _MAX_POINTS:
        return points
    size = math.ceil(2 * len(points) / _MAX_POINTS)
    kept = {0, len(points) - 1}
    for start in range(0, len(points), size):
        stretch = range(start, min(start + size, len(points)))
        kept |= {min(stretch, key=lambda at: points[at].low), max(stretch, key=lambda at: points[at].high)}
    return [points[at] for at in sorted(kept)]


def _in_steps(points: Sequence[CurvePoint]) -> list[CurvePoint]:
    corners = [points[0]]
    for before, point in pairwise(points):
        corners += [replace(before, x=point.x), point]
    return corners


class LineChart:
    def __init__(
        self,
        curves: dict[int, list[CurvePoint]],
        x_label: str,
        whole: bool = False,
        *,
        y_label: str = "",
        y_covers: Sequence[float] = (),
        steps: bool = False,
        diagonal: bool = False,
    ) -> None:
        """`curves` are by colour, and the vertical axis has at least the values of `y_covers`.

        With `steps`, each value holds until the next point. With `diagonal`, both axes span 0 to 1, and y = x is drawn.
        """
        points = [point for curve in curves.values() for point in curve]
        unit = [0, 1] if diagonal else []
        heights = [value for point in points for value in (point.low, point.high)]
        self.x_label = x_label
        self.y_label = y_label
        self.x = ChartAxis([0, *unit, *(point.x for point in points)], LEFT, RIGHT, whole)
        self.y = ChartAxis([*unit, *y_covers, *heights], BOTTOM, TOP)
        self.diagonal = " ".join(f"{self.x.place(end)},{self.y.place(end)}" for end in unit)
        shown = {colour: _thinned(curve) for colour, curve in curves.items() if curve}
        # On a survival curve, a reader would take marks for censored cases.
        self._marks_along = len(shown) > 1 and not steps
        self.curves = [self._drawn(colour, _in_steps(curve) if steps else curve) for colour, curve in shown.items()]

    def _drawn(self, colour: int, points: Sequence[CurvePoint]) -> dict[str, object]:
        def path(pairs: list[tuple[float, float]]) -> str:
            return " ".join(f"{self.x.place(x)},{self.y.place(y)}" for x, y in pairs)

        stride = math.ceil(len(points) / _MARKS)
        along = points[colour % stride : -1 : stride] if self._marks_along else []
        outline = [(point.x, point.high) for point in points] + [(point.x, point.low) for point in reversed(points)]
        return {
            "colour": colour,
            "line": path([(point.x, point.y) for point in points]),
            "band": path(outline) if any(point.low < point.high for point in points) else "",
            "marks": [(self.x.place(point.x), self.y.place(point.y)) for point in (*along, points[-1])],
        }


class Histogram:
    y_label = ""

    def __init__(self, values: Sequence[float], x_label: str, whole: bool = False) -> None:
        """`whole` says that the values are counts."""
        self.x_label = x_label
        self.x = ChartAxis([0, *values] if whole else values, LEFT, RIGHT, whole)
        width = (RIGHT - LEFT) / _BINS
        edges = [LEFT + width * at for at in range(_BINS)]
        counts = [0] * _BINS
        for value in values:
            counts[bisect_right(edges, self.x.place(value)) - 1] += 1
        self.y = ChartAxis([0, *counts], BOTTOM, TOP, whole=True)
        self.bars = [
            {"x": edge, "width": width - 1, "y": self.y.place(count), "count": count}
            for edge, count in zip(edges, counts, strict=True)
            if count
        ]
