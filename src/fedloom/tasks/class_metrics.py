"""A classifier's metrics that are not means. Each comes from whole counts, so it is pooled over sites exactly.

With two classes, the second is the positive one. With more, each is the mean of its value for each class against the
rest. No metric has a value on data of a single class.

`auroc` and `average_precision` come from histograms of the log-odds x. A bin is about 0.006 * sqrt(0.01 + x²) wide with
two classes, and four times that with more. The error of `auroc` is at most half the share of (positive, negative) pairs
in one bin. That of `average_precision` is at most the range of the precision in a bin, averaged over the positives.
"""

import math
from abc import ABC, abstractmethod
from typing import Literal

import torch
from torch import Tensor

from fedloom.evaluation.curves import Curve
from fedloom.task import SummedMetric
from fedloom.tasks import class_curves

#: The counts grow with the classes, and travel with every result.
MAX_CLASSES = 256
_BINARY_BINS = 4096
_BINS = 1024
#: Bins of log-odds have equal widths up to about here, and then grow with the value.
_LINEAR = 0.1
#: Log-odds beyond this are tied.
_LARGEST = 1e4
#: Up to this share of a site's examples can pass for positives without much harm to the pooled figure.
_RARE = 0.2
#: Counts that get noise have few bins, whose inner edges reach to log-odds of ±6.
_COARSE_EDGES = 0.3 * (0.245 * torch.arange(-15, 16)).sinh()
_COARSE_BINS = len(_COARSE_EDGES) + 1


class FromCounts(ABC):
    #: A name for what `bounded_counts` gives, and whether its last dimension is bins that may be joined.
    table: str
    has_bins = False

    @abstractmethod
    def bounded_counts(self, output: Tensor, target: Tensor) -> Tensor:
        """For each example, counts whose norm is at most 1. `compute` takes their sum, also with noise."""

    @abstractmethod
    def compute(self, total: Tensor) -> float: ...

    @abstractmethod
    def merged(self, total: Tensor, least: int) -> Tensor | None:
        """What `compute` takes in place of `total`, showing no count of under `least` examples, if it can be had."""


class _FromDecisions(FromCounts):
    table = "decisions"

    def stats(self, output: Tensor, target: Tensor) -> Tensor:
        """For each class: its examples, the predictions of it, and the right ones."""
        return self._of_each(output, target).sum(0)

    def bounded_counts(self, output: Tensor, target: Tensor) -> Tensor:
        return self._of_each(output, target) * (target >= 0)[:, None, None] / math.sqrt(3)

    def _of_each(self, output: Tensor, target: Tensor) -> Tensor:
        classes = torch.arange(output.shape[1], device=output.device)
        true = target[:, None] == classes
        predicted = output.argmax(1, keepdim=True) == classes
        return torch.stack([true, predicted, true & predicted], dim=1)

    def compute(self, total: Tensor) -> float:
        true, predicted, right = total.double()
        return float(self._value(true, predicted, right)) if true.count_nonzero() > 1 else math.nan

    def merged(self, total: Tensor, least: int) -> Tensor | None:
        """Right and wrong decisions are merged apart, since the accuracy tells how many there are of each."""
        true, predicted, right = total.double()
        missed = _evened_out(true - right, true > 0, least)
        mistaken = missed.flip(0) if len(true) == 2 else _evened_out(predicted - right, predicted > 0, least)
        right = _evened_out(right, true > 0, least)
        return torch.stack([right + missed, right + mistaken, right])

    def _value(self, true: Tensor, predicted: Tensor, right: Tensor) -> Tensor:
        raise NotImplementedError


def _evened_out(counts: Tensor, occurring: Tensor, least: int) -> Tensor:
    """The small counts are added up, and share their sum equally. The total stays."""
    small = (counts > 0) & (counts < least)
    if not small.any():
        return counts
    if counts.sum() < least:
        return occurring * counts.sum() / occurring.sum()
    shared = counts[small].sum()
    evened = counts.where(~small, 0)
    if shared < least:  # Even their sum is small, so they get a fixed one, at the cost of the largest count.
        evened[counts.argmax()] += shared - least / 2
        shared = counts.new_tensor(least / 2)
    return evened + small * shared / small.sum()


