"""An analysis under the commands that run a job."""

import csv
import json

import numpy as np
import pytest

import fedloom
from fedloom.config.jobfile import load_job
from fedloom.launch.check import check_job
from fedloom.worker.analysis import Answers
from support import patients as own
from support.jobs import PLAIN, merged, write_job
from support.patients import COX, KAPLAN_MEIER, LOGISTIC, patients, write_columns
from support.processes import free_address


@pytest.fixture
def job(tmp_path):
    """On three tables, each in a folder of its own."""
    for site in range(3):
        (tmp_path / f"site{site}").mkdir()
        write_columns(tmp_path / f"site{site}" / f"ward{site}.csv", patients(60, site))
    tables = [str(path) for path in sorted(tmp_path.glob("site*/*.csv"))]
    return merged(LOGISTIC, {"task": {"data": tables}, "cluster": {"workers": 0}, "out": str(tmp_path / "run")})


def result_of(run):
    return json.loads((run / "analysis.json").read_text())


def test_open_and_secure_sums_of_three_workers_give_the_same_bits(job, cli, tmp_path):
    path = write_job(tmp_path, job, task={"data": "site{worker}"}, cluster={"workers": 3})
    printed = cli("run", path)
    cli("run", path, "server.aggregate=secure", "out=secure")
    assert "Odds ratio" in printed and result_of(tmp_path / "run")["examples"] == 180
    assert (tmp_path / "run/analysis.json").read_bytes() == (tmp_path / "secure/analysis.json").read_bytes()
    assert "finished: 6 sums done" in cli("status", "run")
    cli("report", "run")
    assert (tmp_path / "report.html").read_bytes() == (tmp_path / "run/report.html").read_bytes()


def test_replicas_count_once(job, train, tmp_path):
    assert train(job, cluster={"workers": 2}).analysis == train(job, out=tmp_path / "alone").analysis


def test_namesakes_with_other_rows_are_not_taken_for_replicas(job, cli, tmp_path):
    (tmp_path / "site1/ward1.csv").rename(tmp_path / "site1/ward0.csv")
    path = write_job(tmp_path, job, task={"data": "site{worker}"}, cluster={"workers": 2})
    assert "give them different ids" in cli("run", path, code=2)


def test_a_killed_master_resumes_with_its_workers(job, cli, tmp_path):
    analysis = {"name": f"{own.__file__}:Spread", "column": "age", "notes": str(tmp_path)}
    path = write_job(tmp_path, job | {"analysis": analysis}, cluster={"workers": 1})
    (tmp_path / "fuse").touch()
    address = free_address()
    worker = cli.start("worker", path, "--master", address)
    cli("master", path, "--listen", address, code=-9)
    assert "resuming" in cli("master", path, "--listen", address)
    worker.wait()
    ages = np.concatenate([patients(60, site)["age"] for site in range(3)])
    assert result_of(tmp_path / "run") == pytest.approx({"mean": ages.mean(), "deviation": ages.std()})


def test_a_resume_asks_only_for_what_it_lacks_and_to_compare_the_data(job, tmp_path, monkeypatch):
    first = fedloom.run(job).analysis
    (tmp_path / "run/analysis.json").unlink()
    (tmp_path / "run/checkpoints/sums/4.json").write_text("damaged")
    asked = []
    run = Answers.run
    monkeypatch.setattr(Answers, "run", lambda self, work: asked.append(work.round) or run(self, work))
    assert fedloom.run(job).analysis == first and asked == [1, 2, 4]


def test_other_times_are_noticed_although_no_count_has_changed(job, tmp_path):
    fedloom.run(job | {"analysis": COX})
    write_columns(tmp_path / "site0/ward0.csv", patients(60, 0) | {"days": patients(60, 1)["days"]})
    with pytest.raises(fedloom.InputError, match="the data has changed"):
        fedloom.run(job | {"analysis": COX})


def test_under_masks_a_killed_worker_comes_back_and_a_site_with_no_rows_is_refused(job, cli, tmp_path):
    analysis = {"name": f"{own.__file__}:Spread", "column": "age", "notes": str(tmp_path)}
    changes = {"task": {"data": "site{worker}"}, "cluster": {"workers": 3}, "server": {"aggregate": "secure"}}
    (tmp_path / "worker-fuse").touch()
    assert "lost worker" in cli("run", write_job(tmp_path, job | {"analysis": analysis}, **changes))
    ages = np.concatenate([patients(60, site)["age"] for site in range(3)])
    assert result_of(tmp_path / "run") == pytest.approx({"mean": ages.mean(), "deviation": ages.std()})

    write_columns(tmp_path / "site0/ward0.csv", patients(60) | {"age": np.full(60, np.nan)})
    assert "would hide no other" in cli("run", write_job(tmp_path, job, **changes), "out=other", code=2)


