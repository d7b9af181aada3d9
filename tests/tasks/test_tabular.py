import math
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pandas as pd
import pytest
import torch
import yaml

from fedloom.datasets import mapped
from fedloom.datasets.features import Schema
from fedloom.datasets.partition import Partition
from fedloom.errors import InputError
from fedloom.tasks.models import Standardize
from fedloom.tasks.tabular import Csv

TABLE = "site,kind,a,y\nn,u,1,0.5\ns,v,0,1.5\nn,?,3,2.5\n"


def targets(clients):
    return {name: data.tensors[1].tolist() for name, data in clients.items()}


@pytest.mark.parametrize("cached_from", [0, mapped.MIN_BYTES])
def test_a_client_column_and_a_numeric_target(tmp_path, monkeypatch, cached_from):
    monkeypatch.setattr(mapped, "MIN_BYTES", cached_from)
    (path := tmp_path / "all.csv").write_text(TABLE)
    by_site = Partition(name="column", column="site")
    keys = {"categories": {"kind": ["u", "v"]}, "missing": {"a": [0]}}
    task = Csv(path, "y", ["kind", "a"], partition=by_site, test=path, hidden=[4], **keys)
    assert targets(task.clients()) == {"n": [0.5, 2.5], "s": [1.5]}
    x, y = task.test_data()["all"].tensors
    np.testing.assert_array_equal(x, [[1, 1, 0], [math.nan, 0, 1], [3, 0, 0]])
    assert task.model()(x).shape == y.shape
    assert task.loss(y + 2, y) == 4
    assert task.metrics()["mae"](y + 2, y, None) == 2


@pytest.mark.parametrize("standardize", [True, False])
def test_a_public_scale_takes_the_place_of_a_columns_sums(tmp_path, standardize):
    (path := tmp_path / "all.csv").write_text("kind,a,b,y\nu,65,1,0\nv,,3,0\n")
    keys = {"categories": {"kind": ["u", "v"]}, "scale": {"a": [55, 5]}, "standardize": standardize}
    task = Csv(path, "y", ["kind", "a", "b"], **keys)
    first = task.model()[0]
    b = [-1, 1] if standardize else [1, 3]
    assert first(task.clients()["all"].tensors[0]).tolist() == [[b[0], 2, 1, 0], [b[1], 0, 0, 1]]
    assert [tuple(sums.shape) for sums in first.buffers()] == [(3, 1)] * standardize


@pytest.mark.parametrize(
    ("scale", "cause"),
    [
        ({"b": [0, 1]}, "not among"),
        ({"a": [0, 0]}, "above 0"),
        ({"a": [0, 1e-60]}, "overflow"),
        ({"a": [-1e60, 1]}, "overflow"),
        ({"kind": [0, 1]}, "has categories"),
    ],
)
def test_a_scale_that_cannot_be_used_is_refused(scale, cause):
    with pytest.raises(InputError, match=f"task.scale: .*{cause}"):
        Csv([], "y", ["kind", "a"], categories={"kind": ["u", "v"]}, scale=scale)


def test_a_file_for_each_site_with_held_out_rows(tmp_path):
    paths = [tmp_path / site / "train.csv" for site in "ab"]
    for path, size in zip(paths, (10, 1), strict=True):
        path.parent.mkdir()
        path.write_text("x,y\n" + "".join(f"0,{row}\n" for row in range(size)))
    task = Csv(paths, "y", ["x"], validation=0.7)
    kept, held = targets(task.clients()), task.validation_data("a/train").tensors[1].tolist()
    assert (len(held), sorted(kept["a/train"] + held)) == (7, list(range(10)))
    assert (kept["b/train"], task.validation_data("b/train")) == ([0], None)
    assert list(Csv(paths[0].parent, "y", ["x"]).clients()) == ["train"]


def test_a_folder_leaves_out_the_test_file_and_names_what_it_does_not_read(tmp_path, caplog):
    for name in ("north.csv", "north.xlsx", "test.csv", "west.txt", "README.txt"):
        (tmp_path / name).write_text("x,y\n1,2\n")
    pd.DataFrame({"x": [1], "y": [3]}).to_parquet(tmp_path / "east.parquet")
    pd.DataFrame({"column": ["x"], "meaning": ["age"]}).to_excel(tmp_path / "codes.xlsx")
    with ZipFile(tmp_path / "south.zip", "w") as archive:
        archive.writestr("export/rows.csv", "x,y\n1,4\n")
    (tmp_path / "older").mkdir()
    task = Csv(tmp_path, "y", ["x"], test=tmp_path / "test.csv")
    assert (targets(task.clients()), list(task.test_data())) == ({"east": [3], "north": [2], "south": [4]}, ["test"])
    (warning,) = caplog.messages
    assert warning.startswith(f"{tmp_path / 'codes.xlsx'} and 3 more: not read.")


def test_a_gap_that_names_a_client_is_reported(tmp_path, caplog):
    (path := tmp_path / "all.csv").write_text("x,y,site\n1,1,North\n1,2,NA\n")
    assert list(Csv(path, "y", ["x"], partition=Partition(name="column", column="site")).clients()) == ["NA", "North"]
    assert "whose client is 'NA'" in caplog.text