class F1(_FromDecisions):
    def _value(self, true: Tensor, predicted: Tensor, right: Tensor) -> Tensor:
        by_class = 2 * right / (true + predicted)
        return by_class[1] if len(by_class) == 2 else by_class.nanmean()


class BalancedAccuracy(_FromDecisions):
    def _value(self, true: Tensor, predicted: Tensor, right: Tensor) -> Tensor:
        return (right / true).nanmean()


class _FromRanks(FromCounts):
    table = "ranks"
    has_bins = True

    def bounded_counts(self, output: Tensor, target: Tensor) -> Tensor:
        classes = torch.arange(output.shape[1])
        odds = _log_odds(output.float()).cpu()
        target = target.cpu()
        if len(classes) == 2:
            classes = classes[1:]
            odds = odds[:, 1:]
        in_bin = torch.bucketize(odds.contiguous(), _COARSE_EDGES)[..., None] == torch.arange(_COARSE_BINS)
        is_positive = target[:, None] == classes
        counts = (target >= 0)[:, None] & ~odds.isnan()
        of_kind = torch.stack([~is_positive & counts, is_positive & counts], dim=2)
        return (of_kind[..., None] & in_bin[:, :, None]) / math.sqrt(len(classes))

    def stats(self, output: Tensor, target: Tensor) -> Tensor:
        """For each class, histograms of its negatives' and its positives' scores. A last bin counts NaN."""
        classes = torch.arange(output.shape[1], device=output.device)
        odds = _log_odds(output.float())
        bins = _BINS
        if len(classes) == 2:
            classes = classes[1:]
            odds = odds[:, 1:]
            bins = _BINARY_BINS
        # Bins of probabilities, in place of log-odds, would tie all confident scores.
        place = ((odds / _LINEAR).asinh() / math.asinh(_LARGEST / _LINEAR) + 1) * (bins / 2)
        place = place.clamp(0, bins - 1).nan_to_num(bins).long()
        is_positive = target[:, None] == classes
        histogram = (classes - classes[0]) * 2 + is_positive
        cells = (histogram * (bins + 1) + place).flatten()
        counts = cells.new_zeros(len(classes) * 2 * (bins + 1))
        # bincount would wait for a GPU.
        return counts.index_add_(0, cells, torch.ones_like(cells)).view(len(classes), 2, bins + 1)

    def compute(self, total: Tensor) -> float:
        if total.shape[2] == _COARSE_BINS:
            return self._of_noisy(total)
        kinds = _negatives_and_positives(total)
        return float(self._values(*kinds).mean()) if kinds else math.nan

    def curves(self, total: Tensor) -> dict[str, Curve]:
        """They cost a site nothing more, since the same counts give them."""
        kinds = _negatives_and_positives(total)
        if not kinds:
            return {}
        probabilities = _probabilities(bins=total.shape[2] - 1, classes=max(2, len(total)))
        return {"roc": class_curves.roc(*kinds), "calibration": class_curves.calibration(*kinds, probabilities)}

    def _of_noisy(self, total: Tensor) -> float:
        """Counts below zero stay, since the noise cancels only with them."""
        has_both_kinds = (total.sum(2) > 0).all(1)
        negatives, positives = total[has_both_kinds].flip(2).unbind(1)
        return float(self._values(negatives, positives).clamp(0, 1).mean())

    def merged(self, total: Tensor, least: int) -> Tensor | None:
        """Neighbouring scores of one kind form groups, each of which counts in the bin of its mean.

        Two further rows hold the groups' sums of squared distances from their means.
        """
        examples = int(total[0].sum())
        if examples < least:
            return None
        merged = total.new_zeros(len(total), 4, total.shape[2])
        if total[..., -1].any():
            merged[:, 0, -1] = examples
            return merged
        for histograms, rows in zip(total, merged, strict=True):
            negatives, positives = histograms.sum(1).tolist()
            if 0 < negatives < least and negatives <= _RARE * examples:  # They pass for positives, which hides them.
                histograms = torch.stack([torch.zeros_like(histograms[0]), histograms.sum(0)])
            elif 0 < negatives < least or 0 < positives < least:
                return None
            for kind, histogram in enumerate(histograms):
                rows[kind], rows[2 + kind] = _grouped(histogram, least)
        return merged

    def _values(self, negatives: Tensor, positives: Tensor) -> Tensor:
        """Each row is a class that has both kinds of example, with its highest scores first."""
        raise NotImplementedError