def test_a_worker_refuses_another_analysis(job, cli, tmp_path):
    path = write_job(tmp_path, job, cluster={"workers": 1})
    address = free_address()
    cli.start("master", path, "--listen", address)
    assert "another 'analysis'" in cli("worker", path, "--master", address, "analysis.family=poisson", code=2)


def test_under_torchrun(job, cli, tmp_path):
    path = write_job(tmp_path, job)
    host, port = free_address().split(":")
    world = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": host, "MASTER_PORT": port}
    ranks = [cli.start("run", path, env=world | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
    for rank in ranks:
        rank.wait()
    assert result_of(tmp_path / "run")["examples"] == 180


@pytest.mark.parametrize("aggregate", ["mean", "secure"])
def test_a_result_is_never_passed_off_as_that_of_other_keys_or_rows(job, tmp_path, aggregate):
    job |= {"server": {"aggregate": aggregate}}
    first = fedloom.run(job).analysis
    assert fedloom.run(job).analysis == first
    with pytest.raises(fedloom.InputError, match=r"other values of 'task\.features'"):
        fedloom.run(job, {"task.features": ["age", "arm"]})
    with pytest.raises(fedloom.InputError, match="holds an analysis"):
        fedloom.run(PLAIN | {"out": job["out"]})
    write_columns(tmp_path / "site0/ward0.csv", patients(60, 7))
    with pytest.raises(fedloom.InputError, match="the data has changed"):
        fedloom.run(job)
    assert result_of(tmp_path / "run") == first != fedloom.run(job, overwrite=True).analysis


def test_an_unfinished_analysis_starts_again_on_other_rows(job, tmp_path):
    fedloom.run(job)
    (tmp_path / "run/analysis.json").unlink()
    write_columns(tmp_path / "site0/ward0.csv", patients(70, 7))
    assert fedloom.run(job).analysis == fedloom.run(job | {"out": tmp_path / "new"}).analysis


def test_an_analysis_gets_no_more_sums_than_it_declares(job):
    with pytest.raises(fedloom.InputError, match="more than its max_sums, 2"):
        fedloom.run(job | {"analysis": {"name": own.Spread, "column": "age", "again": True}})
    with pytest.raises(fedloom.InputError, match="as its class declares"):
        fedloom.run(job, {"analysis.max_sums": 1000})


def test_a_job_has_rounds_or_an_analysis(job):
    with pytest.raises(fedloom.InputError, match="not both"):
        load_job(job | {"rounds": 3})
    with pytest.raises(fedloom.InputError, match="'rounds' is missing"):
        load_job({"task": "digits"})


def test_check_reads_the_data_and_writes_nothing(job, tmp_path):
    assert "at most 60 sums" in "\n".join(check_job(write_job(tmp_path, job), []))
    with pytest.raises(fedloom.InputError, match="binomial needs a target of 0 and 1"):
        list(check_job(write_job(tmp_path, job), ["task.target=visits"]))
    assert not (tmp_path / "run").exists()


def test_names_stay_text_in_the_report_and_its_tables(analyse):
    hostile = "=cmd|<script>"
    table = patients(200)
    table[hostile] = table["age"]
    run = analyse(table, LOGISTIC["analysis"], features=[hostile], target="ill")
    with (run.out / "coefficients.csv").open() as file:
        _, row = csv.DictReader(file)
    estimate = run.analysis["coefficients"][hostile]["estimate"]
    assert (row["term"], float(row["estimate"])) == (f"'{hostile}", estimate)
    assert float(row["ratio"]) == pytest.approx(np.exp(estimate))
    page = (run.out / "report.html").read_text()
    assert "<script" not in page and "Forest plot" in page

    table["arm"] = np.where(table["arm"] == "a", hostile, "b")
    run = analyse(table, KAPLAN_MEIER, categories={"arm": [hostile, "b"]})
    page = (run.out / "report.html").read_text()
    assert "<script" not in page and "Number at risk" in page and "Log-rank" in page
    assert f"\n'{hostile}," in (run.out / "survival.csv").read_text()
