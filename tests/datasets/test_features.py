import math

import numpy as np
import pytest

from fedloom.datasets.features import Column, Schema
from fedloom.errors import InputError

X = [[63, 1234.5, 1, 0], [41, math.nan, 0, 1]]


def read(tmp_path, content, columns=None, decimal=None, encoding="utf-8"):
    (tmp_path / "site.csv").write_bytes(content.encode(encoding))
    features = [Column("age"), Column("net_pay"), Column("city", {"zürich": 0, "long beach": 1})]
    schema = Schema(features, Column("y", {0.0: 0, 1.0: 1}, required=True, is_target=True), columns, decimal)
    return schema.read([tmp_path / "site.csv"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize("columns", [None, ["age", "net_pay", "city", "y"]])
@pytest.mark.parametrize(
    "content",
    [
        "age,net_pay,city,y\n63,1234.5,Zürich,1\n41,?,Long Beach,0\n",
        'sep=;\r\nAge;Net Pay;CITY;Y\r\n63;1.234,5;ZÜRICH;yes\r\n;;;\r\n41;;"Long Beach";no\r\n',
        'Patients, 2024\n\ny,id,city,age,net_pay,\n1.0,7,Zürich,63.0,"1,234.5",\n0.0,8, Long Beach ,41,NA,',
        "age\tnet_pay\tcity\ty\n63\t1 234,5\tZürich\t1\nage\tnet_pay\tcity\ty\n41\tn/a\tLong Beach\t0\n",
        '# a comment\nage  net_pay city y\n 63 1.2345e3 Zürich 1\n# another\n41 NaN "Long Beach" 0\n',
        "```csv\nage,net_pay,city,y\n63,1234.5,Zürich,1\n41,?,Long Beach,0\n```\n",
    ],
    ids=["clean", "excel", "reordered", "joined", "spaces", "fence"],
)
def test_tables_as_people_save_them(tmp_path, content, columns, encoding):
    arrays = read(tmp_path, content, columns, encoding=encoding)
    np.testing.assert_array_equal(arrays["x"], X)
    assert arrays["y"].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ("id;age;net_pay;city;y\n7;63;1.234,5;Zürich;1\n8;41;;Long Beach;0\n;;;;\nTotal;104;1.234,50;;1\n\n", 5),
        ("age,net_pay,city,y\n63,1234.5,Zürich,1\n41,?,Long Beach,0\nSUM:,1235,,\n", 4),
        ("age,net_pay,city,y,cost\n63,1234.5,Zürich,1,5\n41,?,Long Beach,0,6\nGrand total,,,,11\n", 4),
    ],
)
def test_totals_as_people_add_them_are_refused(tmp_path, content, line):
    with pytest.raises(InputError, match=f"line {line}: .* like a row of totals"):
        read(tmp_path, content)


@pytest.mark.parametrize("labels", ["Total b Total", "a Total b"])
def test_total_is_a_value_unless_it_begins_the_last_row_alone(tmp_path, labels):
    rows = [f"{label},{10 * y},{y}" for y, label in enumerate(labels.split(), 1)]
    (tmp_path / "site.csv").write_text("\n".join(["kind,x,y", *rows]))
    schema = Schema([Column("x")], Column("y", required=True), None, None)
    assert schema.read([tmp_path / "site.csv"] * 2)["y"].tolist() == [1, 2, 3] * 2


def test_without_a_header(tmp_path):
    columns = ["age", "net_pay", "city", "y"]
    content = "Our patients\n63;1234,5;Zürich;1\n41;?;Long Beach;0\n"
    np.testing.assert_array_equal(read(tmp_path, content, columns)["x"], X)
    with pytest.raises(InputError, match=r"name all its columns in task\.columns"):
        read(tmp_path, content)
    # A broken first row must not pass for a title or a comment.
    with pytest.raises(InputError, match=r"line 1: task\.columns has 4 columns, and this row has 3"):
        read(tmp_path, "63,Zürich,1\n41,?,Long Beach,0\n", columns)
    with pytest.raises(InputError, match="line 1, column 'age': '#DIV/0!' is not a number"):
        read(tmp_path, "#DIV/0!,1,Zürich,1\n41,?,Long Beach,0\n", columns)


@pytest.mark.parametrize(
    ("other", "decimal", "value"),
    [("2,5", None, 1500), ("2.5", None, 1.5), ("2", ",", 1500), ("2", ".", 1.5)],
)
def test_the_other_numbers_or_the_job_settle_a_decimal_mark(tmp_path, other, decimal, value):
    content = f"age;net_pay;city;y\n1;1.500;Zürich;1\n1;{other};Zürich;1\n"
    assert read(tmp_path, content, decimal=decimal)["x"][0, 1] == value


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ('1,"1,500",Zürich,1', r"line 2, column 'net_pay': '1,500' may be 1500 or 1\.5\. Set task\.decimal"),
        ("\n1,inf,Zürich,1", "line 3, column 'net_pay': 'inf' is not a number"),
        ("1,1e39,Zürich,1", "'1e39' is not a number"),
        ("1,2,Bern,1", r"line 2, column 'city': 'Bern' is not in task\.categories"),
        ("1,2,Zürich,2", r"'2' is not in task\.classes"),
        ("1,2,Zürich,?", "line 2, column 'y': the target is missing"),
        ("1,2,Zürich,1\n1,2", "line 3: the table has 4 columns, and this row has 2"),
        ("1,2,5,Zürich,1", "line 2: the table has 4 columns, and this row has 5"),
        ('1,2,"Zürich,1\n1,2,Zürich,1', "line 2: .* quotes"),
        ("1,2,Zürich,1\n3,4,Zürich,0\nTotal,3,,1", "line 4: .* like a row of totals. Delete it"),
        ("1,2," + "x" * 131_073 + ",1", r"line 2, column 'city': 'x{59} is not in task\.categories"),
        ("", "no rows"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_row_names_file_line_and_cause(tmp_path, rows, message):
    with pytest.raises(InputError, match=rf"site\.csv.*{message}"):
        read(tmp_path, f"age,net_pay,city,y\n{rows}")


@pytest.mark.parametrize(
    ("head", "message"),
    [
        ("age,netpay,city,y", "no column 'net_pay'. Did you mean 'netpay'"),
        ("age,Age,net_pay,city,y", "'age' is there twice"),
        ("1,2,Zürich,1\nage,net_pay,city,y", "line 1: this row is above the header"),
    ],
)
def test_a_bad_header(tmp_path, head, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, f"{head}\n1,2,Zürich,1\n")


def test_a_table_may_have_99_lines_above_it(tmp_path):
    content = "A title\n" * 99 + "age,net_pay,city,y\n1,2,Zürich,1\n"
    assert read(tmp_path, content)["y"].tolist() == [1]
    with pytest.raises(InputError, match="has no header"):
        read(tmp_path, f"One more\n{content}")
