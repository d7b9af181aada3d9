"""Columns and separators as other programs write them."""

import gzip

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import feather, parquet

from fedloom.datasets import row_sources
from fedloom.datasets.features import Column, Schema
from fedloom.datasets.records import read_records
from fedloom.errors import InputError

SMOKER = Column("smoker", {"never": 0, "now": 1})
FAR = pa.array([2**60, 0], pa.timestamp("ms"))
UNUSED = {
    "nanoseconds": pa.array([1, 2], pa.timestamp("ns")),
    "far": FAR,
    "zone": pa.array([1, 2], pa.timestamp("ms", "Nowhere/Town")),
    "day": pa.array([2**31 - 1, 0], pa.date32()),
    "time": pa.array([1, 2], pa.time64("ns")),
    "duration": pa.array([2**62, 1], pa.duration("s")),
    "nested": pa.ListArray.from_arrays([0, 1, 2], pa.StructArray.from_arrays([FAR], ["at"])),
    "map": pa.MapArray.from_arrays([0, 1, 2], pa.array(["a", "b"]), FAR),
    "coded": FAR.dictionary_encode(),
    "picture": pa.array([b"\x89PNG", b"\xff"]),
    "views": pa.array([b"\x89PNG", b"\xff"], pa.binary_view()),
    "latin": pa.array([b"\xe9", b"a"]).view(pa.string()),
    "half": pa.array(np.array([1, 2], np.float16)),
    "decimal": pa.array([1, 2], pa.decimal256(60, 2)),
    "nothing": pa.nulls(2),
}


def read(path, features, group_by=None, **keys):
    return Schema(features, Column("y", required=True), keys.pop("columns", None), None, **keys).read([path], group_by)


@pytest.fixture(params=["at once", "row by row"])
def either_way(request, monkeypatch):
    if request.param == "row by row":
        monkeypatch.setattr("fedloom.datasets.bulk.batch_columns", lambda *_: None)


@pytest.fixture(params=[parquet.write_table, feather.write_feather])
def save(request, tmp_path):
    def save(columns):
        request.param(pa.table(columns), tmp_path / "t")
        return tmp_path / "t"

    return save


@pytest.mark.parametrize(
    "kind", [pa.binary(), pa.large_binary(), pa.binary_view(), pa.string_view()], ids=lambda kind: str(kind)
)
@pytest.mark.parametrize("coded", [False, True])
def test_text_in_any_type_is_text(tmp_path, either_way, kind, coded):
    def column(*texts):
        values = pa.array(texts).cast(kind)
        return pa.DictionaryArray.from_arrays(pa.array([0, 1], pa.uint32()), values) if coded else values

    table = pa.table({"ward": column("Zürich", "west"), "smoker": column("now", "never"), "y": column("1.5", "2")})
    feather.write_feather(table, tmp_path / "t")
    arrays = read(tmp_path / "t", [SMOKER], "ward")
    assert (arrays["x"].tolist(), arrays["y"].tolist()) == ([[0, 1], [1, 0]], [1.5, 2])
    assert arrays["names"][arrays["codes"]].tolist() == ["Zürich", "west"]
    assert next(read_records(tmp_path / "t")).fields == {"ward": "Zürich", "smoker": "now", "y": "1.5"}


@pytest.mark.parametrize("name", UNUSED)
def test_an_unused_column_may_have_any_type(save, either_way, name):
    path = save({name: UNUSED[name], "smoker": [b"now", b"never"], "y": [1, 0]})
    assert read(path, [SMOKER])["x"].tolist() == [[0, 1], [1, 0]]
    assert [record.fields["smoker"] for record in read_records(path)] == ["now", "never"]


def test_a_message_keeps_its_text_beside_a_time_that_python_cannot_hold(save):
    turns = pa.StructArray.from_arrays([pa.array([b"Hi", b"Yes"]), FAR], ["content", "at"])
    (record,) = read_records(save({"messages": pa.ListArray.from_arrays([0, 2], turns)}))
    assert [turn["content"] for turn in record.fields["messages"]] == ["Hi", "Yes"]


@pytest.mark.parametrize("header", ["a b y\n", "a\tb\ty\n", "a b\ty\n", "a\t\tb \ty\n", ""])
@pytest.mark.parametrize("times", [1, 5000])
def test_blanks_and_tabs_may_both_part_cells(tmp_path, monkeypatch, header, times):
    monkeypatch.setattr("fedloom.datasets.text.BLOCK", 2 * row_sources.MIN_BULK)
    (tmp_path / "t").write_text(header + "1\t2\t0\n3 4\t1\n5\t\t6 0\n7 \t8  1\n" * times)
    arrays = read(tmp_path / "t", [Column("a"), Column("b")], columns=None if header else ["a", "b", "y"])
    assert arrays["x"].tolist() == [[1, 2], [3, 4], [5, 6], [7, 8]] * times


def test_a_blank_within_a_text_and_an_empty_cell_between_tabs_stay(tmp_path):
    (tmp_path / "t").write_text("name\ta\ty\nWard 5\t\t1\nAnn\t4\t0\n")
    np.testing.assert_array_equal(read(tmp_path / "t", [Column("a")])["x"], [[np.nan], [4]])
    (tmp_path / "t").write_text("name\ta\ty\nWard 5\t1\nAnn\t4\t0\n")
    with pytest.raises(InputError, match="line 2: the table has 3 columns, and this row has 2"):
        read(tmp_path / "t", [Column("a")])


def test_a_gzipped_table_in_another_encoding(tmp_path):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress("city,a,y\nŁódź,1,0\n".encode("cp1250")))
    assert read(tmp_path / "t.csv.gz", [Column("a")], "city", encoding="cp1250")["names"].tolist() == ["Łódź"]
