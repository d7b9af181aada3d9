import json
import math
import weakref

import numpy as np
import pytest
import scipy.special
import torch
from sklearn import metrics as sk

from fedloom.errors import InputError
from fedloom.evaluation.means import Loss
from fedloom.evaluation.metrics import Meter
from fedloom.tasks.class_metrics import BY_NAME
from fedloom.tasks.digits import Digits
from fedloom.tasks.tabular import Csv


def pooled(logits, labels):
    """From batches of 64."""
    batches = list(zip(logits.split(64), labels.split(64), strict=True))
    return {name: metric.compute(sum(metric.stats(*batch) for batch in batches)) for name, metric in BY_NAME.items()}


def reference(logits, labels):
    z, y, binary = logits.double().numpy(), labels.numpy(), logits.shape[1] == 2
    # The log-odds rank as the probability does, and do not round to a tie.
    odds = {c: z[:, c] - scipy.special.logsumexp(np.delete(z, c, 1), 1) for c in ([1] if binary else set(y))}
    return {
        "auroc": np.mean([sk.roc_auc_score(y == c, score) for c, score in odds.items()]),
        "average_precision": np.mean([sk.average_precision_score(y == c, score) for c, score in odds.items()]),
        "balanced_accuracy": sk.balanced_accuracy_score(y, z.argmax(1)),
        "f1": sk.f1_score(y, z.argmax(1), average="binary" if binary else "macro"),
    }


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@pytest.mark.parametrize(("classes", "present"), [(2, 2), (3, 3), (10, 10), (5, 3)])
@pytest.mark.parametrize("scale", [0.05, 1, 30, 1000])
def test_equal_to_scikit_learn_however_confident(classes, present, scale):
    torch.manual_seed(0)
    labels = (torch.rand(5000) ** 0.3 * present).long().neg() + present - 1  # the last class is rare
    logits = (torch.randn(5000, classes) + torch.eye(classes)[labels]) * scale
    found, expected = pooled(logits, labels), reference(logits, labels)
    for name, error in {"auroc": 5e-4, "average_precision": 5e-3, "f1": 1e-12, "balanced_accuracy": 1e-12}.items():
        assert found[name] == pytest.approx(expected[name], abs=error), name


def test_ties_count_half_and_the_bins_are_as_wide_as_the_manual_says():
    def auroc(negative, positive):
        return pooled(torch.tensor([[0, negative], [0, positive]]), torch.tensor([0, 1]))["auroc"]

    assert auroc(1.0, 1.0) == auroc(2e4, 3e4) == 0.5
    assert auroc(-math.inf, 0.0) == 1
    for x in (-9000, -40, -1, 0, 0.01, 3, 40, 9000):
        assert auroc(x, x + 0.0061 * math.hypot(0.1, x)) == 1


@pytest.mark.parametrize("classes", [2, 4])
def test_no_value_for_one_class_or_for_scores_that_are_not_numbers(classes):
    logits = torch.randn(8, classes)
    for label in (0, 1):
        assert all(map(math.isnan, pooled(logits, torch.full((8,), label)).values()))
    logits[3, 1] = math.nan
    assert math.isnan(pooled(logits, torch.arange(8) % 2)["auroc"])


def test_class_weights_hold_in_a_batch_of_one_class(tmp_path):
    task = Csv(tmp_path, "y", ["x"], classes=[0, 1], class_weights=[1, 4])
    losses = [float(task.loss(torch.zeros(2, 2), torch.tensor(labels))) for labels in ([0, 0], [0, 1], [1, 1])]
    assert losses == pytest.approx([weight * math.log(2) for weight in (1, 2.5, 4)])


def test_a_run_pools_sites_of_which_one_has_one_class(train, tmp_path):
    random = np.random.default_rng(0)
    (data := tmp_path / "data").mkdir()
    for site, (size, share) in {"a": (60, 0.2), "b": (35, 0.6), "c": (9, 0)}.items():
        rows = [f"{random.normal(y):.3f},{y}" for y in (random.random(size) < share).astype(int)]
        (data / f"{site}.csv").write_text("\n".join(["x,y", *rows]))
    keys = {"data": data, "test": data, "target": "y", "features": ["x"], "classes": [0, 1], "class_weights": [1, 3]}
    task = keys | {"name": "csv", "data": sorted(data.iterdir()), "metrics": list(BY_NAME)}
    job = {"task": task, "rounds": 3, "eval": {"per_client": True, "batch_size": 8, "where": "workers"}}
    run = train(job, cluster={"workers": 0}, client={"optimizer": {"lr": 0.3}})
    line = json.loads((run.out / "metrics.jsonl").read_text().splitlines()[-1])
    x, y = map(torch.cat, zip(*(site.tensors for site in Csv(**keys).test_data().values()), strict=True))
    logits = run.model(x).detach()
    expected = reference(logits, y)
    expected["loss"] = float(-(logits.log_softmax(1)[range(104), y] * (1 + 2 * y)).mean())
    expected["accuracy"] = sk.accuracy_score(y, logits.argmax(1))
    assert line["test"] == pytest.approx(expected, abs=1e-3)
    for section in ("train", "test"):
        assert [line["per_client"][section]["c"][name] for name in BY_NAME] == [None] * 4


def test_keys_that_do_not_fit(tmp_path):
    with pytest.raises(InputError, match="one for each of the 10 classes"):
        Digits(class_weights=[1, 2])
    with pytest.raises(InputError, match=r"task\.metrics is for a classifier"):
        Csv(tmp_path, "y", ["x"], metrics=["auroc"])
    with pytest.raises(InputError, match="at most 256 classes"):
        Csv(tmp_path, "y", ["x"], classes=list(range(257)), metrics=["f1"])


def test_a_meter_does_not_hold_a_histogram_for_each_batch():
    task = Digits(metrics=["auroc"])
    meter, made = Meter(task.metrics()), []
    logits, labels = torch.randn(200, 4, 10), torch.randint(10, (200, 4))
    for output, target in zip(logits, labels, strict=True):
        meter.add(reading := meter.read(None, output, target, Loss(task)(output, target, 4)))
        made.append(weakref.ref(reading.stats["auroc"]))
    assert sum(ref() is not None for ref in made) <= 103  # 16 MiB
    found = meter.totals().values(task.metrics())
    assert found["auroc"] == pooled(logits.flatten(0, 1), labels.flatten())["auroc"]
    assert found["loss"] == pytest.approx(float(task.loss(logits.flatten(0, 1), labels.flatten())))
