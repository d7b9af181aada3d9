from types import SimpleNamespace

import pytest
import torch
import torchmetrics as tm
from sklearn.metrics import f1_score, roc_auc_score
from torch.utils.data import DataLoader
from torchmetrics import classification as cl
from torchmetrics.functional.classification import multiclass_auroc

from fedloom.errors import InputError
from fedloom.evaluation.metrics import metrics_of
from fedloom.tasks.digits import Digits
from support.jobs import PLAIN
from support.pages import blocks_on
from support.tasks import Plain


def adapted(metric):
    return metrics_of(SimpleNamespace(metrics=lambda: {"mine": metric}))["mine"]


class Smoothed(tm.Metric):
    """Its states start above zero, and one turns from an integer into a float."""

    def __init__(self):
        super().__init__()
        self.add_state("total", torch.tensor(1), "sum")
        self.add_state("count", torch.tensor(20), "sum")

    def update(self, output, target):
        self.total, self.count = self.total + output.sum(), self.count + len(target)

    def compute(self):
        return self.total / self.count


@pytest.mark.parametrize(
    "metric",
    [
        cl.BinaryAUROC(thresholds=100),
        cl.BinaryF1Score(),
        cl.BinaryMatthewsCorrCoef(),
        tm.R2Score(),
        tm.MeanSquaredError(squared=False),
        Smoothed(),
    ],
    ids=lambda metric: type(metric).__name__,
)
def test_batches_add_up_to_the_metric_of_all_the_data(metric):
    torch.manual_seed(0)
    scores = torch.rand(50)
    labels = (torch.rand(50) < scores).long()
    expected = float(metric(scores, labels))  # which leaves a state that must not count
    summed = adapted(metric)
    total = sum(map(summed.stats, scores.split(7), labels.split(7)))
    summed.compute(total * 3)
    assert float(summed.compute(total)) == pytest.approx(expected, rel=1e-5)


class WithCollection(Plain):
    def metrics(self):
        return tm.MetricCollection({"f1": cl.MulticlassF1Score(3), "auroc": cl.MulticlassAUROC(3, thresholds=50)})


def test_a_run_reports_a_collection(train):
    run = train(PLAIN | {"task": WithCollection()}, eval={"batch_size": 3}, cluster={"workers": 0})
    x, y = WithCollection().test_data().tensors
    expected = {name: float(value) for name, value in WithCollection().metrics()(run.model(x), y).items()}
    assert {name: run.history[-1]["test"][name] for name in expected} == pytest.approx(expected)
    assert run.history[-1]["train"].keys() == {"loss", "f1", "auroc"}


def test_a_state_in_float64_keeps_its_digits():
    draw = torch.Generator().manual_seed(0)
    targets = 1e6 + torch.randn(900, generator=draw, dtype=torch.float64)
    guesses = targets + 0.5 * torch.randn(900, generator=draw, dtype=torch.float64)
    summed = adapted(tm.R2Score())
    total = sum(map(summed.stats, guesses.split(256), targets.split(256)))
    expected = 1 - (targets - guesses).square().sum() / (targets - targets.mean()).square().sum()
    assert float(summed.compute(total)) == pytest.approx(float(expected), abs=1e-3)


def test_the_manuals_metrics_run_at_their_stated_size(train):
    names = vars(cl).copy()
    exec(blocks_on("tasks.md", "python")[1], names)

    def as_function(output, target, model):
        return multiclass_auroc(output, target, 10, thresholds=1000)

    task = type("Scored", (Digits,), {"metrics": lambda self: names["metrics"](self) | {"function": as_function}})
    run = train({"task": task, "rounds": 1, "clients_per_round": 1})
    pixels, labels = next(iter(DataLoader(task().test_data(), 10_000)))
    chances = run.model(pixels).detach().softmax(1)
    found = run.history[-1]["test"]
    assert found["auroc"] == pytest.approx(roc_auc_score(labels, chances, multi_class="ovr"), abs=0.005)
    assert found["f1"] == pytest.approx(f1_score(labels, chances.argmax(1), average="macro"))
    assert found["function"] == pytest.approx(found["auroc"], abs=0.05)


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (tm.AUROC(task="binary"), r"'mine' \(BinaryAUROC\) keeps every example .* thresholds="),
        (cl.BinaryF1Score(multidim_average="samplewise"), "multidim_average='global'"),
        (cl.BinaryCalibrationError(), r"keeps every example .* stats\(\) and compute\(\)"),
        (tm.PearsonCorrCoef(), "not a sum"),
        (cl.BinaryF1Score() + cl.BinaryRecall(), "made of other metrics"),
        (tm.ExplainedVariance(), "changes the size"),
    ],
    ids=range(6),
)
def test_a_state_that_does_not_add_up_is_refused_with_its_cure(metric, message):
    with pytest.raises(InputError, match=message):
        adapted(metric).stats(torch.rand(4, 2), torch.rand(4, 2))
