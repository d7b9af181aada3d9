import csv
import io
import json
import math
import random
import shutil

import pyarrow as pa
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from pyarrow import parquet

import fedloom
from fedloom.datasets.cells import number_values
from fedloom.datasets.features import _TableReader
from fedloom.errors import InputError
from fedloom.launch.export import export
from fedloom.launch.predict import as_csv, predict
from support.jobs import PLAIN

TASK = {
    "name": "csv",
    "columns": ["kind", "x", "y"],
    "target": "y",
    "classes": ["=well", ["ill", "worse"]],
    "categories": {"kind": ["u", "v"]},
    "missing": {"x": [99]},
    "hidden": [3],
}
INPUTS = torch.tensor([[-1.5, 0, 1], [2, 1, 0], [math.nan, 0, 0]])


def job(folder, **task):
    (folder / "site.csv").write_text("u,2,ill\nv,-1,=well\nv,3,worse\nu,-2,=well\n")
    return {
        "task": TASK | {"data": folder / "site.csv"} | task,
        "rounds": 8,
        "client": {"optimizer": {"lr": 0.5}},
        "cluster": {"workers": 0},
        "out": folder / "run",
    }


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("predict")
    run = fedloom.run(job(folder))
    (folder / "site.csv").unlink()
    return run


@pytest.fixture
def score(tmp_path):
    def score(model, text, *overrides):
        (tmp_path / "new.csv").write_text(text)
        return list(csv.reader(io.StringIO(as_csv(predict(model, tmp_path / "new.csv", overrides)))))

    return score


def assert_probabilities(rows, model):
    found = torch.tensor([[float(cell) for cell in row[-2:]] for row in rows[1:]])
    torch.testing.assert_close(found, model(INPUTS).softmax(1))


def test_an_exported_model_scores_a_table_with_no_target(run, cli, tmp_path):
    export(run.out, tmp_path / "export", merge=False)
    text = (tmp_path / "export/description.json").read_text()
    assert json.loads(text)["inputs"] == ["x", "kind=u", "kind=v"]
    assert "site.csv" not in text
    (tmp_path / "new.csv").write_text('New\nX;Note;Kind\n-1,5;=1+1;v\n;;\n2;"@a\nb";U\n99;-c;?\n')
    output = cli("predict", tmp_path / "export", tmp_path / "new.csv")
    warnings, first, table = output.partition("line,X")
    rows = list(csv.reader(io.StringIO(first + table)))
    assert rows[0] == ["line", "X", "Note", "Kind", "prediction", "probability_=well", "probability_ill|worse"]
    assert [row[:4] for row in rows[1:]] == [
        ["3", "-1,5", "'=1+1", "v"],
        ["5", "2", "'@a\nb", "U"],
        ["7", "99", "'-c", "?"],
    ]
    assert [row[4] for row in rows[1:3]] == ["'=well", "ill|worse"]
    assert_probabilities(rows, run.model)
    assert "get no answer: 4" in warnings
    assert "says nothing about them: 7" in warnings


@pytest.mark.parametrize(
    ("text", "overrides"),
    [
        ("v,-1.5\nu,2\n?,?\n", []),
        ("v,-1.5,?\nu,2,other\n?,?,\n", []),
        ("1,-1.5,v\n2,2,u\n3,?,w\n", ["task.columns=[id,x,kind]", "task.missing={kind: [w]}"]),
        ("kind;x\nv;-1,500\nu;2\n?;\n", ["task.decimal=,"]),
        ("id,kind,x\na,v,-1.5\nb,u,2\nc,,\n", []),
    ],
)
def test_other_ways_to_write_the_table(run, score, text, overrides):
    assert_probabilities(score(run.out / "model.safetensors", text, *overrides), run.model)


def test_a_row_of_totals_is_refused(run, score):
    with pytest.raises(InputError, match="line 4: this row is labelled 'Total'"):
        score(run.out / "model.safetensors", "id,kind,x\na,v,-1.5\nb,u,2\nTotal,,0.5\n")


def test_a_number_is_predicted_in_its_own_unit(score, tmp_path):
    keys = job(tmp_path, classes=None, target_scale=1000)
    (tmp_path / "site.csv").write_text("u,2,2000\nv,-1,-1000\n")
    run = fedloom.run(keys | {"client": {}})
    header, *rows = score(run.out, "kind,x,line\nv,-1.5,a\nu,2,b\n,,c\n")
    assert header == ["_line", "kind", "x", "line", "_prediction"]
    assert [float(row[-1]) for row in rows] == pytest.approx(run.model(INPUTS).tolist())


