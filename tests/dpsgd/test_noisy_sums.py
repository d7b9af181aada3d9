"""The mechanisms behind noisy figures, noisy scaling and noisy statistics."""

import math

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score, balanced_accuracy_score, f1_score, roc_auc_score

from fedloom.dpsgd import scaling
from fedloom.dpsgd.accountant import Steps
from fedloom.privacy import figures
from fedloom.privacy.figures import BoundedFigures
from fedloom.stats import noisy
from fedloom.stats.pooling import Pooler
from fedloom.stats.rows import Outline, Rows
from fedloom.tasks.class_metrics import BY_NAME
from fedloom.tasks.tabular import Csv

KEY = bytes(32)


def figures_for(classes):
    task = Csv(data=[], target="y", features=["x"], classes=list(range(classes)), metrics=list(BY_NAME))
    return BoundedFigures(task, task.metrics(), None), task.metrics()


def scored(rows, classes, shift=0.0):
    generator = torch.Generator().manual_seed(0)
    target = torch.randint(classes, (rows,), generator=generator)
    output = torch.randn(rows, classes, generator=generator) * 0.7 + torch.eye(classes)[target]
    output[:, 0] += shift
    return output, target


def cost_of_change(monkeypatch, module, release):
    """How far two inputs' sums are apart, in deviations of their noise. `release(False)` lacks one example."""
    seen = []
    add_noise = module.add_noise

    def watched(total, deviation, key):
        seen.append(total.clone() / deviation)
        add_noise(total, deviation, key)

    monkeypatch.setattr(module, "add_noise", watched)
    release(True)
    release(False)
    with_it, without = torch.cat(seen).chunk(2)
    return float((with_it - without).norm())


@pytest.mark.parametrize("shift", [0, 3], ids=["even", "all scores low"])
def test_with_little_noise_the_figures_are_scikit_learns(shift):
    output, target = scored(3000, 2, shift)
    bounded, metrics = figures_for(2)
    bounded.add(sums := {}, output, target, torch.ones(3000, dtype=torch.float64))
    found = bounded.with_noise(sums, 3000, 1e-3, KEY).values(metrics)
    scores, decisions = output.softmax(1)[:, 1], output.argmax(1)
    assert found["auroc"] == pytest.approx(roc_auc_score(target, scores), abs=0.02)
    assert found["average_precision"] == pytest.approx(average_precision_score(target, scores), abs=0.06)
    assert found["f1"] == pytest.approx(f1_score(target, decisions), abs=1e-3)
    assert found["balanced_accuracy"] == pytest.approx(balanced_accuracy_score(target, decisions), abs=1e-3)
    losses = torch.nn.functional.cross_entropy(output, target, reduction="none")
    assert found["loss"] == pytest.approx(float(losses.clamp(max=math.log(40)).mean()), abs=1e-3)


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("score", [1e30, -1e30, 0.3, math.nan, math.inf])
def test_one_example_moves_all_figures_together_by_at_most_what_is_paid(monkeypatch, classes, score):
    output, target = scored(50, classes)
    output[0, target[0]] = score
    bounded, _ = figures_for(classes)

    def release(has_it):
        bounded.add(sums := {}, output, target, torch.tensor([has_it, *[1] * 49], dtype=torch.float64))
        bounded.with_noise(sums, 50, 2.0, KEY)

    cost = cost_of_change(monkeypatch, figures, release)
    assert 0 < cost <= (1 + 1e-6) / 2.0
    assert score != 1e30 or classes > 2 or cost == pytest.approx(1 / 2.0)


def table(rows):
    random = np.random.default_rng(0)
    columns = [random.normal(55, 9, rows), random.normal(-3e6, 1e6, rows), random.random(rows) < 0.3]
    columns += [random.lognormal(-8, 0.5, rows), random.normal(0, 2, rows)]
    return np.array(columns, np.float32)


def test_noisy_scaling_finds_columns_of_any_size_and_nothing_in_an_empty_one():
    cells = torch.from_numpy(np.vstack([table(4000), np.full(4000, np.nan)]).T)
    count, total, squares = scaling.noisy_sums(cells, Steps(0.1, 1.0, 50), KEY)
    mean = (total / count)[:5]
    spread = ((squares / count)[:5] - mean**2).sqrt()
    assert ((mean - cells.mean(0)[:5]).abs() < 0.15 * cells.std(0)[:5]).all()
    assert ((spread / cells.std(0)[:5] - 1).abs() < 0.5).all()
    assert (count[5], total[5]) == (0, 0)


def test_one_example_moves_the_scaling_by_what_its_steps_cost(monkeypatch):
    def release(has_it):
        cells = torch.from_numpy(table(50).T)
        cells[0] = 1e38 if has_it else math.nan
        scaling.noisy_sums(cells, Steps(1.0, 2.0, 9), KEY)

    assert cost_of_change(monkeypatch, scaling, release) == pytest.approx(math.sqrt(9) / 2.0)


OUTLINE = Outline(["no", "yes"], {"age": (), "debt": (), "flag": (), "dose": (), "ward": ("a", "b")})


def rows_of(count):
    cells = table(count)
    cells[4] = cells[4] > 1
    return Rows(count, cells[2].astype(np.int64), cells)


@pytest.mark.parametrize("scale", [{}, {"age": [50, 10]}], ids=str)
def test_noisy_statistics_are_near_the_exact_ones(scale):
    rows = rows_of(5000)
    sums = noisy.noisy_sum_up(rows, 1, OUTLINE, scale, 1.0, KEY)
    found = Pooler([sums], OUTLINE).figures([sums])
    for name, cells in zip(list(OUTLINE.columns)[:4], rows.cells.astype(float), strict=False):
        column = found["columns"][name]
        assert column["mean"] == pytest.approx(cells.mean(), abs=0.05 * cells.std())
        assert column["deviation"] == pytest.approx(cells.std(), rel=0.1)
        assert sum(column["histogram"]["counts"]) == pytest.approx(5000, abs=60)
    assert found["classes"]["counts"]["yes"] == pytest.approx(rows.labels.sum(), abs=12)
    assert found["columns"]["ward"]["categories"]["counts"]["b"] == pytest.approx(rows.cells[4].sum(), abs=12)


def test_one_example_moves_the_statistics_by_at_most_what_is_paid(monkeypatch):
    """An example that adds nothing has no cell at all, not even a gap."""

    def release(has_it):
        rows = rows_of(2001)
        rows.cells[:4, 0] = 1e30
        start = 0 if has_it else 1
        noisy.noisy_sum_up(Rows(2001, rows.labels[start:], rows.cells[:, start:]), 1, OUTLINE, {"age": [50, 9]}, 2, KEY)

    assert cost_of_change(monkeypatch, noisy, release) == pytest.approx(1 / 2)
