"""What calamine does not tell of a sheet, from the XML in an .xlsx or .ods file."""

import io
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from xml.etree import ElementTree
from xml.etree.ElementTree import Element
from zipfile import ZipFile

from fedloom.datasets.number_formats import BUILT_IN

#: A row and a column, from 0.
Place = tuple[int, int]

#: Cells beyond this many empty rows or columns are strays, if they are few.
_GAP_ROWS = 1000
_GAP_COLUMNS = 200
_MAX_STRAYS = 100
#: calamine holds every empty cell between a sheet's first and last, and ends the process if memory runs out.
_MAX_EMPTY_CELLS = 2**24

_TRUE = ("1", "true")
_DURATION = re.compile(r"(?i)\[(h+|m+|s+)\]")
_MAX_DAYS = 999_999_999  # of Python's timedelta
_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


@dataclass
class SheetLayout:
    """How a sheet is shown."""

    hidden_rows: set[int] = field(default_factory=set)
    #: The first and the last place of each merged cell.
    merged: list[tuple[Place, Place]] = field(default_factory=list)
    formats: dict[Place, str] = field(default_factory=dict)
    #: Formulas whose result was not saved.
    uncomputed: list[Place] = field(default_factory=list)
    #: Cells that lie far from all others.
    strays: list[Place] = field(default_factory=list)


class SparseSheetError(Exception):
    """Holds the sheet's name and its last place."""


class Xlsx:
    """The XML of an .xlsx file. `is_wanted` says which number formats to keep."""

    def __init__(self, archive: ZipFile, is_wanted: Callable[[str], bool]):
        self._archive = archive
        self._mended: dict[str, bytes] = {}
        self._names = {name.replace("\\", "/").lower(): name for name in archive.namelist()}
        book_path = self._targets("", "")["officeDocument"]
        targets = self._targets(*posixpath.split(book_path.replace("\\", "/")))
        book = self._tree(book_path)
        self._sheets = {
            sheet.get("name"): targets.get(link, "")
            for sheet in book.iterfind("{*}sheets/{*}sheet")
            for key, link in sheet.items()
            if key.endswith("}id")
        }
        # Programs that cannot compute write this, and may put a 0 in place of each result.
        self._never_computed = any(one.get("fullCalcOnLoad") in _TRUE for one in book.iterfind("{*}calcPr"))
        formats = self._formats(targets["styles"]) if "styles" in targets else {}
        self._wanted = {style: code for style, code in formats.items() if is_wanted(code)}
        self._durations = {style for style, code in formats.items() if _DURATION.search(code)}

    def layout(self, sheet: str) -> SheetLayout:
        layout = SheetLayout()
        filled: dict[int, list[int]] = {}
        overlong = set()
        with self._archive.open(self._sheets[sheet]) as stream:
            for number, row, cells in _rows(_finished(stream, "row")):
                if row.get("hidden") in _TRUE:
                    layout.hidden_rows.add(number)
                for column, cell in cells:
                    filled.setdefault(number, []).append(column)
                    style = cell.get("s")
                    if style in self._wanted:
                        layout.formats[number, column] = self._wanted[style]
                    if style in self._durations and _is_overlong(cell):
                        overlong.add((number, column))
                    if cell[0].tag.endswith("}f") and self._lacks_result(cell):
                        layout.uncomputed.append((number, column))
        layout.strays = _strays(filled)
        for number, column in layout.strays:
            filled[number].remove(column)
        check_density(
            sheet, {number: max(row) for number, row in filled.items() if row}, sum(map(len, filled.values()))
        )
        if layout.strays or overlong:
            self._mend(self._sheets[sheet], set(layout.strays), overlong)
        return layout

    def mended(self) -> io.BytesIO | None:
        """The workbook without what `layout` found that calamine cannot read, if there was any."""
        if not self._mended:
            return None
        content = io.BytesIO()
        with ZipFile(content, "w") as copy:
            for name in self._archive.namelist():
                copy.writestr(name, self._mended.get(name) or self._archive.read(name))
        content.seek(0)
        return content

    def _mend(self, name: str, strays: set[Place], overlong: set[Place]) -> None:
        tree = self._tree(name)
        for number, _, cells in _rows(tree.iterfind("{*}sheetData/{*}row")):
            for column, cell in cells:
                if (number, column) in strays:
                    del cell[:]
                    cell.attrib.pop("t", None)
                elif (number, column) in overlong:
                    del cell.attrib["s"]
        self._mended[name] = ElementTree.tostring(tree)

    def _lacks_result(self, cell: Element) -> bool:
        result = cell.findtext("{*}v")
        if cell.get("t") == "str":
            return result is None
        return not result or (result == "0" and self._never_computed)

    def _tree(self, name: str) -> Element:
        return ElementTree.fromstring(self._archive.read(name))

    def _targets(self, folder: str, file: str) -> dict[str, str]:
        """The files that a file links to, by each link's id and by its kind."""
        targets = {}
        for link in self._tree(self._names[posixpath.join(folder, "_rels", f"{file}.rels").lower()]):
            path = posixpath.normpath(posixpath.join(folder, link.attrib["Target"])).lstrip("/")
            if name := self._names.get(path.lower()):
                targets[link.attrib["Id"]] = name
                targets[link.attrib["Type"].rpartition("/")[2]] = name
        return targets

    def _formats(self, name: str) -> dict[str, str]:
        """The number format of each style."""
        styles = self._tree(name)
        own = {one.attrib["numFmtId"]: one.get("formatCode", "") for one in styles.iterfind("{*}numFmts/{*}numFmt")}
        codes = {**BUILT_IN, "46": "[h]:mm:ss", **own}
        numbers = (style.get("numFmtId", "") for style in styles.iterfind("{*}cellXfs/{*}xf"))
        return {str(style): codes[number] for style, number in enumerate(numbers) if number in codes}


