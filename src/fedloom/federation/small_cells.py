"""The counts behind a site's metrics, as they may leave it without masks: with no cell of just a few examples."""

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
    """`values` are the figures of `totals`. With them, the master makes up for most of what the merging loses."""
    released = replace(totals, sums=dict(totals.sums), counts=dict(totals.counts), stats={})
    for name, stats in totals.stats.items():
        metric = metrics.get(name)
        if name == CONFUSION:
            # The accuracy tells the sum of the cells that are held back, so no part of the matrix is safe alone.
            released.stats[name] = stats.new_empty(0) if _has_small_cell(stats, least) else stats
        elif isinstance(metric, FromCounts):
            merged = metric.merged(stats, least)
            if merged is not None:
                released.stats[name] = merged
            released.note_merged(name, values.get(name, math.nan), None if merged is None else metric.compute(merged))
        elif _has_small_cell(stats, least):  # only its own code knows which cells could be merged
            released.note_merged(name, values.get(name, math.nan), None)
        else:
            released.stats[name] = stats
    return released


def _has_small_cell(stats: Tensor, least: int) -> bool:
    are_counts = not (stats.is_floating_point() and stats.frac().any())
    return are_counts and bool(((stats > 0) & (stats < least)).any())
