"""The site's half: sums that single out no fewer than `min_examples` examples, nor does a difference of two.

They follow from the job and the data alone. A master that could choose the bins could ask twice, and subtract.

A site sends no minimum and no maximum, and withholds:

- a small class, category or bin, and as many of the next smallest as keep the total from giving it away;
- a whole histogram, if the mean and the deviation would fill it in;
- the number of gaps, if there are few gaps or few values. Few gaps count among the withheld examples, and the mean and
  the deviation are then rounded, by at most 4 deviations divided by the number of examples;
- the mean and the deviation of few values, of a nearly constant column, or of up to three different values of which
  one is rare.
"""

import math
from collections.abc import Iterable

import numpy as np

from fedloom.errors import InputError
from fedloom.secure.figures import LEVELS
from fedloom.stats.pooling import bin_width
from fedloom.stats.rows import Outline, Rows
from fedloom.stats.sums import ColumnSums, Counts, Moments, Sums


def sum_up(rows: Rows, clients: int, outline: Outline, min_examples: int) -> Sums:
    if 0 < rows.examples < min_examples:
        raise InputError(f"the data has fewer than {min_examples} examples")
    columns = {}
    for at, (name, categories) in enumerate(outline.columns.items()):
        assert rows.cells is not None
        columns[name] = _column(rows.cells[at].astype(np.float64), bool(categories), min_examples)
    classes = None if rows.labels is None else _counted(rows.labels, min_examples)
    return Sums(clients=clients, examples=rows.examples, min_examples=min_examples, classes=classes, columns=columns)


def sum_up_for_masks(rows: Rows, clients: int, outline: Outline, min_examples: int) -> Sums:
    """Nothing is withheld, and the master judges the total. A secure sum can tell it only of a minimum below 256."""
    if min_examples >= LEVELS:
        return sum_up(rows, clients, outline, min_examples)
    return sum_up(rows, clients, outline, 1).model_copy(update={"min_examples": min_examples})


def _counted(cells: np.ndarray, least: int, withheld: int = 0) -> Counts:
    keys, counts = np.unique(cells, return_counts=True)
    return without_small_counts(zip(keys.tolist(), counts.tolist(), strict=True), least, withheld)


def without_small_counts(counts: Iterable[tuple[float, int]], least: int, withheld: int) -> Counts:
    """Withholds the small cells, and then the next smallest, until the total does not give them away."""
    shown = []
    for count, key in sorted((count, key) for key, count in counts):
        if count < least or 0 < withheld < least:
            withheld += count
        else:
            shown.append((key, count))
    return Counts(shown=sorted(shown), withheld=withheld)


def _column(cells: np.ndarray, categorical: bool, least: int) -> ColumnSums:
    values = cells[~np.isnan(cells)]
    if 0 < len(values) < least:
        return ColumnSums(gaps=None, counts=Counts(withheld=len(cells)))
    missing = len(cells) - len(values)
    hidden_gaps = missing if missing < least else 0
    gaps = None if hidden_gaps else missing
    if categorical or not len(values):
        return ColumnSums(gaps=gaps, counts=_counted(values, least, hidden_gaps))

    nothing = Counts(withheld=len(values) + hidden_gaps)
    repeats = np.unique(values, return_counts=True)[1]
    has_rare = repeats.min() < least
    # The mean of a column of 0s and 1s is a count, and that of a nearly constant one is about its exceptions.
    exceptions = len(values) - repeats.max()
    if (has_rare and _solvable(len(repeats), nothing)) or 0 < exceptions < least:
        return ColumnSums(gaps=gaps, counts=nothing)

    mean = float(values.mean())
    deviation = float(values.std())
    width = bin_width(deviation)
    lower_edges = np.floor(values / width) * width if width else values
    counts = _counted(lower_edges, least, hidden_gaps)
    if (has_rare or hidden_gaps) and _solvable(len(repeats), counts):
        counts = nothing
        width = 0
    if hidden_gaps and deviation:
        # An exact mean is a fraction, whose denominator would tell the number of gaps.
        step = 2.0 ** math.ceil(math.log2(4 * deviation / len(cells)))
        mean = round(mean / step) * step
        deviation = round(deviation / step) * step
    count = len(values) + hidden_gaps
    moments = Moments(count=count, total=mean * count, spread=deviation**2 * count)
    return ColumnSums(gaps=gaps, counts=counts, moments=moments, width=width)


def _solvable(distinct: int, counts: Counts) -> bool:
    """Whether the counts, the mean and the deviation are equations enough to tell how often each value occurs."""
    equations = len(counts.shown) + 2
    if counts.withheld:
        equations += 1
    return distinct <= equations