def test_clients_that_differ_only_in_case_are_reported(tmp_path, caplog):
    (path := tmp_path / "all.csv").write_text("x,y,site\n1,1,North\n1,2,north\n1,3,South\n")
    clients = Csv(path, "y", ["x"], partition=Partition(name="column", column="site")).clients()
    assert targets(clients) == {"North": [1], "South": [3], "north": [2]}
    assert caplog.messages == [
        "the clients 'North' and 'north' differ only in case or spaces. Spell them alike to make one."
    ]


@pytest.mark.parametrize("values", [["a", "A"], ["250.1", "250.10"], ["01", "1"], ["NO", "0"]])
def test_values_that_the_job_lists_apart_are_distinct(tmp_path, values):
    (path := tmp_path / "a.csv").write_text("b,y\n{1},{0}\n{0},{1}\nX,x\n".format(*values))
    x, y = Csv(path, "y", ["b"], [*values, "x"], {"b": [*values, "x"]}).clients()["a"].tensors
    assert (x.argmax(1).tolist(), y.tolist()) == ([1, 0, 2], [0, 1, 2])


def test_clients_in_another_code_page(tmp_path, caplog):
    (path := tmp_path / "a.csv").write_bytes("x;y;city\n1;0;Łódź\n3;1;Gdańsk\n".encode("cp1250"))
    keys = {"partition": Partition(name="column", column="city")}
    assert list(Csv(path, "y", ["x"], encoding="cp1250", **keys).clients()) == ["Gdańsk", "Łódź"]
    assert not caplog.messages
    with caplog.at_level("INFO", "fedloom"):
        Csv(path, "y", ["x"], **keys).clients()
    (message,) = caplog.messages
    assert "a.csv, line 2: " in message and "task.encoding" in message


def test_warnings_come_again_from_the_cache(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(mapped, "MIN_BYTES", 0)
    (path := tmp_path / "a.csv").write_text("id,x,y\na,1,2\nb,3,4\nMax,4,6\n")
    Csv(path, "y", ["x"]).clients()
    monkeypatch.delattr(Schema, "read")
    assert targets(Csv(path, "y", ["x"]).clients()) == {"a": [2, 4, 6]}
    first, again = caplog.messages
    assert first == again and first.startswith(f"{path}, line 4: this row is labelled like a summary")


def test_a_large_target_is_learnt_with_its_scale_and_warns_without(train, tmp_path, caplog):
    rows = [f"{area},{area % 5},{3000 * area + 9000 * (area % 5)}" for area in range(40, 160)]
    (path := tmp_path / "houses.csv").write_text("\n".join(["area,rooms,price", *rows]))
    Csv(path, "price", ["area", "rooms"]).clients()
    assert caplog.messages == ["the target is about 3e+05, which trains badly. Set task.target_scale near that."]
    task = {"name": "csv", "data": path, "test": path, "target": "price", "features": ["area", "rooms"], "hidden": [16]}
    job = {
        "task": task | {"target_scale": "3e+05"},
        "rounds": 60,
        "client": {"batch_size": 8},
        "cluster": {"workers": 0},
    }
    assert 1 < train(job).history[-1]["test"]["mae"] < 30_000  # the best constant has 90,000


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"classes": [0, 1], "target_scale": 10}, "is for a target that is a number"),
        ({"features": None}, r"task\.features must list"),
        ({"features": ["a", "Y"]}, "has the target"),
        ({"categories": {"aa": [1]}}, "Did you mean 'a'"),
        ({"columns": ["a", "b"]}, "'y' is not among"),
        ({"classes": [1, [2, "1.0"]]}, "twice"),
        ({"partition": Partition(name="column")}, r"task\.partition\.column"),
    ],
)
def test_keys_that_do_not_fit(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        Csv(tmp_path, "y", **{"features": ["a"]} | keys)


def test_averaged_sums_standardise_like_the_pooled_data():
    torch.manual_seed(0)
    sites = [torch.randn(50, 4) * 3 + 1000, torch.randn(50, 4) + 990]
    sites[0][::2, 0] = math.nan
    for site in sites:
        site[:, 1], site[:, 2] = 0.1, math.nan
    layers = [Standardize(3) for _ in sites]
    for layer, site in zip(layers, sites, strict=True):
        assert all(layer(batch).isfinite().all() for batch in site.split(7))
    merged = Standardize(3).eval()
    pooled = torch.cat(sites)
    assert not merged(pooled)[:, :3].any()
    merged.sums = (layers[0].sums + layers[1].sums) / 2
    first = pooled[:, 0].double().numpy()
    scaled = merged(pooled)
    np.testing.assert_allclose(scaled[:, 0], np.nan_to_num((first - np.nanmean(first)) / np.nanstd(first)), atol=1e-5)
    assert not scaled[:, 1:3].any()
    assert torch.equal(scaled[:, 3], pooled[:, 3])


def test_the_four_hospitals(real_data):
    keys = yaml.safe_load((Path(__file__).parents[2] / "examples/heart-disease.yaml").read_text())["task"]
    del keys["name"]
    clients = Csv(**keys | {"data": real_data / "heart-disease", "validation": 0}).clients()
    assert {name: data.tensors[1].bincount().tolist() for name, data in clients.items()} == {
        "processed.cleveland": [164, 139],
        "processed.hungarian": [188, 106],
        "processed.switzerland": [8, 115],
        "processed.va": [51, 149],
    }
    assert clients["processed.switzerland"].tensors[0][:, 3].isnan().all()
