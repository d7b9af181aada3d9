"""Tables in each format, and as common tools and people write them."""

import gzip
import math
import os
import sys
from decimal import Decimal
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import feather, parquet

from fedloom.datasets import bulk, row_sources, text
from fedloom.datasets.client_seconds import read_seconds
from fedloom.datasets.features import Column, Schema
from fedloom.datasets.reporting import reporting
from fedloom.errors import InputError


def rows(path, content=None, columns=None, decimal=None, b=None):
    """Each as [a, b, y]."""
    if content is not None:
        path = path / "t.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    arrays = Schema([Column("a"), b or Column("b")], Column("y", required=True), columns, decimal).read([path])
    return np.column_stack([arrays["x"], arrays["y"]])


def same(found, expected):
    np.testing.assert_array_equal(found, np.array(expected, np.float32))


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, lines in sheets.items():
        sheet = book.create_sheet(name)
        for line in lines:
            sheet.append(line)
    book.save(path)
    return path


def arrow_stream(frame, path):
    with pa.ipc.new_stream(str(path), (table := pa.table(frame)).schema) as writer:
        writer.write(table)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("decimal", [None, ","])
@pytest.mark.parametrize(
    "write",
    [pd.DataFrame.to_parquet, pd.DataFrame.to_feather, arrow_stream, pd.DataFrame.to_excel],
    ids=lambda write: write.__name__,
)
def test_typed_formats_have_no_doubt_about_a_decimal_point(tmp_path, write, decimal, pack):
    frame = pd.DataFrame({"Y": [True, False], "note": ["x", None], "A": [1.234, 35.0], "b": [None, 4]})
    write(frame, path := tmp_path / "t.xlsx")
    path.write_bytes(pack(path.read_bytes()))
    same(rows(path, decimal=decimal), [[1.234, math.nan, 1], [35, 4, 0]])


@pytest.mark.parametrize(
    ("a", "b", "values"),
    [
        (pa.array([Decimal("1.250"), None]), pa.array(["v", "U"]).dictionary_encode(), [1.25, math.nan]),
        (pa.array(["1,5", " NA "]), pa.array(["v", "u"], pa.large_string()), [1.5, math.nan]),
        (pa.array([2**40, -1]), pa.array([0.1, 7], pa.float32()), [2**40, -1]),
    ],
)
def test_arrows_types(tmp_path, a, b, values):
    parquet.write_table(pa.table({"a": a, "b": b, "y": [0, 1], "nested": [[1], []]}), tmp_path / "t")
    found = rows(tmp_path / "t", b=Column("b", {"u": 0, 7.0: 0, "v": 1, 0.1: 1}))
    same(found, [[values[0], 0, 1, 0], [values[1], 1, 0, 1]])


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"y": [0, None]}, "t, row 2, column 'y': the target is missing"),
        ({"a": [1, math.inf]}, "t, row 2, column 'a': 'inf' is not a number"),
        ({"a": [[1], [2]]}, r"t, row 1, column 'a': '\[1\]' is not a number"),
        ({"y": None, "yy": [0, 1]}, "t has no column 'y'. Did you mean 'yy'"),
    ],
)
def test_a_bad_parquet_file_names_row_and_column(tmp_path, columns, message):
    columns = {name: cells for name, cells in ({"a": [1, 2], "b": [3, 4], "y": [0, 1]} | columns).items() if cells}
    parquet.write_table(pa.table(columns), tmp_path / "t")
    with pytest.raises(InputError, match=message):
        rows(tmp_path / "t")


def test_a_cut_off_file_and_a_missing_extra_are_named(tmp_path, monkeypatch):
    table = pa.table({"a": [1], "b": [2], "y": [0]})
    parquet.write_table(table, tmp_path / "p"), feather.write_feather(table, str(tmp_path / "f"))
    workbook(tmp_path / "x", one=[["a", "b", "y"], [1, 2, 0]])
    for name in "pfx":
        with pytest.raises(InputError, match="cut off"):
            rows(tmp_path, (tmp_path / name).read_bytes()[:-30])
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(InputError, match=r"is not installed.*pip install '\.\[excel\]'"):
        rows(tmp_path / "x")


