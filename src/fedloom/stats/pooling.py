"""The master's half: each site's figures and the pooled ones, from sums alone.

The figures of a site, of a client or of all together are:

- `clients` and `examples`: how many there are.
- `classes`: the `counts` of examples in each class, or null for a task with no classes.
- `columns`: for `csv`, each feature, and the target if it is a number. A column has its number of `gaps`, and either
  the counts of its `categories`, or the `mean`, `deviation` and `histogram` of its values as float32. The variance
  divides by the number of values. A histogram's first count is below the first edge, and each other starts at an edge.

`withheld` is the number of examples that some counts leave out. If it is not 0, a count is a lower bound, or null.
`gaps_withheld` and `mean_withheld` count the sites that a pooled figure lacks.
"""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from typing import Any

from fedloom.stats.rows import Outline
from fedloom.stats.sums import ColumnSums, Counts, Sums

#: The bins reach this many deviations from the pooled mean. One more on each side takes the rest.
REACH = 3


def bin_width(deviation: float) -> float:
    """The power of two that is nearest to half the deviation. A finer grid's bins then lie within a coarser one's."""
    return 2.0 ** round(math.log2(deviation / 2)) if deviation else 0


class Pooler:
    """Turns sums into figures, with the same classes and bins for all sites."""

    def __init__(self, everyone: Sequence[Sums], outline: Outline) -> None:
        """All the sums must fit the outline."""
        self._columns = outline.columns
        labelled = [sums.classes for sums in everyone if sums.classes]
        self._classes: dict[int, str] | None = None
        if len(labelled) == len(everyone):
            self._classes = _class_names(labelled, outline)
        numeric = (name for name, categories in outline.columns.items() if not categories)
        self._edges = {name: _edges([sums.columns[name] for sums in everyone]) for name in numeric}

    def figures(self, sites: Sequence[Sums]) -> dict[str, Any]:
        """The figures of these sites together."""
        labelled = [sums.classes for sums in sites if sums.classes]
        return {
            "clients": sum(sums.clients for sums in sites),
            "examples": sum(sums.examples for sums in sites),
            "classes": None if self._classes is None else _named(labelled, self._classes),
            "columns": {name: self._column(name, [sums.columns[name] for sums in sites]) for name in self._columns},
        }

    def _column(self, name: str, sites: list[ColumnSums]) -> dict[str, Any]:
        known = [site.gaps for site in sites if site.gaps is not None]
        counts = [site.counts for site in sites]
        found: dict[str, Any] = {"gaps": sum(known) if known else None, "gaps_withheld": len(sites) - len(known)}
        if categories := self._columns[name]:
            return found | {"categories": _named(counts, dict(enumerate(categories)))}
        mean, deviation = _moments(sites) or (None, None)
        edges = self._edges[name]
        bins = [0] * (len(edges) + 1)
        for site in counts:
            for edge, count in site.shown:
                bins[bisect_right(edges, edge)] += count
        withheld = sum(site.withheld for site in counts)
        return found | {
            "mean": mean,
            "deviation": deviation,
            "mean_withheld": sum(not site.moments and site.counts.withheld > 0 for site in sites),
            "histogram": {
                "edges": edges,
                "counts": [known_count(count, withheld) for count in bins],
                "withheld": withheld,
            },
        }


def _class_names(sites: Sequence[Counts], outline: Outline) -> dict[int, str]:
    if outline.classes:
        return dict(enumerate(outline.classes))
    seen = {int(code) for counts in sites for code, _ in counts.shown}
    return {code: str(code) for code in sorted(seen)}


def fits(sums: Sums, outline: Outline) -> bool:
    """Whether a site's sums have the outline's columns, and no class or category that it lacks."""
    if sums.columns.keys() != outline.columns.keys():
        return False
    coded = [(sums.columns[name].counts, len(names)) for name, names in outline.columns.items() if names]
    if sums.classes:
        coded.append((sums.classes, outline.class_limit))
    return all(code.is_integer() and 0 <= code < size for counts, size in coded for code, _ in counts.shown)


def known_count(count: int, withheld: int) -> int | None:
    """A count of 0 is known to be one only if nothing is withheld."""
    if count == 0 and withheld:
        return None
    return count


def _named(sites: Sequence[Counts], names: Mapping[int, str]) -> dict[str, Any]:
    totals = dict.fromkeys(names, 0)
    for site in sites:
        for code, count in site.shown:
            totals[int(code)] += count
    withheld = sum(site.withheld for site in sites)
    return {
        "counts": {names[code]: known_count(count, withheld) for code, count in totals.items()},
        "withheld": withheld,
    }


def _moments(sites: Sequence[ColumnSums]) -> tuple[float, float] | None:
    """The pooled mean and deviation, if any site has shown its own."""
    parts = [site.moments for site in sites if site.moments]
    if not parts:
        return None
    count = sum(part.count for part in parts)
    mean = math.fsum(part.total for part in parts) / count
    spread = math.fsum(part.spread + part.count * (part.total / part.count - mean) ** 2 for part in parts)
    return mean, math.sqrt(spread / count)


def _edges(sites: Sequence[ColumnSums]) -> list[float]:
    shown = [edge for site in sites for edge, _ in site.counts.shown]
    moments = _moments(sites)
    if not shown or moments is None:
        return []
    mean, deviation = moments
    width = max(bin_width(deviation), *(site.width for site in sites))
    if width < 1e-100:  # a constant
        return [mean]

    def bin_of(value: float) -> int:
        within_shown = min(max(value, min(shown)), max(shown))
        return math.floor(within_shown / width)

    first = bin_of(mean - REACH * deviation)
    last = min(bin_of(mean + REACH * deviation), first + 6 * REACH)
    return [number * width for number in range(first, last + 2)]
