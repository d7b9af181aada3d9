"""Intervals, the Brier score and curves, against independent references; and examples of unequal size."""

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve
from torch import nn

import fedloom
from fedloom.evaluation.intervals import intervals_of, wilson
from fedloom.evaluation.metrics import Totals
from fedloom.federation.small_cells import without_small_cells
from fedloom.launch.evaluate import evaluate
from fedloom.tasks.class_metrics import BY_NAME
from fedloom.tasks.classifier import brier
from support.federation import TABLE, write_table
from support.jobs import PLAIN, merged
from support.tasks import Plain

AUROC = {"auroc": BY_NAME["auroc"]}


def patients(count, classes=2):
    """Logits that are somewhat too confident, and labels."""
    generator = torch.Generator().manual_seed(count)
    logits = torch.randn(count, classes, generator=generator)
    return 1.5 * logits, torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]


def totals_of(logits, labels):
    return Totals(float(len(labels)), stats={"auroc": AUROC["auroc"].stats(logits, labels)})


def delong_error(scores, is_positive):
    """From all pairs, as in the paper."""
    wins = (np.sign(scores[is_positive][:, None] - scores[~is_positive]) + 1) / 2
    return np.sqrt(wins.mean(1).var(ddof=1) / wins.shape[0] + wins.mean(0).var(ddof=1) / wins.shape[1])


@pytest.mark.parametrize(("right", "examples"), [(0, 7), (7, 7), (31, 40), (5_000, 100_000)])
def test_wilsons_interval_equals_scipys(right, examples):
    expected = stats.binomtest(right, examples).proportion_ci(method="wilson")
    assert wilson(right / examples, examples) == pytest.approx(tuple(expected), abs=1e-12)


@pytest.mark.parametrize("count", [40, 3000])
@pytest.mark.parametrize("tied", [False, True])
def test_the_interval_of_auroc_is_delongs(count, tied):
    logits, labels = patients(count)
    logits = logits.round() if tied else logits
    scores = (logits[:, 1] - logits[:, 0]).numpy()
    totals = totals_of(logits, labels)
    centre = sk.roc_auc_score(labels, scores)
    margin = stats.norm.ppf(0.975) * delong_error(scores, labels.numpy() == 1)
    found = intervals_of(totals, AUROC, totals.values(AUROC))
    assert found == {"auroc": pytest.approx([centre - margin, centre + margin], abs=1e-4)}


def test_with_more_classes_the_error_bounds_that_of_a_bootstrap():
    logits, labels = patients(600, classes=3)
    draws = torch.randint(600, (200, 600), generator=torch.Generator().manual_seed(0))
    values = [totals_of(logits[rows], labels[rows]).values(AUROC)["auroc"] for rows in draws]
    assert 1 < AUROC["auroc"].error_of_share(totals_of(logits, labels).stats["auroc"]) / np.std(values) < 1.6


@pytest.mark.parametrize("classes", [2, 4])
def test_the_brier_score_equals_scikit_learns(classes):
    logits, labels = patients(500, classes)
    expected = sk.brier_score_loss(labels, logits.double().softmax(1))
    assert brier(logits, labels, None).item() == pytest.approx(expected, rel=1e-5)


def test_the_curves_of_two_classes_equal_scikit_learns():
    logits, labels = patients(5000)
    risk = logits.double().softmax(1)[:, 1]
    curves = totals_of(logits, labels).curves(AUROC)
    observed, predicted = calibration_curve(labels, risk, n_bins=10, strategy="quantile")
    assert curves["calibration"]["x"] == pytest.approx(predicted, abs=2e-3)
    assert curves["calibration"]["y"] == pytest.approx(observed, abs=6e-3)  # a bin may straddle two groups
    false, true, _ = sk.roc_curve(labels, risk, drop_intermediate=False)
    x, y = np.array(curves["roc"]["x"]), np.array(curves["roc"]["y"])
    assert np.hypot(x[:, None] - false, y[:, None] - true).min(1).max() < 1e-5
    assert (x[0], y[0], x[-1], y[-1]) == (0, 0, 1, 1) and not curves["roc"]["estimate"]


def test_the_curves_of_more_classes_count_each_against_the_rest():
    logits, labels = patients(5000, classes=4)
    risks = logits.double().softmax(1)
    curves = totals_of(logits, labels).curves(AUROC)
    observed, predicted = calibration_curve(nn.functional.one_hot(labels).flatten(), risks.flatten(), n_bins=10)
    assert curves["calibration"]["x"] == pytest.approx(predicted, abs=6e-3)
    assert curves["calibration"]["y"] == pytest.approx(observed, abs=0.015)
    area = np.trapezoid(curves["roc"]["y"], curves["roc"]["x"])
    assert area == pytest.approx(sk.roc_auc_score(labels, risks, multi_class="ovr"), abs=1e-3)


def test_merged_counts_give_estimates_and_noisy_counts_give_nothing():
    logits, labels = patients(400)
    exact = totals_of(logits, labels)
    merged = without_small_cells(exact, AUROC, exact.values(AUROC), least=10)
    expected = intervals_of(exact, AUROC, exact.values(AUROC))["auroc"]
    assert intervals_of(merged, AUROC, merged.values(AUROC))["auroc"] == pytest.approx(expected, abs=2e-3)
    assert all(curve["estimate"] for curve in merged.curves(AUROC).values())

    noisy = Totals(400.0, stats={"auroc": AUROC["auroc"].bounded_counts(logits, labels).sum(0)})
    assert noisy.values(AUROC) and not noisy.curves(AUROC) and not intervals_of(noisy, AUROC, noisy.values(AUROC))