def test_a_workbook_reports_its_other_sheets_and_its_gaps_and_is_refused_for_its_totals(tmp_path, caplog):
    data = [["Patients"], [], ["id", "a", "b", "y"], ["p", 1, "#DIV/0!", 0], ["q", " 2,5", 4, 1], ["Total", 3.5, 4, 1]]
    path = workbook(tmp_path / "t.xlsx", notes=[["Read me"]], data=data[:-1])
    same(rows(path), [[1, math.nan, 0], [2.5, 4, 1]])
    places = [message.removeprefix(f"{path}, ").partition(":")[0] for message in caplog.messages]
    assert places == ["sheet 'notes'", "sheet 'data', row 4"]
    with pytest.raises(InputError, match="sheet 'data', row 6: this row is labelled 'Total'"):
        rows(workbook(path, data=data))
    same(rows(workbook(path, bare=[[1, 2, 0]]), columns=["a", "b", "y"]), [[1, 2, 0]])
    with pytest.raises(InputError, match="sheet 'one', row 2, column 'b': 'high' is not a number"):
        rows(workbook(path, one=[["a", "b", "y"], [1, "high", 0]]))


TWO = [[1, 2, 10], [3, 4, 20]]
HEAD = "id,a,b,y\np,1,2,10\nq,3,4,20\n"


@pytest.mark.parametrize(
    ("end", "more", "warning"),
    [
        ("Max,3,4,20", [[3, 4, 20]], "line 4: this row is labelled like a summary, and is read"),
        ("sum,4,6,30\nr,1,1,1", [[4, 6, 30], [1, 1, 1]], "line 4: this row is labelled like a summary"),
        ("total,4,6,30\ntotal,1,1,1", [[4, 6, 30], [1, 1, 1]], "line 4 and 1 more: this row is labelled like"),
        ("Subtotal,4,6,30\nr,1,1,1", [[4, 6, 30], [1, 1, 1]], "line 4: this row is labelled like a summary"),
        ("r,1,1,1\nAll of them,5,7,31", [[1, 1, 1], [5, 7, 31]], "line 5: the last row has the sums of those above"),
    ],
)
def test_a_row_that_is_a_little_like_a_summary_is_read_and_reported(tmp_path, end, more, warning):
    with reporting([]) as own:
        same(rows(tmp_path, HEAD + end), TWO + more)
    assert any(warning in note for note in own.notes)


