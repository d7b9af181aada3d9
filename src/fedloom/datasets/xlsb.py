"""How far the cells of an .xlsb file reach, from its records as [MS-XLSB] defines them."""

from collections.abc import Iterator
from pathlib import PurePosixPath
from zipfile import ZipFile

from fedloom.datasets.sheet_xml import check_density

_ROW = 0
#: The records of cells that hold a value. Each begins with its column, as a row's does with its number.
_CELLS = range(2, 12)


def check_xlsb(archive: ZipFile) -> None:
    """Raises SparseSheetError, with the name of the sheet's part in the archive."""
    for part in map(PurePosixPath, archive.namelist()):
        if part.parent.name == "worksheets" and part.suffix == ".bin":
            last_columns = {}
            row = 0
            cells = 0
            for kind, first_field in _records(archive.read(str(part))):
                if kind == _ROW:
                    row = first_field
                elif kind in _CELLS:
                    last_columns[row] = first_field
                    cells += 1
            check_density(part.stem, last_columns, cells)


def _records(content: bytes) -> Iterator[tuple[int, int]]:
    """Each record's type, and its first four bytes as a number."""
    at = 0
    while at < len(content):
        kind, at = _varint(content, at)
        size, at = _varint(content, at)
        yield kind, int.from_bytes(content[at : at + 4], "little")
        at += size


def _varint(content: bytes, at: int) -> tuple[int, int]:
    """The number that begins there, and the place after it."""
    number = 0
    for shift in range(0, 28, 7):
        byte = content[at]
        at += 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            break
    return number, at
