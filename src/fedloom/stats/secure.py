"""Statistics as two secure sums: the counts and moments first, and then the histograms, on bins that those settle.

The sites add whole counts, and the master withholds those of the total that are below their largest `min_examples`.
The first sum also shows the widest bins that any site has. Finer ones would show the site with the narrowest alone.
"""

import math
import secrets
from bisect import bisect_right
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

from fedloom.secure.client import Encoder
from fedloom.secure.figures import LEVELS, Figure, Unmasked, pack
from fedloom.secure.messages import Slot, Terms
from fedloom.stats.pooling import REACH, Pooler, bin_width, known_count
from fedloom.stats.rows import Outline
from fedloom.stats.sums import ColumnSums, Counts, Moments, Sums
from fedloom.stats.totals import judged_column, judged_counts

#: The purposes of the two sums.
STATISTICS = "statistics"
HISTOGRAMS = "histograms"
#: Enough for `REACH` deviations on each side at the narrowest width, and for the two bins that have no end.
_BINS = 6 * REACH + 3
#: A sum of squares keeps so many bits of the spread.
_SPREAD_BITS = 40
#: The level that stands for a bin of width 1.
_UNIT_LEVEL = LEVELS // 2


def _coded(counts: Counts, size: int) -> list[int]:
    """The number that is withheld, and then the count of each code. `_counts` turns that back."""
    shown = dict(counts.shown)
    return [counts.withheld, *(shown.get(code, 0) for code in range(size))]


def _counts(coded: list[int]) -> Counts:
    return Counts(shown=[(code, count) for code, count in enumerate(coded[1:]) if count], withheld=coded[0])


def _numeric(outline: Outline) -> list[str]:
    return [name for name, categories in outline.columns.items() if not categories]


def statistics(sums: Sums, outline: Outline) -> dict[str, Figure]:
    """A site's figures in the first sum."""
    figures = {
        "sizes": Figure("whole", [sums.clients, sums.examples, int(sums.classes is None)]),
        "min_examples": Figure("largest", min(sums.min_examples, LEVELS - 1)),
        "classes": Figure("whole", _coded(sums.classes or Counts(), outline.class_limit)),
    }
    for name, categories in outline.columns.items():
        column = sums.columns.get(name, ColumnSums(gaps=0, counts=Counts()))
        unseen = not column.moments and column.counts.withheld > 0
        figures[f"gaps/{name}"] = Figure("whole", [column.gaps or 0, int(column.gaps is None), int(unseen)])
        if categories:
            figures[f"counts/{name}"] = Figure("whole", _coded(column.counts, len(categories)))
            continue
        figures[f"moments/{name}"] = Figure("exact", _power_sums(column.moments))
        figures[f"width/{name}"] = Figure("largest", _level(column.width))
    return figures


def _level(width: float) -> int:
    return min(max(round(math.log2(width)) + _UNIT_LEVEL, 1), LEVELS - 1) if width else 0


def _width(level: int) -> float:
    return 2.0 ** (level - _UNIT_LEVEL) if level else 0


def _power_sums(moments: Moments | None) -> list[Fraction]:
    """The count, the sum and the sum of squares.

    The last is rounded, or its denominator would tell the count. The grid follows the spread, so that the squares of
    large, close numbers lose nothing that matters.
    """
    if moments is None:
        return [Fraction()] * 3
    total = Fraction(moments.total)
    if not moments.spread:
        return [Fraction(moments.count), total, total * Fraction(moments.total / moments.count)]
    squares = Fraction(moments.spread) + total**2 / moments.count
    grid = Fraction(2) ** (math.frexp(moments.spread)[1] - _SPREAD_BITS)
    return [Fraction(moments.count), total, round(squares / grid) * grid]


def histograms(sums: Sums, outline: Outline, terms: Terms) -> dict[str, Figure]:
    """A site's figures in the second sum, on the bins of the master's terms."""
    figures = {}
    for name in _numeric(outline):
        column = sums.columns[name]
        edges = terms.settled.get(name, [])[: _BINS - 1]
        if column.width and any(edge % column.width for edge in edges):
            # An edge cuts one of the site's own bins. A refusal would name the site, and to withhold its counts would
            # leave the other sites alone in the sum. So it makes the column's sum noise.
            figures[f"bins/{name}"] = Figure("whole", [secrets.randbits(100) for _ in range(1 + _BINS)])
            continue
        bins = [0] * _BINS
        for edge, count in column.counts.shown:
            bins[bisect_right(edges, edge)] += count
        figures[f"bins/{name}"] = Figure("whole", [column.counts.withheld, *bins])
    return figures


