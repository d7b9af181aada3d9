"""A workbook is read as its owner sees it."""

import datetime
import io
import math
import re
import struct
from zipfile import ZipFile

import numpy as np
import openpyxl
import pytest

from fedloom.datasets.features import Column, Schema
from fedloom.datasets.number_formats import shown
from fedloom.datasets.records import read_records
from fedloom.datasets.sheet_xml import SparseSheetError
from fedloom.datasets.xlsb import check_xlsb
from fedloom.errors import InputError

TABLE = [["ward", "a", "b", "y"], ["east", 1, 2, 0], ["east", 3, 4, 1], ["west", 5, 6, 0]]
ROWS = [row[1:] for row in TABLE[1:]]


def sheet_of(lines):
    sheet = openpyxl.Workbook().active
    for line in lines:
        sheet.append(line)
    return sheet


@pytest.fixture
def save(tmp_path):
    def save(sheet):
        sheet.parent.save(tmp_path / "t.xlsx")
        return tmp_path / "t.xlsx"

    return save


def read(path):
    """The rows as [a, b, y], and each one's ward."""
    arrays = Schema([Column("a"), Column("b")], Column("y", required=True), None, None).read([path], "ward")
    return np.column_stack([arrays["x"], arrays["y"]]).tolist(), arrays["names"][arrays["codes"]].tolist()


def rewritten(path, old, new):
    """With its first sheet's XML as another program writes it."""
    with ZipFile(path) as source, ZipFile(other := path.with_stem("other"), "w") as copy:
        for name in source.namelist():
            content = source.read(name)
            copy.writestr(name, re.sub(old, new, content) if name.endswith("sheet1.xml") else content)
    return other


def test_a_merged_cell_holds_for_all_that_it_spans(save):
    sheet = sheet_of([["Patients"], *TABLE, ["north", 7, None, 1], [], ["south", 8, 9, 0]])
    for cells in ("A1:D1", "A3:A4", "C4:C5", "B6:C6", "A6:A7", "D6:D7"):
        sheet.merge_cells(cells)
    rows = [[1, 2, 0], [3, 4, 1], [5, 4, 0], [7, 7, 1], [8, 9, 0]]
    assert read(save(sheet)) == (rows, ["east", "east", "west", "north", "south"])


@pytest.mark.parametrize(
    ("header", "merged"),
    [
        ([["ward", "Pressure", None, "y"], [None, "a", "b"]], ["A1:A2", "B1:C1", "D1:D2"]),
        (
            [["ward", "a", "b", "y", "Notes"], [None] * 4 + ["day", "night"]],
            ["A1:A2", "B1:B2", "C1:C2", "D1:D2", "E1:F1"],
        ),
    ],
)
def test_a_header_of_two_rows(save, header, merged):
    sheet = sheet_of([*header, *TABLE[1:]])
    for cells in merged:
        sheet.merge_cells(cells)
    assert read(save(sheet))[0] == ROWS


def test_a_tall_box_beside_the_table_is_no_part_of_its_header(save):
    sheet = sheet_of([[*TABLE[0], None, "Ask Ann before you edit this"], *TABLE[1:]])
    sheet.merge_cells("F1:G3")
    sheet.merge_cells("D4:E4")
    assert read(save(sheet))[0] == ROWS


@pytest.mark.parametrize("state", ["hidden", "veryHidden"])
def test_hidden_sheets_and_rows_are_left_out_and_reported(save, caplog, state):
    sheet = sheet_of(TABLE)
    old = sheet.parent.create_sheet("old", 0)
    for line in TABLE[:2]:
        old.append(line)
    old.sheet_state = state
    sheet.parent.active = sheet
    sheet.merge_cells("A2:A3")
    sheet.row_dimensions[2].hidden = True
    assert read(save(sheet)) == (ROWS[1:], ["east", "west"])
    assert "sheet 'old': this sheet is hidden" in caplog.text and "row 2: this row is hidden" in caplog.text


@pytest.mark.parametrize("place", ["XFD1048576", "A1048576", "XFD2", "XFD1", "H3", "H40"])
@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_stray_cell_is_reported_and_changes_nothing(save, caplog, place, elsewhere):
    sheet = sheet_of(TABLE)
    (sheet.parent.create_sheet("notes") if elsewhere else sheet)[place] = "x"
    assert read(save(sheet))[0] == ROWS
    assert "not read" in caplog.text


def test_a_table_may_begin_far_out(save):
    sheet = sheet_of(TABLE)
    sheet.move_range(sheet.dimensions, cols=210)
    assert read(save(sheet))[0] == ROWS


@pytest.mark.parametrize("replaced", [False, True])
def test_a_hidden_header_counts_unless_another_is_shown(save, replaced):
    sheet = sheet_of([TABLE[0][::-1], *TABLE] if replaced else TABLE)
    sheet.row_dimensions[1].hidden = True
    assert read(save(sheet))[0] == ROWS


def test_many_cells_far_out_are_refused_by_their_place(save):
    sheet = sheet_of(TABLE)
    for number in range(1, 200):
        sheet.cell(5000 * number, 80 * number, "x")
    with pytest.raises(InputError, match=r"t\.xlsx, sheet 'Sheet': its cells reach to WNH995000"):
        read(save(sheet))


