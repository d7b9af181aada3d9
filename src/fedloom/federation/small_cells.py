"""The counts behind a site's metrics, as they may leave it without masks: with no cell of just a few examples.

- For `auroc` and `average_precision`, the site sends the size, mean and spread of groups of neighbouring scores. With
  too few positives, it sends no groups.
- For `f1` and `balanced_accuracy`, the small counts are added up and shared out equally.
- The confusion matrix is withheld if any cell is small.
- A task's own metric sends its `stats()`, unless they are all whole numbers and one is small.

The site adds its own exact figure, with which the master corrects the pooled one. That is then an estimate.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from fedloom.evaluation.metrics import CONFUSION, Totals
from fedloom.task import Metric
from fedloom.tasks.class_metrics import FromCounts


def without_small_cells(
    totals: Totals, metrics: Mapping[str, Metric], values: Mapping[str, float], least: int
) -> Totals:
    """`values` are the exact figures of `totals`, and a cell is small if it has fewer than `least` examples."""
    released = replace(totals, sums=dict(totals.sums), counts=dict(totals.counts), stats={})
    for name, stats in totals.stats.items():
        metric = metrics.get(name)
        exact = values.get(name, math.nan)
        if name == CONFUSION:
            # The accuracy tells the sum of the cells that are held back, so no part of the matrix is safe alone.
            released.stats[name] = stats.new_empty(0) if _has_small_cell(stats, least) else stats
        elif isinstance(metric, FromCounts):
            merged = metric.merged(stats, least)
            estimate = None
            if merged is not None:
                released.stats[name] = merged
                estimate = metric.compute(merged)
            released.note_merged(name, exact, estimate)
        elif _has_small_cell(stats, least):  # only its own code knows which cells could be merged
            released.note_merged(name, exact, None)
        else:
            released.stats[name] = stats
    return released


def _has_small_cell(stats: Tensor, least: int) -> bool:
    are_counts = not (stats.is_floating_point() and stats.frac().any())
    return are_counts and bool(((stats > 0) & (stats < least)).any())