@pytest.mark.parametrize(
    ("end", "line"),
    [
        ("Total,4,6,30\nAverage,2,3,15", 4),
        ("Mean,2,3,15\nMax,3,4,20\nSum,4,6,30", 4),
        ("Mittelwert:,2,,15", 4),
        ("Average,2,3,16", 4),
        ("Max,5,5,5\nTotal,9,11,35", 5),
        (",,,\nGrand total,,,\n\n", 5),
        ("r,1.5,1,1\n" * 20_000 + "Total,1,1,1\n", 20_004),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_last_row_that_is_labelled_as_totals_is_refused_whatever_its_numbers(tmp_path, end, line):
    with pytest.raises(InputError, match=f"line {line}: this row is labelled .* Delete it"):
        rows(tmp_path, HEAD + end)


def test_an_only_row_sums_up_nothing(tmp_path):
    same(rows(tmp_path, "id,a,b,y\nAverage,1,2,10\n"), TWO[:1])


@pytest.mark.parametrize("word", ["Average", "Total"])
def test_a_category_is_no_summary_in_its_own_column(tmp_path, caplog, word):
    column = Column("b", {"good": 0, word.lower(): 1})
    found = rows(tmp_path, f"b,a,y\nGood,1,10\nGood,3,20\n{word},4,30", b=column)
    assert (found[:, 0].tolist(), caplog.messages) == ([1, 3, 4], [])
    with pytest.raises(InputError, match="line 3: this row is labelled"):
        rows(tmp_path, f"id,b,a,y\np,Good,1,10\n{word},,1,10", b=column)


def test_the_seconds_file_may_name_a_client_total_but_not_last(tmp_path):
    (path := tmp_path / "seconds.csv").write_text("client,seconds\na,1\ntotal,2\nMax,3\nb,4\n")
    assert read_seconds(path) == {"a": 1, "total": 2, "Max": 3, "b": 4}
    path.write_text("client,seconds\na,1\nb,2\nTotal,3\nMax,2\n")
    with pytest.raises(InputError, match="line 4: this row is labelled 'Total'"):
        read_seconds(path)


def test_a_very_wide_table_has_a_short_head_and_all_its_rows(tmp_path):
    padding = ",0.5" * 20_000
    names = "".join(f",gene{number}" for number in range(20_000))
    content = f"A title{',' * 20_002}\n" * 20 + f"a,b,y{names}\n" + f"1,2,10{padding}\n3,4,20{padding}\n" * 30
    same(rows(tmp_path, content), TWO * 30)
    assert len(row_sources.open_sources(tmp_path / "t.csv", None)[0].lines) < 30


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ('a,b,y,"Notes\n(free text)"\n1,2,10,x\n3,4,20,"one\ntwo, three, four, five"', None),
        ('"a" "b" "y"\n"p" 1 2 10\n"q" 3 4 20\n', None),
        ('"a","b","y"\n"1",1,2,10\n"2",3,4,20\n', None),
        ("a\tb\ty\n1\t1\t2\t10\n2\t3\t4\t20\n", None),
        ("# a b y\n1.0e+00 2.0e+00 1.0e+01\n3 4 20\n", None),
        ("# a,b,y\n1,2,10\n3,4,20\n", None),
        ("# a b y\n7 1 2 10\n8 3 4 20\n", None),
        ("Our proteins\nP_ONE    1  2  10\nP_THREE  3  4  20\n", ["name", "a", "b", "y"]),
        ("first  1  2  10\n2nd    3  4  20\n", ["name", "a", "b", "y"]),
        ('"two\nlines",1,2,10\nq,3,4,20\n', ["name", "a", "b", "y"]),
        ("a,b,y\n$1.00,200%,10 €\n3,400 %,20€\n", None),
    ],
)
def test_tables_as_tools_write_them(tmp_path, caplog, content, columns):
    same(rows(tmp_path, content, columns), TWO)
    assert not caplog.messages


@pytest.mark.parametrize(("head", "columns"), [("a,b,y,note,by\n", None), ("", ["a", "b", "y", "note", "by"])])
def test_a_row_may_end_before_columns_that_are_not_read(tmp_path, caplog, head, columns):
    same(rows(tmp_path, f"{head}1,2,10\n3,4,20,fine,me\n", columns), TWO)
    assert f"line {1 + bool(head)}: this row ends early" in caplog.text


@pytest.mark.parametrize("gap", ["<NA>", "NaT", "nan", "-nan", "NA", "NA_real_", r"\N", "NULL", "(null)", "#NV", "—"])
def test_gaps_as_tools_write_them(tmp_path, gap):
    same(rows(tmp_path, f"a,b,y\n{gap},{gap},0\n", b=Column("b", {"u": 0})), [[math.nan, 0, 0]])