class Auroc(_FromRanks):
    def _values(self, negatives: Tensor, positives: Tensor) -> Tensor:
        above = positives.cumsum(1) - positives / 2  # A tie counts half.
        return (negatives * above).sum(1) / (negatives.sum(1) * positives.sum(1))

    def error_of_share(self, total: Tensor) -> float:
        """The standard error. With over two classes it is an upper bound, since their covariances are not known."""
        kinds = _negatives_and_positives(total)
        return float(class_curves.delong_errors(*kinds).mean()) if kinds else math.nan


class AveragePrecision(_FromRanks):
    def _values(self, negatives: Tensor, positives: Tensor) -> Tensor:
        precision = positives.cumsum(1) / (positives + negatives).cumsum(1).clamp(min=1e-9)
        return (positives * precision.clamp(0, 1)).sum(1) / positives.sum(1)


def _negatives_and_positives(total: Tensor) -> tuple[Tensor, Tensor] | None:
    """The histograms of the classes that have both kinds, highest scores first. None after NaN, or with noise."""
    if total.shape[2] == _COARSE_BINS or total[..., -1].any():
        return None
    if total.shape[1] == 4:  # It comes from `merged`.
        total = _spread_out(*total.double().chunk(2, dim=1))
    has_both_kinds = total.sum(2).all(1)
    if not has_both_kinds.any():
        return None
    negatives, positives = total[has_both_kinds, :, :-1].flip(2).double().unbind(1)
    return negatives, positives


def _probabilities(bins: int, classes: int) -> Tensor:
    """The probability at the middle of each bin, the highest first."""
    middles = 1 - (torch.arange(bins, dtype=torch.float64) + 0.5) / (bins / 2)
    odds = _LINEAR * (middles * math.asinh(_LARGEST / _LINEAR)).sinh()
    return (odds - math.log(classes - 1)).sigmoid()


def _grouped(histogram: Tensor, least: int) -> tuple[Tensor, Tensor]:
    """For each bin: the examples of the groups whose mean lies there, and their squared distances from it."""
    places = torch.repeat_interleave(histogram)
    counts = torch.zeros_like(histogram)
    squares = torch.zeros_like(histogram)
    if len(places):
        groups = torch.arange(len(places)) * (len(places) // least) // len(places)
        sizes = torch.bincount(groups)
        sums = torch.zeros_like(sizes).index_add_(0, groups, places)
        means = ((sums + sizes // 2) // sizes)[groups]
        counts.index_add_(0, means, torch.ones_like(places))
        squares.index_add_(0, means, (places - means) ** 2)
    return counts, squares


def _spread_out(counts: Tensor, squares: Tensor) -> Tensor:
    """Histograms in which each group lies evenly around its mean, with its own variance. Its last bin stays empty."""
    bins = counts.shape[2] - 1
    reach = (3 * squares / counts.clamp(min=1)).sqrt().round().long()
    first = (torch.arange(bins + 1) - reach).clamp(0, bins - 1)
    after = (torch.arange(bins + 1) + reach).clamp(0, bins - 1) + 1
    height = counts / (after - first)
    steps = torch.zeros_like(counts).scatter_add_(2, first, height).scatter_add_(2, after, -height)
    return steps.cumsum(2).clamp(min=0)


def _log_odds(logits: Tensor) -> Tensor:
    """Each class's log-odds, less those of a uniform guess. Exact also where its probability rounds to 0 or 1."""
    top = torch.arange(logits.shape[1], device=logits.device) == logits.argmax(1, keepdim=True)
    log_p = logits.log_softmax(1)
    # Only the top class can be so near 1 that 1 - p is lost.
    of_top = logits - logits.masked_fill(top, -math.inf).logsumexp(1, keepdim=True)
    return torch.where(top, of_top, log_p - (-log_p.exp()).log1p()) + math.log(logits.shape[1] - 1)


MetricName = Literal["accuracy", "auroc", "average_precision", "balanced_accuracy", "brier", "f1"]
BY_NAME: dict[str, SummedMetric] = {
    "auroc": Auroc(),
    "average_precision": AveragePrecision(),
    "balanced_accuracy": BalancedAccuracy(),
    "f1": F1(),
}
