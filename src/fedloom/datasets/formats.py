"""The formats that are not text: Parquet, Arrow and workbooks."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedloom.datasets.cells import Exact
from fedloom.datasets.text import open_bytes
from fedloom.errors import InputError, require

_BATCH_ROWS = 2**16
_MAGIC = {
    b"PAR1\x15": "parquet",
    b"ARROW1\0": "arrow",
    b"\xff\xff\xff\xff": "arrow stream",  # what Hugging Face's save_to_disk writes
    b"PK\3\4": "workbook",
    b"\xd0\xcf\x11\xe0": "workbook",
}


def format_of(path: Path) -> str:
    """A pipe can be read only once, so it is taken for text."""
    if not path.is_file():
        return "text"
    with open_bytes(path) as stream:
        head = stream.read(8)
    if head == b"version " and path.stat().st_size < 1024 and b"git-lfs" in path.read_bytes():
        raise InputError(f"{path} is a pointer of Git LFS, and not the data. Fetch that with: git lfs pull")
    return next((name for magic, name in _MAGIC.items() if head.startswith(magic)), "text")


def read_batches(path: Path, kind: str, rows: int = _BATCH_ROWS) -> Iterator[Any]:
    """The columns' names, and then Arrow's record batches."""
    ipc, parquet = require("pyarrow.ipc", "parquet"), require("pyarrow.parquet", "parquet")
    with open_bytes(path) as stream:
        if kind == "parquet":
            file = parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            yield file.schema_arrow.names
            yield from file.iter_batches(rows, use_threads=False)
            return
        file = ipc.open_file(stream) if kind == "arrow" else ipc.open_stream(stream)
        yield file.schema.names
        for batch in map(file.get_batch, range(file.num_record_batches)) if kind == "arrow" else file:
            yield from (batch.slice(start, rows) for start in range(0, len(batch), rows))


def read_sheets(path: Path, keep_spaces: bool) -> dict[str, list[list[str]]]:
    """The cells of each sheet that has any, from its first row and column on."""
    calamine = require("python_calamine", "excel")
    with open_bytes(path) as stream:
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(stream.read()))
        sheets = {name: book.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in book.sheet_names}
    return {name: [[_cell(one, keep_spaces) for one in row] for row in rows] for name, rows in sheets.items() if rows}


def cells_of(column: Any) -> list[str]:
    """An Arrow array's values, as a text file would have them."""
    if str(column.type).startswith(("float", "double", "decimal")):  # Python would write float32's 0.1 at length.
        return [Exact(text or "") for text in column.cast("string").to_pylist()]
    return list(map(_cell, column.to_pylist()))


def _cell(value: Any, keep_spaces: bool = False) -> str:
    if isinstance(value, float):
        return Exact(repr(value).removesuffix(".0"))
    if isinstance(value, str):
        return value if keep_spaces else value.strip()
    return "" if value is None else str(value)