def encoders(sums: Sums, outline: Outline) -> dict[str, Encoder]:
    """What a site adds to each of the two sums."""
    return {
        STATISTICS: lambda terms: pack(terms, statistics(sums, outline)),
        HISTOGRAMS: lambda terms: pack(terms, histograms(sums, outline, terms)),
    }


def _moments(first: Unmasked, name: str) -> Moments | None:
    count, total, squares = (part or Fraction() for part in first.exact(f"moments/{name}"))
    if not count:
        return None
    spread = float(squares - total**2 / count)
    return Moments(count=int(count), total=float(total), spread=spread if spread > 1e-200 else 0)


def _edges(moments: Moments | None, widest: float) -> list[float]:
    if moments is None:
        return []
    mean = moments.total / moments.count
    deviation = math.sqrt(moments.spread / moments.count)
    width = max(bin_width(deviation), widest)
    if not width:
        return [mean]
    first = math.floor((mean - REACH * deviation) / width)
    last = math.floor((mean + REACH * deviation) / width)
    return [number * width for number in range(first, last + 2)][: _BINS - 1]


def _histogram(edges: list[float], withheld: int, bins: list[int]) -> dict[str, Any]:
    """The histogram without the empty bins at its ends."""
    filled = [at for at, count in enumerate(bins) if count]
    low = max(filled[0] - 1, 0) if filled else 0
    high = min(filled[-1] + 1, len(edges)) if filled else 0
    counts = [known_count(count, withheld) for count in bins[low : high + 1]]
    return {"edges": edges[low:high], "counts": counts, "withheld": withheld}


def _as_one_site(first: Unmasked, outline: Outline) -> Sums:
    """The first sum, as the sums of a site that had all the data and sent no histograms."""
    clients, examples, unlabelled = first.wholes("sizes")
    columns = {}
    for name, categories in outline.columns.items():
        gaps, sites_withholding, _ = first.wholes(f"gaps/{name}")
        columns[name] = ColumnSums(
            gaps=gaps if sites_withholding < len(first.terms.members) else None,
            counts=_counts(first.wholes(f"counts/{name}")) if categories else Counts(),
            moments=None if categories else _moments(first, name),
        )
    classes = None if unlabelled else _counts(first.wholes("classes"))
    return Sums(clients=clients, examples=examples, min_examples=0, classes=classes, columns=columns)


def pooled(
    outline: Outline, unmask: Callable[[str, Mapping[str, Slot], dict[str, list[float]]], Unmasked]
) -> dict[str, Any]:
    """The figures that `Pooler` would give. `unmask` takes a purpose, slots and bins, and gives the sum."""
    nothing = statistics(Sums(clients=0, examples=0, min_examples=0), outline)
    first = unmask(STATISTICS, {name: figure.slot for name, figure in nothing.items()}, {})
    whole = _as_one_site(first, outline)
    columns = dict(whole.columns)
    edges = {}
    for name in _numeric(outline):
        [level] = first.largest(f"width/{name}")
        edges[name] = _edges(columns[name].moments, _width(level))
    if edges:
        slots = {f"bins/{name}": Slot(format="whole", shape=(1 + _BINS,)) for name in edges}
        second = unmask(HISTOGRAMS, slots, edges)
        for name in edges:
            columns[name] = columns[name].model_copy(update={"counts": _counts(second.wholes(f"bins/{name}"))})

    [least] = first.largest("min_examples")
    judged = {name: judged_column(column, least) for name, column in columns.items()}
    classes = whole.classes and judged_counts(whole.classes, least)
    whole = whole.model_copy(update={"classes": classes, "columns": judged})
    figures = Pooler([whole], outline).figures([whole])
    for name, column in figures["columns"].items():
        _, gaps_withheld, means_withheld = first.wholes(f"gaps/{name}")
        column["gaps_withheld"] = max(column["gaps_withheld"], gaps_withheld)
        if name in edges:
            column["mean_withheld"] = max(column["mean_withheld"], means_withheld)
            withheld, *bins = _coded(judged[name].counts, _BINS)
            column["histogram"] = _histogram(edges[name], withheld, bins)
    return figures
