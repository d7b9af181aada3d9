"""95% intervals of a classifier's figures. They follow from the pooled sums, so no site releases more for them."""

import math
from collections.abc import Mapping
from statistics import NormalDist
from typing import Any

from fedloom.evaluation.metrics import CONFUSION, Totals

_Z = NormalDist().inv_cdf(0.975)


def wilson(share: float, examples: float) -> tuple[float, float]:
    """Wilson's score interval of a share."""
    weight = _Z**2 / examples
    centre = share + weight / 2
    margin = math.sqrt(weight * share * (1 - share) + weight**2 / 4)
    return max(0.0, (centre - margin) / (1 + weight)), min(1.0, (centre + margin) / (1 + weight))


def intervals_of(totals: Totals, metrics: Mapping[str, Any], values: Mapping[str, float]) -> dict[str, list[float]]:
    """Around these `values` of the totals. Figures with noise get none, since it would leave the noise out."""
    found = {}
    is_classifier = CONFUSION in totals.stats
    if is_classifier and totals.counts.get("accuracy") and 0 <= values["accuracy"] <= 1:
        found["accuracy"] = list(wilson(values["accuracy"], totals.counts["accuracy"]))
    for name, metric in metrics.items():
        if name not in totals.stats or name not in values or not hasattr(metric, "error_of_share"):
            continue
        margin = _Z * metric.error_of_share(totals.stats[name])
        if math.isfinite(values[name] + margin):
            found[name] = [max(0.0, values[name] - margin), min(1.0, values[name] + margin)]
    return found