def test_a_table_keeps_leading_zeros_and_all_digits_and_ignores_an_impossible_duration(save):
    sheet = sheet_of([[*TABLE[0], "stay"], [7, 0.125, 1.25, 0, 1e15]])
    for cell, code in zip(sheet[2], ["000", "0%", "0", "General", "[h]:mm:ss"], strict=True):
        cell.number_format = code
    assert read(save(sheet)) == ([[0.125, 1.25, 0]], ["007"])


def test_a_text_is_what_the_sheet_shows(save):
    answers = {
        0.125: "0.0%",
        501: "00000",
        1200: '"$"#,##0.00',
        datetime.date(2024, 3, 1): "yyyy-mm-dd",
        2.5: "General",
    }
    sheet = sheet_of([["prompt", "answer"], *(["?", answer] for answer in answers)])
    for cell, code in zip(sheet["B"][1:], answers.values(), strict=True):
        cell.number_format = code
    found = [record.fields["answer"] for record in read_records(save(sheet), names={"prompt", "answer"})]
    assert found == ["12.5%", "00501", "$1,200.00", "2024-03-01", "2.5"]


@pytest.mark.parametrize(
    ("value", "code", "text"),
    [
        (2.5, "0", "3"),
        (-1234.565, "#,##0.00", "-1,234.57"),
        (-0.001, "0.00", "0.00"),
        (12, '0"%"', "12%"),
        (3, '0.0" mg"', "3.0 mg"),
        (5, "#,##0.00\\ [$€-407];[Red]\\-#,##0.00", "5.00 €"),
        (1234, "000\\-00\\-0000", "000-00-1234"),
        (123456, "000", "123456"),
        (-5, "0;(0)", None),
        (1500, "0.00E+00", None),
        (1500, "#,##0,", None),
    ],
)
def test_number_formats(value, code, text):
    assert shown(value, code) == text


def test_a_formula_gives_its_result_and_is_refused_without_one(save):
    path = save(sheet_of([[*TABLE[0], "unused"], ["east", 1, "=B2*2", 0, "=1"], ["east", "#DIV/0!", 4, 1]]))
    computed = read(rewritten(path, rb"</f><v ?/>|</f><v></v>", b"</f><v>2</v>"))[0]
    np.testing.assert_array_equal(computed, [[1, 2, 0], [math.nan, 4, 1]])
    for uncomputed in (path, rewritten(path, rb"</f><v ?/>|</f><v></v>", b"</f><v>0</v>")):
        with pytest.raises(InputError, match="row 2, column 'b': this formula has no saved result"):
            read(uncomputed)
    with pytest.raises(InputError, match="row 2, column 'b': this formula has no saved result"):
        list(read_records(path, names={"b"}))
    assert next(read_records(path, names={"ward"})).fields["unused"] is None


def test_rows_and_cells_need_not_be_numbered(save):
    sheet = sheet_of(TABLE)
    sheet.row_dimensions[3].hidden = True
    assert read(rewritten(save(sheet), rb' r="\w+"', b""))[0] == ROWS[::2]


def test_parts_may_be_named_with_backslashes(save, tmp_path):
    with ZipFile(save(sheet_of(TABLE))) as source, ZipFile(tmp_path / "windows.xlsx", "w") as copy:
        for name in source.namelist():
            copy.writestr(name.replace("/", "\\"), source.read(name))
    assert read(tmp_path / "windows.xlsx")[0] == ROWS


def test_a_far_cell_of_a_binary_workbook_is_found():
    def archive(*places):
        row_and_number = (struct.pack("<BBI13x BBI4xd", 0, 17, row, 5, 16, column, 1.5) for row, column in places)
        with ZipFile(content := io.BytesIO(), "w") as file:
            file.writestr("xl/worksheets/sheet1.bin", b"\x91\x01\x00" + b"".join(row_and_number))
        return ZipFile(content)

    check_xlsb(archive((0, 0), (999, 99)))
    with pytest.raises(SparseSheetError) as caught:
        check_xlsb(archive((0, 0), (1_048_575, 16_383)))
    assert caught.value.args == ("sheet1", (1_048_575, 16_383))


def ods(path, rows):
    spaces = "".join(
        f' xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for name in ("office", "table", "text")
    )
    with ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        table = f'<office:spreadsheet><table:table table:name="t">{"".join(rows)}</table:table></office:spreadsheet>'
        archive.writestr(
            "content.xml",
            f"<office:document-content{spaces}><office:body>{table}</office:body></office:document-content>",
        )
    return path


def ods_row(cells, more=""):
    plain = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    inner = "".join(cell if "<" in str(cell) else plain.format(cell) for cell in cells)
    return f"<table:table-row {more}>{inner}</table:table-row>"


def test_an_ods_file_has_merged_cells_hidden_rows_and_far_cells_too(tmp_path):
    rows = [
        ods_row(TABLE[0]),
        ods_row(TABLE[1]).replace("-cell ", '-cell table:number-rows-spanned="2" ', 1),
        ods_row(["<table:covered-table-cell/>", *ROWS[1]]),
        ods_row(TABLE[3], 'table:visibility="filter"'),
        ods_row(['<table:table-cell table:number-columns-repeated="16384"/>'], 'table:number-rows-repeated="1000000"'),
    ]
    assert read(ods(tmp_path / "t.ods", rows)) == (ROWS[:2], ["east", "east"])
    rows.append(ods_row(['<table:table-cell table:number-columns-repeated="16383"/>', "x"]))
    with pytest.raises(InputError, match="its cells reach to XFD1000005"):
        read(ods(tmp_path / "t.ods", rows))
