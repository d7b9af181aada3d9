"""Under secure sums, the master withholds the small counts of the total, by the rules that a site applies to its own.

If each site withheld its small counts before the sum, a rare class would be missing from the pooled figures.
"""

from fedloom.stats.summing import without_small_counts
from fedloom.stats.sums import ColumnSums, Counts

#: The count, the mean and the deviation tell how often each of so many values occurs.
_SOLVABLE_VALUES = 3


def judged_counts(counts: Counts, least: int, hidden_gaps: int = 0) -> Counts:
    return without_small_counts(counts.shown, least, counts.withheld + hidden_gaps)


def judged_column(column: ColumnSums, least: int) -> ColumnSums:
    """A column of numbers has the places of its bins as the keys of its counts."""
    counts = [count for _, count in column.counts.shown]
    missing = column.gaps or 0
    if 0 < sum(counts) < least:
        return ColumnSums(gaps=None, counts=Counts(withheld=sum(counts) + column.counts.withheld + missing))
    hidden_gaps = missing if missing < least else 0
    gaps = None if hidden_gaps else column.gaps
    if column.moments and counts:
        exceptions = sum(counts) - max(counts)
        if 0 < exceptions < least or (min(counts) < least and len(counts) <= _SOLVABLE_VALUES):
            return ColumnSums(gaps=gaps, counts=Counts(withheld=sum(counts) + column.counts.withheld + hidden_gaps))
    return ColumnSums(gaps=gaps, counts=judged_counts(column.counts, least, hidden_gaps), moments=column.moments)