@pytest.mark.parametrize(
    ("cell", "value"),
    [("7.5%", 0.075), ("-12 %", -0.12), ("$1,200.00", 1200), ("-$5", -5), ("($5.50)", -5.5), ("1.200,50 €", 1200.5)],
)
def test_amounts(tmp_path, cell, value):
    same(rows(tmp_path, f"a\tb\ty\n{cell}\t1\t0\n"), [[value, 1, 0]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\tb\tc\ty\n1\t35.000\t72,5\t0\n", r"line 2, column 'b': '35\.000' may be 35 or 35000\. Set task\.decimal"),
        ("a;b;y\n1;2,5;0\n1;1.234;0\n1;2.5;0\n", r"line 3, column 'b': '1\.234' may be"),
        ('a\tb\ty\tn\n1\t2\t0\t"\n3\t4\t1\t"\n5\t6\t0\tok\n', "line 2: a quote joins this row and the next"),
        ('n,a,b,y\n"pipe,1,2,0\nbolt,3,4,1\nnut 5",5,6,0\n', "line 2: a quote joins this row and the next"),
        ("a,b,y\n1,12%,0\n2,12,1\n", "line 3, column 'b': this column has numbers in % and with no unit"),
        ("a,b,y\n1,$5,0\n2,€5,1\n", r"line 3, column 'b': this column has numbers in \$ and in €"),
        ("a,b,y\n1,2,5,0\n2,3,5,1\n", "line 2: the table has 3 columns, and this row has 4"),
        ("年龄,b,y\n1,2,0\n".encode("gbk"), r"no column 'a'.*set task\.encoding"),
    ],
)
def test_what_reads_two_ways_is_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        rows(tmp_path, content)


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("t.tar.gz", pd.DataFrame.to_csv, "such as tar"),
        ("t.pkl", pd.DataFrame.to_pickle, "a pickle"),
        ("t.dta", pd.DataFrame.to_stata, "Stata"),
        ("t.xls", pd.DataFrame.to_html, "looks like HTML"),
        ("t.json", pd.DataFrame.to_json, "or JSON"),
        ("t.parquet", lambda _, path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
    ],
)
def test_a_format_that_is_not_read_is_the_cause(tmp_path, name, write, message):
    write(pd.DataFrame({"a": [1], "b": [2], "y": [0]}), tmp_path / name)
    with pytest.raises(InputError, match=message):
        rows(tmp_path / name)


def test_a_pipe_is_read_once():
    out, into = os.pipe()
    os.write(into, HEAD.encode()), os.close(into)
    same(rows(Path(f"/dev/fd/{out}")), TWO)
    os.close(out)


ODD = ["", "NA", " 7 ", "-0", "1.234", "2,5", "0.5", "1e3", "+4", ".5", "5%", "$3", "yes", "inf", "nan", "1e39", "0x1F"]
ODD += [
    '"8"',
    ' "8"',
    '"x, "",y"',
    '"1,5"',
    '"x\ny"',
    '"',
    'a"b',
    '"a"b',
    "Total",
    "mean",
    "# note",
    "u",
    "V",
    "9",
    "b",
    "1 000",
    "+nan",
    "\t2",
]


@settings(max_examples=400)
@given(
    st.sampled_from(",;\t| "),
    st.sampled_from(["1", "1.5", "1.234", "1.2345", '"1,5"']),
    st.sampled_from([None, None, ".", ","]),
    st.booleans(),
    st.lists(st.tuples(st.integers(0, 15), st.integers(0, 5), st.sampled_from(ODD)), max_size=3),
)
def test_many_rows_at_once_give_what_one_by_one_gives(tmp_path_factory, separator, usual, decimal, has_id, changes):
    lines = [[f"p{row}", usual, "uv"[row % 2], str(row), "north", ""] for row in range(16)]
    for row, column, cell in changes:
        lines[row][column] = cell
    body = "".join(separator.join(line[1 - has_id : 6 if line[-1] else 5]) + "\n" for line in lines)
    (path := tmp_path_factory.getbasetemp() / "bulk.csv").write_text(
        separator.join("iabyg"[1 - has_id :]) + "\n" + body
    )
    features = [Column("a", gaps=[9.0]), Column("b", {"u": 0, "v": 1})]
    schema, results = Schema(features, Column("y", required=True), None, decimal), []
    for least in (1, 2**30):
        with pytest.MonkeyPatch.context() as patch, reporting([]) as own:
            patch.setattr(row_sources, "MIN_BULK", least)
            patch.setattr(row_sources, "HEAD", 2)
            patch.setattr(text, "BLOCK", 64)
            try:
                results.append([{name: one.tobytes() for name, one in schema.read([path], "g").items()}, own.notes])
            except InputError as error:
                results.append("may be" in str(error) or str(error))  # Each may name another doubtful number.
    assert results[0] == results[1]


