"""Statistics as two secure sums: the counts and moments first, and then the histograms, on bins that those settle.

A site adds just what it could have shown alone, so whatever bins a master chooses, they tell of no fewer examples.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

from fedloom.secure.figures import Figure, Unmasked
from fedloom.secure.messages import Slot, Terms
from fedloom.stats.pooling import REACH, Pooler, bin_width
from fedloom.stats.rows import Outline
from fedloom.stats.sums import MAX_CLASSES, ColumnSums, Counts, Moments, Sums

#: The purposes of the two sums.
STATISTICS, HISTOGRAMS = "statistics", "histograms"
#: Enough for `REACH` deviations on each side at the narrowest width, and for the two bins that have no end.
_BINS = 6 * REACH + 3


def _coded(counts: Counts, size: int) -> list[int]:
    shown = dict(counts.shown)
    return [counts.withheld, *(shown.get(code, 0) for code in range(size))]


def _counts(coded: list[int]) -> Counts:
    return Counts(shown=[(code, count) for code, count in enumerate(coded[1:]) if count], withheld=coded[0])


def _numeric(outline: Outline) -> list[str]:
    return [name for name, categories in outline.columns.items() if not categories]


def statistics(sums: Sums, outline: Outline) -> dict[str, Figure]:
    classes = 0 if outline.classes is None else len(outline.classes) or MAX_CLASSES
    figures = {
        "sizes": Figure("whole", [sums.clients, sums.examples, int(sums.classes is None)]),
        "classes": Figure("whole", _coded(sums.classes or Counts(), classes)),
    }
    for name, categories in outline.columns.items():
        column = sums.columns.get(name, ColumnSums(gaps=0, counts=Counts()))
        unseen = not column.moments and column.counts.withheld > 0
        figures[f"gaps/{name}"] = Figure("whole", [column.gaps or 0, int(column.gaps is None), int(unseen)])
        if categories:
            figures[f"counts/{name}"] = Figure("whole", _coded(column.counts, len(categories)))
            continue
        # As fractions, in which the squares of large, close numbers lose nothing.
        count, total, spread = map(Fraction, column.moments.model_dump().values() if column.moments else (0, 0, 0))
        figures[f"moments/{name}"] = Figure("exact", [count, total, spread + total**2 / (count or 1)])
    return figures


def histograms(sums: Sums, outline: Outline, terms: Terms) -> dict[str, Figure]:
    figures = {}
    for name in _numeric(outline):
        column, edges, bins = sums.columns[name], terms.settled.get(name, [])[: _BINS - 1], [0] * _BINS
        withheld = column.counts.withheld
        for edge, count in column.counts.shown:
            at = bisect_right(edges, edge)
            if at < len(edges) and edge + column.width > edges[at]:  # the site's own bin is wider than the pool's
                withheld += count
            else:
                bins[at] += count
        figures[f"bins/{name}"] = Figure("whole", [withheld, *bins])
    return figures


def _moments(opened: Unmasked, name: str) -> Moments | None:
    count, total, squares = (part or Fraction() for part in opened.exact(f"moments/{name}"))
    spread = max(0.0, float(squares - total**2 / count)) if count else 0.0
    return Moments(count=int(count), total=float(total), spread=spread if spread > 1e-200 else 0) if count else None


def _edges(moments: Moments | None) -> list[float]:
    if moments is None:
        return []
    mean, deviation = moments.total / moments.count, math.sqrt(moments.spread / moments.count)
    if not (width := bin_width(deviation)):
        return [mean]
    first, last = (math.floor((mean + side * REACH * deviation) / width) for side in (-1, 1))
    return [at * width for at in range(first, last + 2)][: _BINS - 1]


def _histogram(edges: list[float], withheld: int, bins: list[int]) -> dict[str, Any]:
    """Without the empty bins at its ends."""
    filled = [at for at, count in enumerate(bins) if count]
    low, high = (max(filled[0] - 1, 0), min(filled[-1] + 1, len(edges))) if filled else (0, 0)
    counts = [count if count or not withheld else None for count in bins[low : high + 1]]
    return {"edges": edges[low:high], "counts": counts, "withheld": withheld}


def pooled(outline: Outline, open: Callable[[str, Mapping[str, Slot], dict[str, list[float]]], Unmasked]) -> Any:
    """The figures that `Pooler` would give. `open` takes a purpose, slots and bins, and gives the sum."""
    nothing = statistics(Sums(clients=0, examples=0, min_examples=0), outline)
    first = open(STATISTICS, {name: figure.slot for name, figure in nothing.items()}, {})
    (clients, examples, unlabelled), sites = first.wholes("sizes"), len(first.terms.members)
    columns = {}
    for name, categories in outline.columns.items():
        gaps, withholding, _ = first.wholes(f"gaps/{name}")
        columns[name] = ColumnSums(
            gaps=gaps if withholding < sites else None,
            counts=_counts(first.wholes(f"counts/{name}")) if categories else Counts(),
            moments=None if categories else _moments(first, name),
        )
    classes = None if unlabelled else _counts(first.wholes("classes"))
    whole = Sums(clients=clients, examples=examples, min_examples=0, classes=classes, columns=columns)
    figures = Pooler([whole], outline).figures([whole])
    for name, column in figures["columns"].items():
        column["gaps_withheld"] = first.wholes(f"gaps/{name}")[1]
    if edges := {name: _edges(columns[name].moments) for name in _numeric(outline)}:
        second = open(HISTOGRAMS, {f"bins/{name}": Slot(format="whole", shape=(1 + _BINS,)) for name in edges}, edges)
        for name, own in edges.items():
            withheld, *bins = second.wholes(f"bins/{name}")
            found = {"mean_withheld": first.wholes(f"gaps/{name}")[2], "histogram": _histogram(own, withheld, bins)}
            figures["columns"][name] |= found
    return figures
