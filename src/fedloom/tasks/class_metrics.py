"""A classifier's metrics that are no means. Each comes from whole counts, so it is pooled over sites exactly.

With two classes, the second is the positive one. With more, each is the mean of its value for each class against the
rest. None has a value on data of a single class.
"""

import math
from typing import Literal

import torch
from torch import Tensor

from fedloom.task import SummedMetric

#: The counts grow with the classes, and travel with every result.
MAX_CLASSES = 256
_BINARY_BINS, _BINS = 4096, 1024
#: Bins of log-odds are of equal width below about the first, and grow with the value up to the second.
_LINEAR, _LARGEST = 0.1, 1e4


class _FromDecisions:
    def stats(self, output: Tensor, target: Tensor) -> Tensor:
        """For each class: its examples, the predictions of it, and the right ones."""
        classes = torch.arange(output.shape[1], device=output.device)
        true, predicted = target[:, None] == classes, output.argmax(1, keepdim=True) == classes
        return torch.stack([true, predicted, true & predicted]).sum(1)

    def compute(self, total: Tensor) -> float:
        true, predicted, right = total.double()
        return float(self._value(true, predicted, right)) if true.count_nonzero() > 1 else math.nan

    def _value(self, true: Tensor, predicted: Tensor, right: Tensor) -> Tensor:
        raise NotImplementedError


class F1(_FromDecisions):
    def _value(self, true: Tensor, predicted: Tensor, right: Tensor) -> Tensor:
        by_class = 2 * right / (true + predicted)
        return by_class[1] if len(by_class) == 2 else by_class.nanmean()


class BalancedAccuracy(_FromDecisions):
    def _value(self, true: Tensor, predicted: Tensor, right: Tensor) -> Tensor:
        return (right / true).nanmean()


class _FromRanks:
    def stats(self, output: Tensor, target: Tensor) -> Tensor:
        """For each class, histograms of its negatives' and its positives' scores. A last bin counts NaN."""
        classes, odds = torch.arange(output.shape[1], device=output.device), _log_odds(output.float())
        classes, odds, bins = (classes[1:], odds[:, 1:], _BINARY_BINS) if len(classes) == 2 else (classes, odds, _BINS)
        # Not of probabilities, whose bins would tie all confident scores.
        place = ((odds / _LINEAR).asinh() / math.asinh(_LARGEST / _LINEAR) + 1) * (bins / 2)
        place = place.clamp(0, bins - 1).nan_to_num(bins).long()
        cells = (((classes - classes[0]) * 2 + (target[:, None] == classes)) * (bins + 1) + place).flatten()
        counts = cells.new_zeros(len(classes) * 2 * (bins + 1))
        # bincount would wait for a GPU.
        return counts.index_add_(0, cells, torch.ones_like(cells)).view(len(classes), 2, bins + 1)

    def compute(self, total: Tensor) -> float:
        if total[..., -1].any():
            return math.nan
        negatives, positives = total[total.sum(2).all(1)].flip(2).double().unbind(1)
        return float(self._values(negatives, positives).mean())

    def _values(self, negatives: Tensor, positives: Tensor) -> Tensor:
        """Each row is a class that has both kinds of example, with its highest scores first."""
        raise NotImplementedError


class Auroc(_FromRanks):
    def _values(self, negatives: Tensor, positives: Tensor) -> Tensor:
        above = positives.cumsum(1) - positives / 2  # A tie counts half.
        return (negatives * above).sum(1) / (negatives.sum(1) * positives.sum(1))


class AveragePrecision(_FromRanks):
    def _values(self, negatives: Tensor, positives: Tensor) -> Tensor:
        precision = positives.cumsum(1) / (positives + negatives).cumsum(1).clamp(min=1)
        return (positives * precision).sum(1) / positives.sum(1)


def _log_odds(logits: Tensor) -> Tensor:
    """Of each class's softmax probability, less those of a uniform guess. Exact also where that rounds to 0 or 1."""
    top = torch.arange(logits.shape[1], device=logits.device) == logits.argmax(1, keepdim=True)
    log_p = logits.log_softmax(1)
    # Only the top class can be so near 1 that 1 - p is lost.
    of_top = logits - logits.masked_fill(top, -math.inf).logsumexp(1, keepdim=True)
    return torch.where(top, of_top, log_p - (-log_p.exp()).log1p()) + math.log(logits.shape[1] - 1)


MetricName = Literal["accuracy", "auroc", "average_precision", "balanced_accuracy", "f1"]
BY_NAME: dict[str, SummedMetric] = {
    "auroc": Auroc(),
    "average_precision": AveragePrecision(),
    "balanced_accuracy": BalancedAccuracy(),
    "f1": F1(),
}