@pytest.mark.parametrize("line", ["1.5,NA,0\n", '"1.5",,0\n', "1,5;;0\n", "1.5 nan 0\n", "1.5,?,0,\n", '1.5,, "0"\n'])
def test_a_large_regular_table_is_not_read_row_by_row(tmp_path, monkeypatch, line):
    split = row_sources.Dialect.split
    monkeypatch.delattr(bulk, "by_value")

    def only_the_head(dialect, texts):
        assert len(texts) <= row_sources.HEAD
        return split(dialect, texts)

    monkeypatch.setattr(row_sources.Dialect, "split", only_the_head)
    separator = next(mark for mark in ";, " if mark in line)
    same(rows(tmp_path, separator.join("aby") + "\n" + line * 20_000), [[1.5, math.nan, 0]] * 20_000)


@pytest.mark.parametrize("ending", ["Total,all,6,60,3\nAverage,all,2,20,1", "Mean (n=3),,2,20,1", "Total,knee,9,9,0"])
def test_a_summary_may_have_other_text(tmp_path, ending):
    content = f"id,site,a,b,y\n1,n,1,10,1\n2,n,2,20,1\n3,s,3,30,1\n{ending}\n"
    with pytest.raises(InputError, match="line 5: this row is labelled"):
        rows(tmp_path, content)


@pytest.mark.parametrize(("row", "note"), [("Max,knee,9,9,0", "like a summary"), ("# 2,n,9,9,0", "like a comment")])
def test_a_doubtful_row_is_read_and_reported(tmp_path, caplog, row, note):
    same(rows(tmp_path, f"id,site,a,b,y\n1,n,1,10,1\n{row}\n"), [[1, 10, 1], [9, 9, 0]])
    assert note in caplog.text


@pytest.mark.parametrize("between", ["", "5,6\n"])
def test_ditto_marks_are_refused_whatever_lies_beside_them(tmp_path, between):
    with pytest.raises(InputError, match="line 2: a quote joins"):
        rows(tmp_path, f'id,a,b,y,n\n2,3,4,1,"\n{between}2b,5,6,0,"\n4,7,8,1,ok\n')


@pytest.mark.parametrize("doubtful", ["1.234", " 1.234", "$1.234"])
def test_a_doubtful_number_among_many_rows_has_its_line(tmp_path, monkeypatch, doubtful):
    monkeypatch.setattr(text, "BLOCK", 2 * row_sources.MIN_BULK)
    many = "1.5;2;0\n" * 20_000
    with pytest.raises(InputError, match=r"line 20002, column 'a': '\$?1\.234' may be"):
        rows(tmp_path, f"a;b;y\n{many}{doubtful};2;0\n{many}2,5;2;0\n")


@pytest.mark.parametrize("block", [3, 64, text.BLOCK])
def test_lines_are_counted_through_cells_of_several_lines(tmp_path, monkeypatch, block):
    monkeypatch.setattr(text, "BLOCK", block)
    content = "a,b,y,note\n" + '1,2,0, "one\n\ntwo, ""three"""\n' * 50
    same(rows(tmp_path, content), [[1, 2, 0]] * 50)
    for row, cause in [('1,2,0,"open', "a quote is not closed"), ('1,2,0,"a"b', "a cell goes on after its closing")]:
        with pytest.raises(InputError, match=f"line 152: {cause}"):
            rows(tmp_path, f"{content}{row}\n1,2,0,x\n")


def test_joined_files_may_each_have_a_mark_before_a_quoted_header(tmp_path):
    same(rows(tmp_path, '\ufeff"a","b","y"\n1,2,10\n\ufeff"a","b","y"\n3,4,20\n'), TWO)


def test_a_cell_may_be_long(tmp_path):
    same(rows(tmp_path, f"a,b,y,note\n1,2,10,{'x' * 2**21}\n3,4,20,\n"), TWO)
