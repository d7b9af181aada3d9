"""Figures, scaling and statistics at a site that has a budget."""

import json

import pytest
import torch

from fedloom.dpsgd.accountant import epsilon
from fedloom.dpsgd.ledger import releases_in
from fedloom.federation.disclosure import budgets
from fedloom.protos import control_pb2 as pb
from support.federation import TABLE, configure, offered, take_part, write_table
from support.jobs import merged, write_job
from support.site_master import Heard, Master, statistics

TERMS = {"unit": "example", "clip": 1.0, "epsilon": 3, "delta": 1e-5}
JOB = merged(TABLE, {"task": {"validation": 0.5, "metrics": ["auroc"]}, "privacy": TERMS, "eval": {"every": 2}})
JOB = merged(JOB, {"privacy": {"rounds": 3}, "client": {"batch_size": 100}})
ALONE = JOB | {"cluster": {"workers": 0}}


@pytest.fixture
def site(consortium):
    return consortium.site("va", 400, approve="builtin", max_epsilon=3)


def paid(site):
    return releases_in(site.folder / "privacy")


def used(site, name="heart"):
    return budgets(site, site.settings(), [name])[0].spent


def nudge(master):
    with torch.no_grad():
        master._worker._executor.model.trained[0].add_(0.01)


def test_a_job_that_asks_for_the_whole_budget_scales_trains_and_validates_to_its_end(site):
    with Master(offered(site, JOB)) as master:
        master.admit()
        figures = [master.ask(pb.Work.VALIDATION, 0)]
        rounds = [master.ask(round=round) for round in (1, 2)]
        figures.append(master.ask(pb.Work.VALIDATION, 2))
        rounds.append(master.ask(round=3))
        figures.append(master.ask(pb.Work.VALIDATION, 3))
    assert [result.budget_spent for result, _, _ in rounds] == [False, False, True]
    assert 2.9 < rounds[-1][0].epsilon <= 3 and 2.9 < figures[-1][0].epsilon <= 3 and 2.9 < used(site) <= 3
    assert [one.steps.count for one in paid(site) if one.client == "va/0"] == [2 + 2, 2, 2]
    assert [one.steps.count for one in paid(site) if one.client != "va/0"] == [1, 1, 2]
    for _, _, totals in figures:
        assert totals.count == 200 and list(totals.stats) == ["auroc"]
        assert totals.stats["auroc"].frac().all() and totals.sums["accuracy"] % 1

    count, total, _ = rounds[0][1]["buffers"].view(3, 2)
    assert count.frac().all() and (total / count).tolist() == pytest.approx([55, 240], rel=0.2)


def test_figures_on_other_weights_are_charged_until_there_are_none(site):
    with Master(offered(site, JOB)) as master:
        first = master.admit().ask(pb.Work.VALIDATION, 0)[2]
        assert master.ask(pb.Work.VALIDATION, 0)[2].sums == first.sums and len(paid(site)) == 1
        answers = []
        for _ in range(5):
            nudge(master)
            answers.append(master.ask(pb.Work.VALIDATION, 0)[2])
    assert [totals.count for totals in answers] == [200, 200, 200, 0, 0]
    assert not answers[-1].sums and not answers[-1].stats
    assert len({totals.sums["accuracy"] for totals in [first, *answers[:3]]}) == 4
    assert epsilon([one.steps for one in paid(site)], 1e-5) <= 3


def test_another_share_for_validation_gives_no_row_a_second_budget(site):
    with Master(offered(site, JOB)) as master:
        for round in (0, 2, 3):
            (master if round else master.admit()).ask(pb.Work.VALIDATION, round)
    with Master(offered(site, JOB, task={"validation": 0.1})) as master, pytest.raises(Heard, match="past its budget"):
        master.admit().ask()


def test_test_figures_are_paid_by_the_test_data(site):
    write_table(site.folder / "lung.csv", 60, "lung")
    configure(site, {"heart": "heart.csv", "lung": "lung.csv"}, approve="builtin", max_epsilon=3)
    with Master(offered(site, JOB, task={"test": "site:lung"})) as master:
        result, _, totals = master.admit().ask(pb.Work.TEST, 3)
        assert master.ask(pb.Work.TEST, 3, shard=1)[2].count == 0
    assert totals.count == 60 and totals.sums["accuracy"] % 1
    assert (used(site), used(site, "lung")) == (0, result.epsilon)


def test_a_metric_with_no_known_bound_stays_at_the_site(site, tmp_path, caplog):
    (tmp_path / "own.py").write_text(
        "from support.tasks import Plain\n"
        "class Own(Plain):\n"
        " def metrics(self): return {'largest': lambda output, target, model: output.max()}\n"
    )
    job = offered(site, JOB | {"task": {"name": f"{tmp_path}/own.py:Own", "sizes": [20]}})
    with Master(job) as master:
        totals = master.admit().ask(pb.Work.TEST, 0)[2]
    assert (list(totals.sums), totals.stats) == (["loss"], {})
    assert "the sites leave out 'largest'" in caplog.text