def _finished(stream: object, tag: str) -> Iterator[Element]:
    """Each element with that tag, which is then emptied."""
    ending = "}" + tag
    for _, element in ElementTree.iterparse(stream):  # type: ignore[call-overload]
        if element.tag.endswith(ending):
            yield element
            element.clear()


def _rows(rows: Iterable[Element]) -> Iterator[tuple[int, Element, list[tuple[int, Element]]]]:
    """Each row with its number, and its cells that hold anything with theirs. Unnumbered ones follow the last."""
    number = -1
    for row in rows:
        written = row.get("r")  # counted from 1
        number = int(written) - 1 if written else number + 1
        cells = []
        column = -1
        for cell in row:
            name = cell.get("r")
            column = _column(name.rstrip("0123456789")) if name else column + 1
            if len(cell):
                cells.append((column, cell))
        yield number, row, cells


@cache
def _column(letters: str) -> int:
    number = 0
    for letter in letters.upper():
        number = 26 * number + ord(letter) - ord("A") + 1
    return number - 1


def _is_overlong(cell: Element) -> bool:
    return cell.get("t", "n") == "n" and abs(float(cell.findtext("{*}v") or 0)) >= _MAX_DAYS


def _strays(filled: dict[int, list[int]]) -> list[Place]:
    last_row = _before_gap(filled, _GAP_ROWS)
    last_column = _before_gap(set().union(*filled.values()), _GAP_COLUMNS)
    far = [
        (number, column)
        for number, row in filled.items()
        if number > last_row or max(row) > last_column
        for column in row
        if number > last_row or column > last_column
    ]
    return far if len(far) <= _MAX_STRAYS else []


def _before_gap(numbers: Iterable[int], gap: int) -> int:
    """The last of the numbers before the first gap that is wider than `gap`."""
    ordered = sorted(numbers)
    if len(ordered) < 2:  # a table may begin far out, but one row or column there is a stray
        ordered.insert(0, -1)
    return next((one for one, following in pairwise(ordered) if following - one > gap), ordered[-1])


def check_density(sheet: str, last_columns: dict[int, int], cells: int) -> None:
    last = (max(last_columns, default=0), max(last_columns.values(), default=0))
    if (last[0] + 1) * (last[1] + 1) > _MAX_EMPTY_CELLS + 16 * cells:
        raise SparseSheetError(sheet, last)


def ods_layouts(archive: ZipFile) -> dict[str, SheetLayout]:
    """The layout of each sheet, by its name. Number formats are not read."""
    sheets = {}
    with archive.open("content.xml") as stream:
        for table in _finished(stream, "table"):
            name = table.get(f"{_TABLE}name", "")
            sheets[name] = _ods_sheet(name, table)
    return sheets


def _ods_sheet(name: str, table: Element) -> SheetLayout:
    layout = SheetLayout()
    last_columns = {}
    hidden = []
    number = 0
    filled = 0
    for row in table.iter(f"{_TABLE}table-row"):
        rows = _count(row, "rows-repeated")
        column = 0
        for cell in row:
            last = (number + _count(cell, "rows-spanned") - 1, column + _count(cell, "columns-spanned") - 1)
            if last != (number, column):
                layout.merged.append(((number, column), last))
            column += _count(cell, "columns-repeated")
            if any(key.endswith("}value-type") for key in cell.attrib):
                last_columns[number + rows - 1] = column - 1
                filled += 1
        if row.get(f"{_TABLE}visibility", "visible") != "visible" and number + rows - 1 in last_columns:
            hidden.append(range(number, number + rows))
        number += rows
    check_density(name, last_columns, filled)
    layout.hidden_rows.update(*hidden)
    return layout


def _count(element: Element, what: str) -> int:
    return int(element.get(f"{_TABLE}number-{what}", 1))
