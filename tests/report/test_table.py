"""Tables and figures, from run folders with known numbers."""

import csv
import json
import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
import yaml

from fedloom.config.jobfile import load_job
from fedloom.errors import InputError
from fedloom.launch.cli import app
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
        "| fedavg | client.optimizer.lr=0.1 | 2 | **0.700 ± 0.141** | **0.750 ± 0.071** | **2.5 ± 0.7** "
        "| **2,500 ± 707** |",
        "| fedprox | client.optimizer.lr=0.1 | 2 | 0.500 ± 0.283 | 0.500 ± 0.283 | 3.0 (1 of 2) | 3,000 (1 of 2) |",
        "",
        "Bold marks a column's best mean among those that lack no seed.",
        "Settings were picked by the highest mean validation.accuracy.",
    ]
    page = (tmp_path / "report.html").read_text()
    assert "<b>0.700 ± 0.141</b>" in page and "0.900 ± 0.000" in page.partition("All settings")[2]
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
    assert len(lines := table(runs, bold=False)) == 6 and "none is picked" in lines[-1]


def test_text_stays_text(table, tmp_path):
    names = ["=1+1", "-2", " @x", "[a]_{b}$\\input&%|\n<i>"]
    runs = [make_run(tmp_path / f"run{at}", {"algorithm": name}, [-0.5]) for at, name in enumerate(names)]
    write_report(runs, tmp_path / "report.html", csv=tmp_path / "runs.csv", figure=tmp_path / "curves.svg")
    with (tmp_path / "runs.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["algorithm.name"] for row in rows] == ["'=1+1", "'-2", "' @x", names[3]]
    assert {row["test.accuracy"] for row in rows} == {"-0.5"}
    assert table(runs, ".csv")[1].startswith("'=1+1,")
    latex = r"{[}a]\_\{b\}\$\textbackslash{}input\&\%\textbar{} \textless{}i\textgreater{} & 1 & $-$0.500 \\"
    assert table(runs, ".tex")[-3] == latex
    assert table(runs)[-1] == r"| \[a]\_{b}\$\\input\&%\| \<i> | 1 | -0.500 |"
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
        ({"pivot": ["client.optimizer.rl"]}, {}, "Did you mean 'client.optimizer.lr'"),
        ({"pivot": ["seed"]}, {}, "do not differ in the key 'seed'"),
        ({"units": {"test.accuracy": "percent"}}, {}, "should be '%', 'B'"),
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


ALPHA = "task.partition.alpha"
PAPER = {
    "metrics": ["test.accuracy"],
    "pivot": ALPHA,
    "names": {
        "fedavg": "FedAvg",
        ALPHA: "α",
        f"{ALPHA}=100": "IID",
        "client.optimizer.lr": "η",
        "test.accuracy": "Top-1",
    },
    "units": {"test.accuracy": "%"},
}


@pytest.fixture
def grid(tmp_path):
    """fedavg's best rate depends on alpha. scaffold has no run at one alpha. Seed 1 scores 0.02 more than seed 0."""
    found = [
        ("fedavg", 1, 0.1, 0.50, 0.9),
        ("fedavg", 1, 0.2, 0.99, 0.1),
        ("fedavg", 100, 0.1, 0.99, 0.1),
        ("fedavg", 100, 0.2, 0.80, 0.9),
        ("fedprox", 1, 0.1, 0.60, 0.5),
        ("fedprox", 100, 0.1, 0.70, 0.5),
        ("scaffold", 100, 0.1, 0.8001, 0.5),
    ]
    runs = []
    for algorithm, alpha, lr, test, validation in found:
        for seed in (0, 1):
            keys = {"algorithm": algorithm, ALPHA: alpha, "client.optimizer.lr": lr, "seed": seed}
            runs.append(make_run(tmp_path / f"run{len(runs)}", keys, [0.1, 0.4, test + 0.02 * seed], validation))
    return runs


def test_a_pivot_has_names_percent_and_each_columns_best_in_bold(grid, table):
    assert table(grid, **PAPER)[:5] == [
        "| Method | Setting | Seeds | Top-1 (%), α=1 | Top-1 (%), IID |",
        "|---|---|---|---|---|",
        "| FedAvg | η=0.1 / 0.2 | 2 | 51.0 ± 1.4 | **81.0 ± 1.4** |",
        "| fedprox | η=0.1 | 2 | **61.0 ± 1.4** | 71.0 ± 1.4 |",
        "| scaffold | η=0.1 | 2 | – | **81.0 ± 1.4** |",
    ]
    assert table(grid, **PAPER, digits=2)[2].endswith("| 51.00 ± 1.41 | 81.00 ± 1.41 |")
    assert table(grid, **PAPER, select="none")[2:4] == [
        "| FedAvg | η=0.1 | 2 | 51.0 ± 1.4 | **100.0 ± 1.4** |",
        "| FedAvg | η=0.2 | 2 | **100.0 ± 1.4** | 81.0 ± 1.4 |",
    ]
    first = next(csv.DictReader(table(grid, ".csv", **PAPER)))
    assert (first["method"], first["pivot"], first["test.accuracy mean"]) == ("fedavg", f"{ALPHA}=1", "0.51")


@pytest.mark.parametrize("rival", ["fedavg", "FedAvg"])
def test_under_a_pivot_a_difference_is_taken_within_each_value(grid, table, rival):
    head, _, _, fedprox, *_ = table(grid, **PAPER, against=rival)
    assert head.endswith("| Top-1, less FedAvg (%), IID |") and fedprox.endswith("| 10.0 ± 0.0 | -10.0 ± 0.0 |")


def test_a_pivots_key_is_not_tuned(runs, table):
    lines = table(runs, metrics=["test.accuracy"], pivot="client.optimizer.lr", bold=False)
    assert lines[2] == "| fedavg | 2 / 2 / 1 of 2 | 0.700 ± 0.141 | 0.900 ± 0.000 | 0.100 |"


def test_bold_follows_a_metrics_direction_and_large_counts_of_bytes_get_a_unit(table, tmp_path):
    runs = [make_run(tmp_path / name, {"algorithm": name}, [0.5]) for name in "ab"]
    for size, run in enumerate(runs, 1):
        line = {"round": 1, "bytes_up": size * 4_200_000, "epsilon": size, "test": {"loss": size, "drift": size}}
        (run / "metrics.jsonl").write_text(json.dumps(line) + "\n")
    assert table(runs, metrics=["test.loss", "epsilon", "test.drift", "bytes"])[:4:2] == [
        "| Method | Seeds | test.loss | epsilon | test.drift | bytes (MB) |",
        "| a | 1 | **1.000** | **1.000** | 1.000 | **4.2** |",
    ]
    assert table(runs, metrics=["bytes"], units={"bytes": "kB"})[3] == "| b | 1 | 8,400 |"


def test_no_backdoors_success_is_the_best(table, tmp_path):
    runs = [make_run(tmp_path / name, {"algorithm": name}, [0.5]) for name in "ab"]
    for success, run in enumerate(runs):
        line = {"round": 1, "tests": {"backdoor": {"accuracy": success}, "other": {"accuracy": success}}}
        (run / "metrics.jsonl").write_text(json.dumps(line) + "\n")
    assert table(runs)[3] == "| b | 1 | 1.000 | **1.000** |"


def test_methods_with_one_name_stay_apart_and_an_unused_name_is_told(runs, table, caplog):
    lines = table(runs, names={"fedavg": "Ours", "fedprox": "Ours", "fedprx": "Typo"})
    assert sum(line.startswith("| Ours |") for line in lines) == 2
    assert "names: the table has no 'fedprx'. Did you mean 'fedprox'" in caplog.text


def test_the_command_takes_the_options_for_a_paper(grid, tmp_path):
    def report(*options):
        files = ["--out", tmp_path / "report.html", "--table", tmp_path / "table.md"]
        app(["report", *map(str, grid + files), "--metric", "test.accuracy", *options], standalone_mode=False)
        return (tmp_path / "table.md").read_text()

    text = report("--pivot", ALPHA, "--name", "fedprox=Prox, μ=1", "--unit", "test.accuracy=%", "--no-bold")
    assert "| Prox, μ=1 | client.optimizer.lr=0.1 | 2 | 61.0 ± 1.4 | 71.0 ± 1.4 |" in text
    assert "**" in report()
    with pytest.raises(InputError, match="as in --name fedavg=FedAvg"):
        report("--name", "FedAvg")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex and booktabs")
def test_the_latex_compiles_and_odd_text_is_printed_and_not_run(grid, table, tmp_path):
    odd = [
        r"\trap ^^5ctrap }\trap{ % \trap",
        '[1ex] *a_b^c $x$ & #1 ~ <|> "q" `r\' !` a--b \r\n\\trap \x00\u202e',
        "(é ü ß) ±≤≥≈∞↑↓×° αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ",
    ]
    names = dict(zip(["fedavg", "fedprox", "scaffold"], odd, strict=True)) | {ALPHA: odd[0], "test.accuracy": odd[1]}
    tables = [table(grid, ".tex", **PAPER | more) for more in ({"against": "fedavg"}, {"names": names})]
    tables.append(table(grid, ".tex", names=names, target="test.accuracy=0.7"))
    preamble = r"\documentclass{article}\usepackage{booktabs}\def\trap{\errmessage{ran}}\tracinglostchars=3"
    shown = r"\showboxdepth=99 \showboxbreadth=9999 \tracingoutput=1"
    lines = [preamble, shown, r"\begin{document}", *(line for one in tables for line in [*one, ""]), r"\end{document}"]
    (tmp_path / "paper.tex").write_text("\n".join(lines))
    command = ["pdflatex", "-no-shell-escape", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace", check=False)
    assert done.returncode == 0, done.stdout
    # The log lists each letter on the page after its font. The backslash is the letter n of the symbols' font.
    letters = re.findall(r"(?m)^\.+\\\w+/(\w+/\w+)/\S+ (\S)$", (tmp_path / "paper.log").read_text(errors="replace"))
    printed = "".join(letter for _, letter in letters)
    assert "ntrap^^5ctrap" in printed and "[1ex]*ab^c$x$&#1" in printed and "a--b" in printed
    assert "".join(letter for font, letter in letters if font == "cmr/bx").startswith("81.01.461.01.481.01.4")


def test_curves_differ_by_more_than_colour_and_the_figure_says_what_its_band_is(grid, tmp_path):
    def figure(runs, asked):
        write_report(runs, tmp_path / "report.html", asked, figure=tmp_path / "curves.svg")
        root = ElementTree.parse(tmp_path / "curves.svg").getroot()
        return root, {text.strip() for text in root.itertext()}

    root, words = figure(grid, PAPER)
    assert {"FedAvg", "α=1", "IID", "Top-1 (%)", "80", "Line: mean of 2 seeds. Band: lowest to highest."} <= words
    samples = root.findall(".//*[@id='legend_1']/*/{*}path/..")
    dashes = {re.sub("stroke: #\\w+", "", sample.find("{*}path").get("style")) for sample in samples}
    marks = {mark.get("d") for mark in root.findall(".//*[@id='axes_2']/*/{*}defs/{*}path") if "z" in mark.get("d")}
    assert len(samples) == len(dashes) == 3 and len(marks) >= 3
    assert not any("Band" in word for word in figure(grid[::2], PAPER)[1])

    legend = (tmp_path / "report.html").read_text().partition('class="legend"')[2].partition("</ul>")[0]
    looks = re.findall(r'(dash\d).*?class="mark" d="(.*?)"', legend, re.DOTALL)
    assert len(looks) == len({mark for _, mark in looks}) == 7 and len({dash for dash, _ in looks}) == 5
