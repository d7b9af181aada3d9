"""The report's figures with intervals, its curves, and sites against models."""

import csv

import pytest

import fedloom
from fedloom.report.comparison import Comparison
from fedloom.report.page import write_report
from fedloom.report.scores import site_tables
from support.federation import TABLE, write_table
from support.jobs import PLAIN, lines, merged
from support.reports import HOSTILE, Page, make_run


def rows_of(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_a_sweep_over_the_holdout_is_a_leave_one_site_out_study(tmp_path):
    (tmp_path / "rows").mkdir()
    sites = ["=a", "b", "c"]
    for name in sites:
        write_table(tmp_path / "rows" / f"{name}.csv", 80, name)
    task = {"data": str(tmp_path / "rows"), "validation": 0.3, "metrics": ["auroc"]}
    job = merged(TABLE, {"task": task, "rounds": 1, "cluster": PLAIN["cluster"], "eval": {"per_client": True}})
    study = tmp_path / "study"
    fedloom.sweep(job | {"out": study}, {"eval.holdout": sites})

    comparison = Comparison([study])
    last = [lines(record.run.folder)[-1] for record in comparison.records]
    table = site_tables(comparison)[0]
    assert table.title == "validation auroc"
    for at, site in enumerate(sites):
        assert [held_out for _, held_out in table.rows[site]] == [other == site for other in sites]
        assert float(table.rows[site][at][0]) == pytest.approx(last[at]["holdout"]["auroc"], abs=1e-3)

    scores = [row for row in rows_of(study / "scores.csv") if (row["data"], row["metric"]) == ("holdout", "auroc")]
    assert [[float(row["low"]), float(row["high"])] for row in scores] == [
        line["intervals"]["holdout"]["auroc"] for line in last
    ]
    assert {row["site"] for row in rows_of(study / "sites.csv")} == {"'=a", "b", "c"}
    assert {row["curve"] for row in rows_of(study / "curves.csv")} == {"roc", "calibration"}
    page = (study / "report.html").read_text()
    assert "holdout ROC" in page and "holdout calibration" in page and "Sites against models" in page


@pytest.mark.parametrize("odd", [None, 3, "text", [], [1], [None, "a"], {"x": 1}, [[1], [2]], [1e999, 1]], ids=str)
def test_odd_curves_and_intervals_are_left_out(tmp_path, odd):
    curves = {"test": {"a": odd, "b": {"x": odd, "y": [1, 2]}, HOSTILE: {"x": [1], "y": [1], "x_label": HOSTILE}}}
    extra = {"intervals": {"test": {"loss": odd}, "holdout": odd}}
    run = make_run(tmp_path / "run", [1], {"curves": curves | {"other": odd}}, extra)
    page = Page([run])
    assert "script" not in page.tags and "95% intervals" not in page.text
    write_report([run], tmp_path / "again.html", csv_folder=tmp_path)
    assert {row["curve"] for row in rows_of(tmp_path / "curves.csv")} >= {HOSTILE}


def test_own_models_are_tuned_on_their_validation_data_and_reported_on_their_test_data(tmp_path):
    def run(mu, personal, personal_test):
        scores = {"validation": 0.5, "personal": personal, "personal_test": personal_test}
        extra = {section: {"accuracy": value} for section, value in scores.items()}
        return make_run(tmp_path / str(mu), [1], {"rounds": 1}, extra, algorithm={"name": "ditto", "mu": mu})

    write_report([run(1, 0.6, 0.9), run(2, 0.7, 0.8)], tmp_path / "report.html", tables=[tmp_path / "table.csv"])
    [row] = rows_of(tmp_path / "table.csv")
    assert (row["setting"], row["personal_test.accuracy mean"]) == ("algorithm.mu=2", "0.8")
