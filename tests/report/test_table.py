"""Tables and figures, from run folders with known numbers."""

import csv
import json
from xml.etree import ElementTree

import pytest
import yaml

from fedloom.config.jobfile import load_job
from fedloom.errors import InputError
from fedloom.report.page import write_report


def make_run(folder, keys, test, validation=None, finished=True):
    """`test` has an accuracy for each round from 1 on. A round sends 1,000 bytes."""
    folder.mkdir()
    (folder / "job.yaml").write_text(yaml.safe_dump(load_job({"task": "t", "rounds": 3}, keys).job.plain()))
    lines = [
        {"round": round, "client_bytes_up": 600, "client_bytes_down": 400, "test": {"accuracy": value}}
        for round, value in enumerate(test, 1)
    ]
    lines[-1] |= {"validation": {"accuracy": validation}} if validation else {}
    lines[-1]["per_client"] = {"test": {"a.b": {"accuracy": 0.25}, "c": {"accuracy": 0.75}}}
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    if finished:
        (folder / "summary.json").write_text('{"reason": "rounds"}')
    return folder


@pytest.fixture
def runs(tmp_path):
    """Rate 0.1 is the best on validation data, and 0.2 on test data. Rate 0.3 has an unfinished seed."""
    lr = "client.optimizer.lr"
    found = [
        ({lr: 0.1, "seed": 0}, [0.3, 0.7, 0.6], 0.8),
        ({lr: 0.1, "seed": 1}, [0.3, 0.4, 0.8], 0.6),
        ({lr: 0.2, "seed": 0}, [0.9, 0.9, 0.9], 0.5),
        ({lr: 0.2, "seed": 1}, [0.9, 0.9, 0.9], 0.6),
        ({lr: 0.3, "seed": 0}, [0.1, 0.1, 0.1], 0.99),
        ({lr: 0.3, "seed": 1}, [0.1], 0.99, False),
        ({lr: 0.1, "seed": 0, "algorithm": "fedprox"}, [0.1, 0.2, 0.7], 0.1),
        ({lr: 0.1, "seed": 1, "algorithm": "fedprox"}, [0.1, 0.2, 0.3], 0.1),
    ]
    return [make_run(tmp_path / f"run{at}", *run) for at, run in enumerate(found)]


@pytest.fixture
def table(tmp_path):
    def table(runs, suffix=".md", **asked):
        write_report(runs, tmp_path / "report.html", asked, tables=[tmp_path / f"table{suffix}"])
        return (tmp_path / f"table{suffix}").read_text().splitlines()

    return table


def test_a_method_gets_its_best_setting_on_validation_data_and_its_costs_to_a_target(runs, table, tmp_path):
    assert table(runs, metrics=["test.accuracy", "best.test.accuracy"], target="test.accuracy=0.7") == [
        "| Method | Setting | Seeds | test.accuracy | best.test.accuracy | rounds to target | bytes to target |",
        "|---|---|---|---|---|---|---|",
        "| fedavg | client.optimizer.lr=0.1 | 2 | 0.700 ± 0.141 | 0.750 ± 0.071 | 2.5 ± 0.7 | 2,500 ± 707 |",
        "| fedprox | client.optimizer.lr=0.1 | 2 | 0.500 ± 0.283 | 0.500 ± 0.283 | 3.0 (1 of 2) | 3,000 (1 of 2) |",
        "",
        "Settings were picked by the highest mean validation.accuracy.",
    ]
    page = (tmp_path / "report.html").read_text()
    assert "0.700 ± 0.141" in page and "0.900 ± 0.000" in page.partition("All settings")[2]
    first = next(csv.DictReader(table(runs, ".csv", metrics=["test.accuracy"])))
    assert [float(first[f"test.accuracy {part}"]) for part in ("mean", "deviation", "n")] == pytest.approx(
        [0.7, 0.02**0.5, 2]
    )


def test_the_user_may_pick_otherwise_and_is_told_of_test_data(runs, table):
    lines = table(runs, select="rounds_to_target", target="test.accuracy>=0.7")
    assert "lr=0.2" in lines[2] and "measured on the test data" in lines[-1]
    assert "| fedavg | client.optimizer.lr=0.3 | 1 of 2 | 0.100 | 0.990 |" in table(runs, select="none")
    assert len(table(runs, tune=["algorithm", "client.optimizer.lr"])) == 5
    assert "| 1.0 ± 0.0 |" in table(runs, target="test.accuracy<=0.35")[2]
    columns = {"Worst": "test.worst.accuracy", "A": ["personal.accuracy", "per_client.test.a.b.accuracy"]}
    assert table(runs, metrics=columns, digits=2)[2].endswith("| 0.25 ± 0.00 | 0.25 ± 0.00 |")