def test_with_local_layers_only_a_clients_model_predicts(score, tmp_path):
    run = fedloom.run(job(tmp_path) | {"client": {"local": ["3.*"], "optimizer": {"lr": 0.5}}})
    export(run.out, tmp_path / "global", merge=False)
    for folder in (run.out, tmp_path / "global"):
        with pytest.raises(fedloom.InputError, match="--client ID"):
            score(folder, "u,2\n")
    export(run.out, tmp_path / "own", merge=False, client="site")
    assert [row[3] for row in score(tmp_path / "own", "u,2\nv,-1\n")[1:]] == ["ill|worse", "'=well"]


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        ("kind,x\nu,1\nw,1\n", [], "line 3, column 'kind': the model knows no category 'w'"),
        ("kind,x\nu,high\n", [], "line 2, column 'x': 'high' is not a number"),
        ("kind,x\n", [], "no rows"),
        ("u,1\nu\n", [], "line 2: the table has 2 columns"),
        ("u,1\n", ["task.columns=[kind,id]"], "lacks the column 'x'"),
        ("u,1\n", ["task.columns=3"], "must be a list"),
        ("u,1\n", ["task.classes=[a,b]"], "cannot change after training"),
    ],
)
def test_a_table_that_does_not_fit(run, score, text, overrides, message):
    with pytest.raises(fedloom.InputError, match=message):
        score(run.out, text, *overrides)


def test_a_model_that_does_not_fit(run, train, score, tmp_path):
    with pytest.raises(fedloom.InputError, match="is for the task csv"):
        score((other := train(PLAIN)).out, "u,1\n")
    export(run.out, folder := tmp_path / "export", merge=False)
    shutil.copy(other.out / "model.safetensors", folder)
    whole = (folder / "description.json").read_text()
    for text, message in [
        (whole, "not the model that its folder describes"),
        (whole.replace('"hidden": [', '"hidden": [10000000, 10000000,'), "not the model that its folder describes"),
        (whole[:50], "not a model's description"),
        ('{"format": 2}', "newer fedloom"),
        (whole.replace("true", "[]"), r"task\.standardize"),
    ]:
        (folder / "description.json").write_text(text)
        with pytest.raises(fedloom.InputError, match=message):
            score(folder, "u,1\n")


@pytest.mark.parametrize("layout", ["commas", "a last comma", "semicolons", "parquet"])
def test_rows_that_are_taken_at_once_are_scored_and_shown_as_one_by_one(run, tmp_path, monkeypatch, caplog, layout):
    draws = random.Random(0)
    cells = [["u", " V", "?"], ["-1.5", "2", "0.25"], ["", "=1", "-3", " a b ", '"c, d"']]
    rows = [[draws.choice(column) for column in cells] for _ in range(900)]
    rows[100:300] = [[*row[:2], " no quotes"] for row in rows[100:300]]
    rows[300], rows[500], rows[700] = ["", "", ""], ["?", "99", "no features"], ["u", "99", "a gap"]
    path = tmp_path / "new"
    if layout == "parquet":
        parquet.write_table(pa.table(list(zip(*rows[:300], strict=True)), names=["kind", "x", "note"]), path)
    else:
        rows[600] = ["kind", "x", "note"]
        between, end = {"commas": (",", "\n"), "a last comma": (",", ",\n"), "semicolons": ("; ", "\n")}[layout]
        path.write_text("".join(between.join(row) + end for row in [rows[600], *rows]))
    monkeypatch.setattr("fedloom.datasets.text.BLOCK", 1000)
    monkeypatch.setattr("fedloom.datasets.text._MAX_SAMPLE", 0)
    monkeypatch.setattr("fedloom.datasets.row_sources.MIN_BULK", 100)

    def scored(add_many):
        monkeypatch.setattr(_TableReader, "_add_many", add_many)
        caplog.clear()
        return list(predict(run.out, path)), caplog.messages

    taken = []
    add_many = _TableReader._add_many
    at_once = scored(lambda *arguments: taken.append(add_many(*arguments)) or taken[-1])
    assert sum(taken) > 100
    assert at_once == scored(lambda *_: 0)


@given(st.lists(st.text('-+=@1.e a\t\0\n\r,"', max_size=5), min_size=2, max_size=3))
@example(["a", "-1,=2"])
@example(["a", " -1"])
def test_a_cell_is_marked_as_text_if_it_begins_like_a_formula_and_is_no_number(row):
    for cell, shown in zip(row, next(csv.reader(io.StringIO(as_csv([row]), newline=""))), strict=True):
        is_formula = cell.lstrip()[:1] in tuple("=+-@") and not number_values(cell)
        assert shown == "'" * is_formula + cell
