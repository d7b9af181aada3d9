"""The master's half: each site's figures and the pooled ones, from sums alone."""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from typing import Any

from fedloom.stats.rows import Outline
from fedloom.stats.sums import MAX_CLASSES, ColumnSums, Counts, Sums

#: The bins reach this many deviations from the pooled mean. One more on each side takes the rest.
REACH = 3


def bin_width(deviation: float) -> float:
    """The power of two that is nearest to half the deviation. A finer grid's bins then lie within a coarser one's."""
    return 2.0 ** round(math.log2(deviation / 2)) if deviation else 0


class Pool:
    """Gives all sites the same classes and bins."""

    def __init__(self, everyone: Sequence[Sums], outline: Outline) -> None:
        """All the sums must fit the outline."""
        self._columns = outline.columns
        labelled = [sums.classes for sums in everyone if sums.classes]
        self._classes: dict[int, str] | None = None
        if len(labelled) == len(everyone):
            seen = sorted({int(code) for counts in labelled for code, _ in counts.shown})
            self._classes = dict(enumerate(outline.classes or ())) or {code: str(code) for code in seen}
        numeric = (name for name, categories in outline.columns.items() if not categories)
        self._edges = {name: _edges([sums.columns[name] for sums in everyone]) for name in numeric}

    def figures(self, sites: Sequence[Sums]) -> dict[str, Any]:
        """Of these sites together."""
        found: dict[str, Any] = {key: sum(getattr(sums, key) for sums in sites) for key in ("clients", "examples")}
        labelled = [sums.classes for sums in sites if sums.classes]
        found["classes"] = None if self._classes is None else _named(labelled, self._classes)
        found["columns"] = {name: self._column(name, [sums.columns[name] for sums in sites]) for name in self._columns}
        return found

    def _column(self, name: str, sites: list[ColumnSums]) -> dict[str, Any]:
        known, counts = [site.gaps for site in sites if site.gaps is not None], [site.counts for site in sites]
        found: dict[str, Any] = {"gaps": sum(known) if known else None, "gaps_withheld": len(sites) - len(known)}
        if categories := self._columns[name]:
            return found | {"categories": _named(counts, dict(enumerate(categories)))}
        mean, deviation = _moments(sites) or (None, None)
        edges = self._edges[name]
        bins = [0] * (len(edges) + 1)
        for edge, count in (cell for site in counts for cell in site.shown):
            bins[bisect_right(edges, edge)] += count
        withheld = sum(site.withheld for site in counts)
        return found | {
            "mean": mean,
            "deviation": deviation,
            "mean_withheld": sum(not site.moments and site.counts.withheld > 0 for site in sites),
            "histogram": {"edges": edges, "counts": [_known(count, withheld) for count in bins], "withheld": withheld},
        }


def fits(sums: Sums, outline: Outline) -> bool:
    if sums.columns.keys() != outline.columns.keys():
        return False
    coded = [(sums.columns[name].counts, len(names)) for name, names in outline.columns.items() if names]
    if sums.classes:
        coded.append((sums.classes, 0 if outline.classes is None else len(outline.classes) or MAX_CLASSES))
    return all(code.is_integer() and 0 <= code < size for counts, size in coded for code, _ in counts.shown)


def _known(count: int, withheld: int) -> int | None:
    return count if count or not withheld else None


def _named(sites: Sequence[Counts], names: Mapping[int, str]) -> dict[str, Any]:
    totals, withheld = dict.fromkeys(names, 0), sum(site.withheld for site in sites)
    for code, count in (cell for site in sites for cell in site.shown):
        totals[int(code)] += count
    return {"counts": {names[code]: _known(count, withheld) for code, count in totals.items()}, "withheld": withheld}


def _moments(sites: Sequence[ColumnSums]) -> tuple[float, float] | None:
    if not (parts := [site.moments for site in sites if site.moments]):
        return None
    count = sum(part.count for part in parts)
    mean = math.fsum(part.total for part in parts) / count
    spread = math.fsum(part.spread + part.count * (part.total / part.count - mean) ** 2 for part in parts)
    return mean, math.sqrt(spread / count)


def _edges(sites: Sequence[ColumnSums]) -> list[float]:
    shown = [edge for site in sites for edge, _ in site.counts.shown]
    if not (shown and (moments := _moments(sites))):
        return []
    mean, deviation = moments
    width = max(bin_width(deviation), *(site.width for site in sites))
    if width < 1e-100:  # a constant
        return [mean]
    low, high = (min(max(end, min(shown)), max(shown)) for end in (mean - REACH * deviation, mean + REACH * deviation))
    first = math.floor(low / width)
    return [(first + at) * width for at in range(min(math.floor(high / width) - first, 6 * REACH) + 2)]