def test_a_difference_is_taken_seed_by_seed(runs, table):
    lines = table(runs[::-1], metrics=["test.accuracy"], against="fedavg")
    assert lines[0].endswith("| test.accuracy, less fedavg |") and lines[2].endswith("| -0.200 ± 0.424 |")
    with pytest.raises(InputError, match="Did you mean 'fedavg'"):
        table(runs, against="fedav")


def test_with_no_validation_data_nothing_is_picked(table, tmp_path):
    runs = [make_run(tmp_path / f"run{lr}", {"client.optimizer.lr": lr}, [lr]) for lr in (0.1, 0.2)]
    assert len(lines := table(runs)) == 6 and "none is picked" in lines[-1]


def test_text_stays_text(table, tmp_path):
    names = ["=1+1", "-2", " @x", "[a]_{b}$\\input&%|\n<i>"]
    runs = [make_run(tmp_path / f"run{at}", {"algorithm": name}, [-0.5]) for at, name in enumerate(names)]
    write_report(runs, tmp_path / "report.html", csv=tmp_path / "runs.csv", figure=tmp_path / "curves.svg")
    with (tmp_path / "runs.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["algorithm.name"] for row in rows] == ["'=1+1", "'-2", "' @x", names[3]]
    assert {row["test.accuracy"] for row in rows} == {"-0.5"}
    assert table(runs, ".csv")[1].startswith("'=1+1,")
    latex = r"{[}a]\_\{b\}\$\textbackslash{}input\&\%\textbar{} \textless{}i\textgreater{} & 1 & -0.500 \\"
    assert table(runs, ".tex")[-3] == latex
    assert table(runs)[-1] == r"| \[a]_{b}$\\input&%\| \<i> | 1 | -0.500 |"
    assert "<i>" not in (tmp_path / "report.html").read_text().partition('id="table"')[2].partition("</section>")[0]
    assert "[a]_{b}$\\input&%|" in "".join(ElementTree.parse(tmp_path / "curves.svg").getroot().itertext())


def test_a_figure_has_the_picked_settings_and_is_the_same_each_time(runs, tmp_path):
    def figure(name, by="round"):
        write_report(runs, tmp_path / "report.html", {"metrics": ["test.accuracy"]}, figure=tmp_path / name, by=by)
        return (tmp_path / name).read_bytes()

    assert figure("a.pdf") == figure("b.pdf") and figure("a.pdf").startswith(b"%PDF")
    words = {text.strip() for text in ElementTree.fromstring(figure("a.svg", "bytes")).itertext()}
    assert {"fedavg", "fedprox", "test.accuracy", "kB up and down"} <= words and "0.9" not in words


def test_a_wrong_name_is_refused_and_nothing_is_written(runs, tmp_path):
    for asked, files, message in [
        ({"metrics": ["test.acuracy"]}, {}, "Did you mean 'test.accuracy'"),
        ({"select": "loss"}, {}, "no run has the metric 'loss'"),
        ({"target": "test.loss=1"}, {}, "no run has a curve"),
        ({"target": "0.9"}, {}, "a metric and a number"),
        ({"tune": ["client.optimiser.lr"]}, {}, "no run has the key"),
        ({}, {"csv": runs[0] / "job.yaml"}, "ends in .csv"),
        ({}, {"figure": tmp_path / "a.png"}, "ends in .pdf or .svg"),
        ({"metrics": ["test.worst.accuracy"]}, {"figure": tmp_path / "a.svg"}, "has a curve"),
    ]:
        with pytest.raises(InputError, match=message):
            write_report(runs, tmp_path / "report.html", asked, **files)
    assert sorted(tmp_path.iterdir()) == runs


def test_simulated_time_is_an_axis_and_a_cost_only_if_all_runs_have_it(runs, table, tmp_path):
    path = runs[0] / "metrics.jsonl"
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    path.write_text("".join(json.dumps(line | {"simulated_seconds": 400 * line["round"]}) + "\n" for line in lines))
    assert table(runs[:1], target="test.accuracy=0.7")[2].endswith("| 2.0 | 2,000 | 800.0 |")
    assert "simulated minutes" in (tmp_path / "report.html").read_text()
    with pytest.raises(InputError, match="not all of these do"):
        write_report(runs, tmp_path / "report.html", figure=tmp_path / "a.svg", by="simulated")


def test_picking_local_by_its_personal_score_gets_a_note(tmp_path):
    runs = [make_run(tmp_path / str(lr), {"algorithm": "local", "client.optimizer.lr": lr}, [lr]) for lr in (0.1, 0.2)]
    for run in runs:
        (path := run / "metrics.jsonl").write_text(path.read_text().replace('"test"', '"personal"'))
    write_report(runs, tmp_path / "report.html")
    assert "local measures that on the test data" in (tmp_path / "report.html").read_text()