@pytest.mark.parametrize("labels", [[1] * 12, [0] + [1] * 11])
def test_too_few_of_one_class_give_no_interval(labels):
    totals = totals_of(patients(12)[0], torch.tensor(labels))
    assert not intervals_of(totals, AUROC, totals.values(AUROC))


@pytest.fixture
def table(tmp_path):
    (tmp_path / "rows").mkdir()
    for name in "abc":
        write_table(tmp_path / "rows" / f"{name}.csv", 100, name)
    task = {"data": str(tmp_path / "rows"), "validation": 0.4, "metrics": ["auroc", "brier"]}
    return merged(TABLE, {"task": task, "rounds": 1, "cluster": PLAIN["cluster"]})


def test_a_run_has_them_with_and_without_masks_and_so_has_eval(train, table):
    run = train(table, rounds=0)
    line = run.history[0]
    assert line["intervals"]["validation"]["accuracy"] == pytest.approx(wilson(line["validation"]["accuracy"], 120))
    masked = train(table, rounds=0, server={"aggregate": "secure"})
    assert masked.history[0]["intervals"] == line["intervals"]
    assert masked.summary["curves"] == run.summary["curves"]
    assert evaluate(run.out, []) == {key: line[key] for key in ("validation", "intervals")} | {
        "curves": run.summary["curves"]
    }


def test_figures_with_noise_have_the_brier_score_and_no_interval(train, table):
    run = train(table, privacy={"unit": "example", "clip": 1, "noise": 1, "delta": 1e-5})
    assert 0 <= run.history[-1]["validation"]["brier"] <= 1
    assert "intervals" not in run.history[-1] and "curves" not in run.summary


class Shares:
    """Each class's share of the labels."""

    def stats(self, output, target):
        return torch.bincount(target, minlength=3)

    def compute(self, total):
        return fedloom.Curve(range(3), total / total.sum(), x_label="class")


class WithCurve(Plain):
    def metrics(self):
        return {"shares": Shares()}


def test_a_tasks_own_metric_may_be_a_curve(train):
    run = train(PLAIN, task={"name": f"{__file__}:WithCurve"})
    labels = Plain().test_data().tensors[1]
    assert run.history[-1]["test"].keys() == {"loss"}
    assert run.summary["curves"]["test"]["shares"]["y"] == pytest.approx((labels.bincount() / 50).tolist())


def test_a_curve_that_lacks_a_site_is_an_estimate():
    metrics = {"shares": Shares()}
    pooled = Totals()
    for counts in ([20, 30, 40], [20, 1, 40]):
        site = Totals(float(sum(counts)), stats={"shares": torch.tensor(counts)})
        pooled.add(without_small_cells(site, metrics, {}, least=10))
    assert pooled.curves(metrics)["shares"]["estimate"] and not pooled.values(metrics)


@pytest.mark.parametrize("parts", [([1, 2], [1]), ([1], "a"), (1, 1), ([1], [1], [0]), (range(2001), range(2001))])
def test_a_malformed_curve_is_refused(parts):
    with pytest.raises(fedloom.InputError, match="not lists of numbers of one length"):
        fedloom.Curve(*parts).plain("mine")


def volumes(count, side):
    generator = torch.Generator().manual_seed(count)
    images = [torch.randn(1, side(at), 3, 3, generator=generator) for at in range(count)]
    return [(image, (image[0] > 0).long()) for image in images]


class Volumes(fedloom.Task):
    """It trains on crops of one size, and is scored on whole volumes."""

    def model(self):
        return nn.Conv3d(1, 2, 1)

    def clients(self):
        return {name: volumes(4, lambda _: 2) for name in "ab"}

    def validation_data(self, client):
        return volumes(3, lambda at: 2 + at)

    def test_data(self):
        return volumes(19, lambda at: 2 + (at > 9))  # the first batch of 8 can be stacked

    def metrics(self):
        return {"dice": lambda output, target, model: dice(output, target).mean()}


class OwnCollate(Volumes):
    def collate(self, items):
        return [torch.stack(column) for column in zip(*items, strict=True)]


def dice(output, target):
    found = output.argmax(1)
    return 2 * (found * target).sum((1, 2, 3)) / (found + target).sum((1, 2, 3))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"eval": {"batch_size": 8}},
        {"client": {"lockstep": True}},
        {"task": {"name": f"{__file__}:OwnCollate"}},
    ],
)
def test_volumes_of_unequal_size_are_scored_one_by_one(train, changes):
    run = train(merged(PLAIN, {"task": {"name": f"{__file__}:Volumes"}}), **changes)
    for section, cases in (("test", Volumes().test_data()), ("validation", Volumes().validation_data("a"))):
        expected = np.mean([dice(run.model(image[None]), mask[None]).item() for image, mask in cases])
        assert run.history[-1][section]["dice"] == pytest.approx(expected)