def test_a_runs_lines_have_noisy_figures_and_their_epsilon(train, tmp_path):
    write_table(tmp_path / "heart.csv", 400)
    job = merged(ALONE, {"task": {"data": str(tmp_path / "heart.csv"), "scale": {"age": [55, 10]}}})
    one, other = (train(job, eval={"per_client": True}).history for _ in range(2))
    assert one[0]["validation"]["loss"] != other[0]["validation"]["loss"]  # the model is the same
    assert 0 < one[0]["epsilon"] < one[1]["epsilon"] <= one[2]["epsilon"] < one[3]["epsilon"] <= 3
    assert 0 <= one[3]["validation"]["auroc"] <= 1
    assert one[3]["per_client"]["validation"]["heart"] == one[3]["validation"]


@pytest.mark.parametrize("unit", ["example", "person"])
def test_scaling_and_figures_work_under_masks(train, tmp_path, unit):
    write_table(tmp_path / "heart.csv", 3000)
    task = {"data": str(tmp_path / "heart.csv"), "partition": {"clients": 3}, "person": "mrn"}
    client = {"batch_size": 500, "optimizer": {"name": "sgd", "lr": 2}}
    run = train(ALONE, task=task, client=client, privacy={"unit": unit}, server={"aggregate": "secure"})
    count, total, _ = run.model[0].sums
    assert (total / count).tolist() == pytest.approx([55, 240], rel=0.1)
    assert run.history[-1]["validation"]["auroc"] > 0.75 and run.history[-1]["epsilon"] == 3


def test_a_person_with_many_rows_weighs_as_one_in_the_figures(site):
    rows = [f"{person},{50 + person},200,{person % 2}" for person in range(40) for _ in range(1 + person % 2 * 20)]
    (site.folder / "heart.csv").write_text("\n".join(["mrn,age,chol,ill", *rows]))
    configure(site)
    job = offered(site, JOB, task={"person": "mrn"}, privacy={"unit": "person", "epsilon": None, "noise": 1e-6})
    with Master(job) as master:
        totals = master.admit().ask(pb.Work.VALIDATION, 0)[2]
    assert totals.count == 20 and float(totals.stats["auroc"].sum()) == pytest.approx(20, abs=1e-3)


def test_a_person_with_many_rows_weighs_as_one_in_the_statistics(site, monkeypatch):
    rows = [f"{one},{40 + one % 2 * 20},200,{one % 2}" for one in range(40) for _ in range(1 + one % 2 * 20)]
    (site.folder / "heart.csv").write_text("\n".join(["mrn,age,chol,ill", *rows]))
    configure(site, person="mrn")
    task = TABLE["task"] | {"person": "mrn", "scale": {"age": [50, 10]}}
    sums = statistics(site, monkeypatch, task, {"unit": "person", "clip": 1, "noise": 1e-4, "delta": 1e-5})
    assert sums["examples"] == 40 and dict(sums["classes"]["shown"]) == {0: 20, 1: 20}
    assert sums["columns"]["age"]["moments"]["total"] == pytest.approx(40 * 50, abs=1)
    assert [one.unit for one in paid(site)] == ["person by the column 'mrn'"]


def test_a_column_that_the_noise_hides_is_named(train, tmp_path, caplog):
    write_table(tmp_path / "heart.csv", 20)
    train(ALONE, task={"data": str(tmp_path / "heart.csv"), "scale": {"age": [55, 10]}}, privacy={"epsilon": 0.1})
    assert "the model does not use 'chol', since the noise hides the values" in caplog.text


@pytest.mark.parametrize("aggregate", ["mean", "secure"])
def test_statistics_have_noise_and_are_paid_once(consortium, site, cli, tmp_path, aggregate):
    others = ("zurich", "basel") if aggregate == "secure" else ()
    sites = [site, *(consortium.site(name, 400, approve="builtin", max_epsilon=3) for name in others)]
    job = write_job(tmp_path, JOB, task={"scale": {"age": [55, 10]}}, server={"aggregate": aggregate})
    answers = []
    for _ in range(1 if others else 2):
        asking = cli.start("stats", job, "--federation", "fed")
        parts = [take_part(one, asking, polls_at_the_end=False) for one in sites]
        answers.append(json.loads(next(line for line in asking.wait(0).splitlines() if line.startswith("{"))))
        assert all(part.result(30) for part in parts)
    assert answers[0] == answers[-1] and answers[0]["epsilon"] == 1
    assert len(paid(site)) == 1 and 0.98 < used(site) <= 1
    age = answers[0]["pooled"]["columns"]["age"]
    assert age["mean"] == pytest.approx(55, abs=8) and "have noise" in (tmp_path / "stats.html").read_text()
