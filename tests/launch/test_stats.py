"""`fedloom stats` on a local job."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from fedloom.errors import InputError
from fedloom.launch.stats import local_stats
from fedloom.report.stats import write_stats
from fedloom.stats.rows import Outline, rows_of
from support.jobs import write_job
from support.pages import ROOT

TABLE = {"name": "csv", "data": "data", "features": ["smoker", "age"], "target": "ill"}
CLASSES = {"classes": ["no", ["mild", "Severe"]], "categories": {"smoker": ["never", "now"]}}


def stats_of(folder, task, files=(), **changes):
    for name, text in dict(files).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    found = local_stats(write_job(folder, {"task": task, "rounds": 1}, **changes), [])
    write_stats(found, folder / "stats.html")
    return found


@pytest.mark.parametrize("validation", [0, 0.5])
def test_two_small_tables(tmp_path, validation):
    files = {
        "data/a.csv": "age,smoker,ill\n20,never,no\n40,now,mild\n?,?,severe\n",
        "data/b.csv": "ill,age,smoker\nno,40,now\nno,60,now\n",
    }
    found = stats_of(tmp_path, TABLE | CLASSES | {"validation": validation}, files)
    a, b = found["clients"].values()
    assert [(one["clients"], one["examples"]) for one in (a, b, found["pooled"])] == [(1, 3), (1, 2), (2, 5)]
    assert a["classes"] == {"counts": {"no": 1, "mild | Severe": 2}, "withheld": 0}
    assert found["pooled"]["classes"]["counts"] == {"no": 3, "mild | Severe": 2}
    assert found["pooled"]["columns"] == {
        "age": {
            "gaps": 1,
            "gaps_withheld": 0,
            "mean": 40,
            "deviation": pytest.approx(200**0.5),
            "mean_withheld": 0,
            "histogram": {"edges": [16, 24, 32, 40, 48, 56, 64], "counts": [0, 1, 0, 0, 2, 0, 1, 0], "withheld": 0},
        },
        "smoker": {"gaps": 1, "gaps_withheld": 0, "categories": {"counts": {"never": 1, "now": 3}, "withheld": 0}},
    }
    age = b["columns"]["age"]
    assert (age["mean"], age["deviation"], age["histogram"]["counts"]) == (50, 10, [0, 0, 0, 0, 1, 0, 1, 0])


def test_a_target_that_is_a_number_is_a_column_and_each_worker_brings_its_files(tmp_path):
    files = {"0/a.csv": "age,smoker,ill\n?,0,1.5\n?,1,2.5\n", "1/b.csv": "age,smoker,ill\n?,0,5\n"}
    task, cluster = TABLE | {"data": "{worker}"}, {"workers": 2}
    pooled = stats_of(tmp_path, task, files, cluster=cluster)["pooled"]
    assert (pooled["clients"], pooled["classes"], pooled["columns"]["ill"]["mean"]) == (2, None, 3)
    assert [pooled["columns"]["age"][key] for key in ("gaps", "mean", "mean_withheld")] == [3, None, 0]
    with pytest.raises(InputError, match="two workers have a client 'a'"):
        stats_of(tmp_path, task, {"1/a.csv": "age,smoker,ill\n?,0,6\n"}, cluster=cluster)


def test_of_many_clients_the_largest_are_shown(tmp_path):
    rows = [f"{row},0,{row % 2},c{min(row % 2100, 1999)}" for row in range(2200)]
    task = TABLE | {"classes": [0, 1], "partition": {"name": "column", "column": "who"}}
    found = stats_of(tmp_path, task, {"data/all.csv": "\n".join(["age,smoker,ill,who", *rows])})
    assert len(found["clients"]) == 20 and found["clients"]["c1999"]["examples"] == 101
    assert (found["other_clients"]["clients"], found["other_clients"]["examples"]) == (1980, 2200 - 101 - 19 * 2)
    assert found["client_sizes"] == {"smallest": 1, "median": 1, "largest": 101}
    assert found["pooled"]["columns"]["age"]["mean"] == pytest.approx(1099.5)
    assert len(json.dumps(found)) < 20_000 and (tmp_path / "stats.html").stat().st_size < 60_000


def test_pictures_are_counted_and_not_decoded(tmp_path):
    names = ("x/cat/1", "x/cat/2", "x/dog/1", "y/dog/1", "z/cat/1")
    files = {f"train/{name}.png": f"no picture, but {name}" for name in names}
    task = {"name": "image-folder", "data": ".", "classes": ["cat", "dog"], "validation": 0.5, "holdout": ["z"]}
    found = stats_of(tmp_path, task, files)
    assert {client: own["classes"]["counts"] for client, own in found["clients"].items()} == {
        "x": {"cat": 2, "dog": 1},
        "y": {"cat": 0, "dog": 1},
    }


class Relabelled(TensorDataset):
    def __getitem__(self, row):
        raise AssertionError("an example was read")


X, Y = torch.zeros(3), torch.tensor([2, 0, 1])


@pytest.mark.parametrize(
    ("dataset", "labels"),
    [
        (Subset(ConcatDataset([TensorDataset(X, Y), [(0, 7), (0, Y[0])]]), [1, 3, 4]), [0, 7, 2]),
        (Subset(TensorDataset(X, Y), []), []),
        (TensorDataset(X, Y.float()), None),
        (TensorDataset(X, Y[:, None].expand(3, 2)), None),
        (TensorDataset(X, Y * 1000), None),
        (TensorDataset(X, -Y), None),
        (Relabelled(X, Y), None),
        ([{"input_ids": [1, 2], "labels": 1}], None),
    ],
)
def test_the_labels_of_ones_own_data_set(dataset, labels):
    found = rows_of(dataset, Outline()).labels
    assert (found if found is None else found.tolist()) == labels


def test_the_four_hospitals_agree_with_numpy(real_data):
    folder = real_data / "heart-disease"
    found = local_stats(ROOT / "examples" / "heart-disease.yaml", [f"task.data={folder}"])
    tables = {path.stem: np.genfromtxt(path, delimiter=",") for path in folder.glob("*.data")}
    assert {name: len(table) for name, table in tables.items()} == {
        name: own["examples"] for name, own in found["clients"].items()
    }
    names = [
        "age",
        "sex",
        "cp",
        "trestbps",
        "chol",
        "fbs",
        "restecg",
        "thalach",
        "exang",
        "oldpeak",
        "slope",
        "ca",
        "thal",
    ]
    for client, table in (tables | {"": np.concatenate(list(tables.values()))}).items():
        figures = found["clients"].get(client, found["pooled"])
        assert list(figures["classes"]["counts"].values()) == [sum(table[:, -1] == 0), sum(table[:, -1] > 0)]
        for name, cells in zip(names, table.T, strict=False):
            column, values = figures["columns"][name], cells[~np.isnan(cells)]
            values = values[values != 0] if name in ("chol", "trestbps") else values
            assert column["gaps"] == len(cells) - len(values)
            if "categories" in column:
                counts = column["categories"]["counts"]
                assert counts == {value: sum(values == int(value)) for value in counts}
            elif len(values):
                assert (column["mean"], column["deviation"]) == pytest.approx((values.mean(), values.std()))
                edges = [-np.inf, *column["histogram"]["edges"], np.inf]
                assert column["histogram"]["counts"] == np.histogram(values, edges)[0].tolist()


def test_the_page_keeps_names_as_text(tmp_path):
    task = TABLE | {"features": ["<b>"], "classes": ["<i>", "x"], "categories": {"<b>": ['"><script>']}}
    stats_of(tmp_path, task, {"data/<u>\u202e.csv": '<b>,ill\n"""><script>",<i>\n'})
    page = (tmp_path / "stats.html").read_text()
    assert not any(text in page for text in ("<b>", "<i>", "<u>", "<script", "\u202e"))
    assert all(text in page for text in ("&lt;b&gt;", "&lt;i&gt;", "&lt;u&gt;", "&lt;script&gt;: 1 example"))


CHATTY = """
import fedloom

class Chatty(fedloom.Task):
    def model(self):
        raise AssertionError("no model is needed")

    def clients(self):
        print("loading")
        return {1: ["a", "b"], 2: []}
"""


def test_the_command_prints_only_json_and_leaves_the_run_alone(tmp_path):
    (tmp_path / "task.py").write_text(CHATTY)
    job = write_job(tmp_path, {"task": "absent", "rounds": 1})
    command = [sys.executable, "-m", "fedloom", "stats", job, "task.name=task.py:Chatty"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["pooled"] == {"clients": 2, "examples": 2, "classes": None, "columns": {}}
    assert "classes are not counted" in done.stderr and "Chatty" in (tmp_path / "stats.html").read_text()
    assert not (tmp_path / "run").exists()
