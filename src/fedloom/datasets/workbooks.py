"""A workbook's sheets as their owner sees them."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from fedloom.datasets.cells import Exact
from fedloom.datasets.formats import cell_of
from fedloom.datasets.number_formats import pads_with_zeros, shown
from fedloom.datasets.reporting import note
from fedloom.datasets.sheet_xml import Place, SheetLayout, SparseSheetError, Xlsx, ods_layouts
from fedloom.datasets.text import open_bytes
from fedloom.datasets.xlsb import check_xlsb
from fedloom.errors import InputError, require

UNCOMPUTED = "this formula has no saved result. Open the workbook in a spreadsheet program, and save it"


class Uncomputed(str):
    """A formula whose result is not in the file. Its owner sees a value there, so it is no gap."""


class ErrorCell(str):
    """The gap that stands for #DIV/0! and the like."""


@dataclass
class Sheet:
    #: From the first row and column on. An empty row may have no cells.
    rows: list[list[str]]
    layout: SheetLayout

    def spread_down(self) -> None:
        """Give a merged cell's value to each row that it spans, if the row has anything of its own."""
        for (top, left), (bottom, _) in self.layout.merged:
            value = self.at(top, left)
            for number, row in enumerate(self.rows[top + 1 : bottom + 1], top + 1):
                if value and any(row):
                    self.put(number, left, value)

    def spread_across(self, start: int, width: int) -> None:
        """Give a merged cell's value to each column that it spans, from the row `start` on, but not a footnote's."""
        for (top, left), (bottom, right) in self.layout.merged:
            for row in self.rows[max(top, start) : bottom + 1]:
                if any(row[:left]) or any(row[right + 1 :]):
                    for column in range(left + 1, min(right + 1, width, len(row))):
                        row[column] = row[left]

    def header_end(self, start: int) -> int:
        """The row after the header in the row `start`. It goes on for as long as most of its names are merged down."""
        bottoms = [bottom for (top, _), (bottom, _) in self.layout.merged if top <= start <= bottom]
        names = sum(map(bool, self.rows[start]))
        end = start + 1
        while 2 * sum(bottom >= end for bottom in bottoms) > names:
            end += 1
        return end

    def at(self, row: int, column: int) -> str:
        return self.rows[row][column] if row < len(self.rows) and column < len(self.rows[row]) else ""

    def put(self, row: int, column: int, cell: str) -> None:
        self.rows.extend([] for _ in range(len(self.rows), row + 1))
        self.rows[row].extend([""] * (column + 1 - len(self.rows[row])))
        self.rows[row][column] = cell


def read_sheets(path: Path, as_text: bool) -> dict[str, Sheet]:
    """Each visible sheet that has any cell. With `as_text`, cells keep their spaces, and numbers are as shown.

    Number formats and formulas with no result are seen only in .xlsx and .xlsm. Hidden rows are seen in .ods too.
    """
    calamine = require("python_calamine", "excel")
    with open_bytes(path) as stream:  # open_bytes reports calamine's errors as damage.
        try:
            sheets = _Workbook(calamine, path, io.BytesIO(stream.read()), as_text).sheets()
        except SparseSheetError as error:
            name, last = error.args
            raise InputError(
                f"{path}, sheet {name!r}: its cells reach to {_name_of(last)}, and nearly all are empty. "
                "Delete those that lie far out, or copy the table to a new workbook."
            ) from None
    for name, sheet in sheets.items():
        for place in sheet.layout.strays:
            note("this cell lies far from the others, and is not read.", f"{path}, sheet {name!r}, {_name_of(place)}")
    return {name: sheet for name, sheet in sheets.items() if any(map(any, sheet.rows))}


class _Workbook:
    def __init__(self, calamine: Any, path: Path, content: io.BytesIO, as_text: bool):
        self._calamine = calamine
        self._path = path
        self._content = content
        self._as_text = as_text

    def sheets(self) -> dict[str, Sheet]:
        is_zip = self._content.getvalue().startswith(b"PK")
        archive = ZipFile(self._content) if is_zip else None
        members = archive.namelist() if archive else []
        if archive and "content.xml" in members:
            layouts = ods_layouts(archive)  # first, since calamine reads all of such a file as it opens it
            book = self._load(self._content)
            return {name: self._sheet(book, name, layouts[name], merges=False) for name in self._visible(book)}
        book = self._load(self._content)
        layouts = {name: SheetLayout() for name in self._visible(book)}
        if archive and any(name.lower().endswith("workbook.bin") for name in members):
            check_xlsb(archive)
        elif archive:
            xlsx = Xlsx(archive, is_wanted=bool if self._as_text else pads_with_zeros)
            layouts = {name: xlsx.layout(name) for name in layouts}
            if mended := xlsx.mended():
                book = self._load(mended)
        return {name: self._sheet(book, name, layout, merges=True) for name, layout in layouts.items()}

    def _load(self, content: io.BytesIO) -> Any:
        content.seek(0)
        return self._calamine.load_workbook(content)

    def _visible(self, book: Any) -> list[str]:
        names = []
        for about in book.sheets_metadata:
            if about.visible != self._calamine.SheetVisibleEnum.Visible:
                note("this sheet is hidden, and is not read.", f"{self._path}, sheet {about.name!r}")
            elif about.typ == self._calamine.SheetTypeEnum.WorkSheet:
                names.append(about.name)
        return names

    def _sheet(self, book: Any, name: str, layout: SheetLayout, merges: bool) -> Sheet:
        """`merges` says whether calamine knows this format's merged cells."""
        source = book.get_sheet_by_name(name, load_merged_cells=merges)
        if merges:
            layout.merged = source.merged_cell_ranges
        values = source.to_python(skip_empty_area=False, preserve_errors=True)
        rows = [[] if row.count("") == len(row) else [self._cell(value) for value in row] for row in values]
        sheet = Sheet(rows, layout)
        for (row, column), code in layout.formats.items():
            if sheet.at(row, column) and type(values[row][column]) in (int, float):
                rows[row][column] = Exact(shown(values[row][column], code) or rows[row][column])
        for row, column in set(layout.uncomputed).difference(layout.strays):
            sheet.put(row, column, Uncomputed("="))
        sheet.spread_down()
        return sheet

    def _cell(self, value: Any) -> str:
        if isinstance(value, self._calamine.CellError):
            return ErrorCell()
        return cell_of(value, keep_spaces=self._as_text)


def _name_of(place: Place) -> str:
    """A cell's name, such as B7."""
    row, column = place
    letters = ""
    while column >= 0:
        letters = chr(ord("A") + column % 26) + letters
        column = column // 26 - 1
    return f"{letters}{row + 1}"
