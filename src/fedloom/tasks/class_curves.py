"""What else the histograms behind `auroc` tell: its standard error, the ROC curve and the calibration curve.

In each function, `negatives` and `positives` have a row for each class, with the highest scores first.
"""

import numpy as np
import torch
from torch import Tensor

from fedloom.evaluation.curves import Curve
from fedloom.evaluation.intervals import wilson

_ROC_POINTS = 200
_GROUPS = 10
#: A point of the calibration curve tells the outcomes of its group, so no group is smaller.
_SMALLEST_GROUP = 10


def delong_errors(negatives: Tensor, positives: Tensor) -> Tensor:
    """The standard error of each class's AUROC (DeLong et al. 1988). NaN with a single example of one kind."""

    def variance_of_mean(own: Tensor, others: Tensor) -> Tensor:
        """Of each example's share of the other kind that scores higher. A tie counts half."""
        shares = (others.cumsum(1) - others / 2) / others.sum(1, keepdim=True)
        count = own.sum(1)
        mean = (own * shares).sum(1) / count
        squares = (own * (shares - mean[:, None]) ** 2).sum(1)
        return (squares / (count * (count - 1))).where(count > 1.5, torch.nan)

    return (variance_of_mean(negatives, positives) + variance_of_mean(positives, negatives)).sqrt()


def _rates(counts: Tensor) -> np.ndarray:
    """The share of the examples above each threshold, from none to all."""
    return torch.nn.functional.pad(counts.cumsum(1) / counts.sum(1, keepdim=True), (1, 0)).numpy().round(12)


def roc(negatives: Tensor, positives: Tensor) -> Curve:
    """With several rows, the mean of their curves."""
    false = _rates(negatives)
    true = _rates(positives)
    if len(false) == 1:
        # The corners nearest to even steps along the curve, which for a small data set are all of them.
        way = false[0] + true[0]
        corners = np.unique(np.searchsorted(way, np.linspace(0, way[-1], _ROC_POINTS)))
        x = false[0, corners]
        y = true[0, corners]
    else:
        grid = np.linspace(0, 1, _ROC_POINTS)
        heights = np.mean([np.interp(grid, *rates) for rates in zip(false, true, strict=True)], axis=0)
        x = np.append(0, grid)
        y = np.append(0, heights)
    return Curve(x, y, x_label="1 − specificity", y_label="sensitivity")


def calibration(negatives: Tensor, positives: Tensor, probabilities: Tensor) -> Curve:
    """The observed share of positives against the predicted one. `probabilities` has that of each bin.

    With two classes, the groups are tenths of the examples. With more, each class counts against the rest. Most
    probabilities are then near 0, so the groups are tenths of the range.
    """
    counts = (negatives + positives).sum(0)
    total = float(counts.sum())
    if len(positives) == 1:
        groups = min(_GROUPS, max(1, round(total) // _SMALLEST_GROUP))
        places = 1 - (counts.cumsum(0) - counts / 2) / total
    else:
        groups = _GROUPS
        places = probabilities
    group_of_bin = (places * groups).long().clamp(0, groups - 1)
    columns = torch.stack([counts, counts * probabilities, positives.sum(0)], dim=1)
    sums = columns.new_zeros(groups, 3).index_add_(0, group_of_bin, columns)
    sizes, predicted, observed = sums[sums[:, 0].round() >= _SMALLEST_GROUP].unbind(1)
    shares = (observed / sizes).clamp(0, 1).tolist()
    bands = [wilson(share, size) for share, size in zip(shares, sizes.tolist(), strict=True)]
    low = [band[0] for band in bands]
    high = [band[1] for band in bands]
    return Curve(predicted / sizes, shares, low, high, "predicted probability", "observed share")
