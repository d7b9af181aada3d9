"""What a site's metrics and receipts tell a master that has no masks before it, and what its settings can reach."""

import json
import math
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn import metrics as reference

from fedloom.evaluation.metrics import CONFUSION, Totals
from fedloom.federation.disclosure import describe
from fedloom.federation.egress import EgressFilter, FilteredChannel
from fedloom.federation.small_cells import without_small_cells
from fedloom.protos import control_pb2 as pb
from fedloom.system.state_files import RECEIPT
from fedloom.tasks.class_metrics import BY_NAME
from support.federation import TABLE, configure, offered, write_table
from support.site_master import Heard, Master

LEAST = 10


def scored(seed, rows, shares):
    """A fair classifier's scores, with the labels."""
    draw = np.random.default_rng(seed)
    labels = draw.choice(len(shares), rows, p=shares)
    scores = draw.normal(0, 1, (rows, len(shares))) + 1.2 * np.eye(len(shares))[labels] + 0.6 * np.log(shares)
    return torch.tensor(scores, dtype=torch.float32), torch.tensor(labels)


def released(scores, labels, metrics=BY_NAME, least=LEAST):
    totals = Totals(len(labels), stats={name: metric.stats(scores, labels) for name, metric in metrics.items()})
    totals.add_confusion(scores, labels)
    return without_small_cells(totals, metrics, totals.values(metrics), least)


def pooled(sites, metrics=BY_NAME, least=LEAST):
    totals = Totals()
    for site in sites:
        totals.add(released(*site, metrics, least))
    return totals.values(metrics)


def exact(sites):
    scores, labels = (torch.cat(parts) for parts in zip(*sites, strict=True))
    chances, classes = scores.double().softmax(1).numpy(), scores.shape[1]
    positive = range(1 if classes == 2 else 0, classes)
    return {
        "auroc": np.mean([reference.roc_auc_score(labels == one, chances[:, one]) for one in positive]),
        "average_precision": np.mean(
            [reference.average_precision_score(labels == one, chances[:, one]) for one in positive]
        ),
        "balanced_accuracy": reference.balanced_accuracy_score(labels, chances.argmax(1)),
        "f1": reference.f1_score(labels, chances.argmax(1), labels=positive, average="macro"),
    }


def small_cells(totals, least=LEAST):
    """Of the histograms and the confusion matrix."""
    found = {name: totals.stats[name][:, :2] for name in ("auroc", "average_precision") if name in totals.stats}
    found[CONFUSION] = totals.stats.get(CONFUSION, torch.empty(0))
    return [name for name, counts in found.items() if ((counts != 0) & (counts < least)).any()]


def decided(matrix):
    """Scores and labels with this confusion matrix."""
    cells = torch.repeat_interleave(torch.tensor(matrix).flatten())
    return torch.eye(len(matrix))[cells % len(matrix)], cells // len(matrix)


@pytest.mark.parametrize(
    "matrices",
    [
        [[[50 - few, 20], [15, few]] for few in range(1, 10)],
        [[[50, 30 - few], [few, 20]] for few in range(1, 10)],
        [[[50, 7 - few], [few, 20]] for few in range(8)],
        [[[40, 0, 0], [0, 12 - few, 0], [0, 0, few]] for few in range(3, 10)],
    ],
)
def test_the_counts_behind_f1_are_the_same_whatever_a_small_one_is(matrices):
    sent = {str(released(*decided(matrix)).stats["f1"].tolist()) for matrix in matrices}
    assert len(sent) == 1


@pytest.mark.parametrize("rows", [10, 25, 60, 400])
@pytest.mark.parametrize("shares", [(0.5, 0.5), (0.97, 0.03), (0.1, 0.9), (0.6, 0.38, 0.02), (0.1,) * 10])
def test_no_small_cell_leaves_and_a_single_sites_figures_stay_exact(rows, shares):
    for seed in range(3):
        scores, labels = scored(seed, rows, shares)
        totals = released(scores, labels)
        assert not small_cells(totals)
        for name, metric in BY_NAME.items():
            own = metric.compute(metric.stats(scores, labels))
            assert math.isnan(own) or totals.values(BY_NAME)[name] == pytest.approx(own)


@pytest.mark.parametrize(
    ("sizes", "shares", "within"),
    [
        ((303, 294, 123, 200), [(0.54, 0.46), (0.64, 0.36), (0.07, 0.93), (0.26, 0.74)], 0.03),
        ((76, 74, 31, 50), [(0.54, 0.46), (0.64, 0.36), (0.07, 0.93), (0.26, 0.74)], 0.05),
        ((300, 200, 250), [(0.5, 0.3, 0.2), (0.2, 0.3, 0.5), (0.3, 0.4, 0.3)], 0.02),
    ],
)
def test_pooled_figures_stay_near_those_of_all_rows(sizes, shares, within):
    for seed in range(2):
        sites = [scored([seed, at], rows, shares[at]) for at, rows in enumerate(sizes)]
        truth = exact(sites)
        assert pooled(sites) == pytest.approx(truth, abs=within)
        assert pooled(sites, least=1) == pytest.approx(truth, abs=2e-3)  # the bins' own error


def test_a_confusion_matrix_leaves_whole_or_not_at_all():
    large, small = scored(0, 400, (0.5, 0.5)), scored(0, 30, (0.5, 0.5))
    totals = released(*large)
    assert totals.stats[CONFUSION].tolist() == reference.confusion_matrix(large[1], large[0].argmax(1)).tolist()
    assert not totals.is_estimate("f1")
    totals.add(released(*small))
    assert not totals.stats[CONFUSION].numel()


def test_scores_that_are_not_finite_show_no_count_and_give_no_figure():
    scores, labels = scored(0, 60, (0.5, 0.5))
    scores[0] = math.nan
    totals = released(scores, labels)
    assert not small_cells(totals) and math.isnan(totals.values(BY_NAME)["auroc"])


class Histogram:
    """A job's own metric: the share of scores above zero."""

    def stats(self, output, target):
        return output[:, 0].double().clamp(-5, 5).histc(100, -5, 5)

    def compute(self, total):
        return total[50:].sum() / total.sum()


def test_small_counts_of_a_jobs_own_metric_stay_and_each_sites_figure_goes():
    metrics = {"own": Histogram()}
    sites = [scored(1, 40, (0.5, 0.5)), scored(2, 80, (0.5, 0.5))]
    assert "own" not in released(*sites[0], metrics).stats and "own" in released(*sites[0], metrics, 1).stats
    above = torch.cat([scores[:, 0] for scores, _ in sites]) >= 0
    assert pooled(sites, metrics) == pytest.approx({"own": above.double().mean().item()})


@pytest.fixture
def site(consortium):
    site = consortium.site("va")
    write_table(site.folder / "other.csv", 60)
    configure(site, {"heart": "heart.csv", "other": "other.csv"})
    return site


@pytest.mark.parametrize("lockstep", [False, True])
def test_no_work_shows_a_single_score(site, lockstep):
    task = {"test": "site:other", "validation": 0.5, "metrics": list(BY_NAME), "standardize": False}
    client = {"epochs": 3, "lockstep": lockstep, "optimizer": {"lr": 1e-5}}
    job = offered(site, TABLE, task=task, client=client)
    with Master(job) as master:
        master.admit()
        assert not small_cells(master.ask()[2], 3 * LEAST)  # each example has counted three times
        for kind in (pb.Work.VALIDATION, pb.Work.TEST):
            totals = master.ask(kind)[2]
            assert not small_cells(totals)
    own = json.loads((job.run / "metrics.jsonl").read_text().splitlines()[-1])["test"]
    assert totals.stats["auroc"][:, :2].sum() == 60
    assert totals.values({"accuracy": None, **BY_NAME}) == pytest.approx(own)


def test_a_site_with_no_minimum_merges_nothing(site):
    configure(site, min_examples=1)
    with Master(offered(site, TABLE, task={"metrics": ["auroc", "f1"]}, client={"epochs": 3})) as master:
        totals = master.admit().ask()[2]
    assert not (totals.is_estimate("auroc") or totals.is_estimate("f1") or totals.stats["auroc"][:, 2:].any())


def test_a_receipt_does_not_follow_from_the_state(site):
    job, numbers = offered(site, TABLE, client={"local": "1.bias"}), set()
    for _ in range(2):
        with Master(job) as master:
            master.admit().ask()
            numbers.add(int(master._receipt[RECEIPT][1]))
    states = {path.read_bytes() for path in (site.folder / "state").rglob("1-*")}
    assert len(states) == 1 and len(numbers) == 2
    assert zlib.crc32(*states) not in numbers


def test_a_site_that_has_lost_a_state_gets_advice_that_it_can_follow(site, caplog):
    with Master(offered(site, TABLE, client={"local": "1.bias"})) as master:
        master.admit().ask()
        [path] = (site.folder / "state").rglob("1-*")
        path.write_bytes(path.read_bytes()[:-1])
        with pytest.raises(Heard):
            master.ask(round=2)
    assert f"is damaged in {path}. Restore it" in caplog.text and "site_dir" not in caplog.text


def test_settings_that_are_a_path_open_nothing(site, tmp_path):
    (tmp_path / "job.yaml").write_text(json.dumps(TABLE))
    for settings in (str(tmp_path / "job.yaml"), str(tmp_path / "missing.yaml"), [str(tmp_path)], None):
        with Master(offered(site, TABLE)) as master, pytest.raises(Heard, match="the master's settings are no job"):
            master._welcome.settings = json.dumps(settings)
            master.admit()


def test_no_digest_of_the_data_leaves(site):
    sent = []
    inner = SimpleNamespace(peer_host="", on_close=lambda _: None, send=sent.append)
    channel = FilteredChannel(inner, EgressFilter(offered(site, TABLE)))
    channel._settings = json.dumps(TABLE)
    channel.send(pb.Message(ready=pb.Ready(sizes=[60], data_digest=["00ff"])))
    assert [(list(one.ready.sizes), list(one.ready.data_digest)) for one in sent] == [([60], [])]


@pytest.mark.parametrize(
    ("changes", "limit"),
    [
        ({}, "no guarantee of privacy"),
        ({"server": {"aggregate": "secure"}}, "Only noise is a guarantee"),
        (
            {"privacy": {"unit": "example", "clip": 1, "noise": 1, "delta": 1e-5}, "task": {"standardize": False}},
            "Sizes have no noise",
        ),
    ],
)
def test_the_operator_is_told_what_is_not_protected(site, changes, limit):
    assert limit in describe(offered(site, TABLE, **changes), site.settings()).partition("What is not protected:")[2]
