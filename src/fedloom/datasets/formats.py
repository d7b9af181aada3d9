"""The formats that are not text: which one a file has, and Parquet and Arrow."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedloom.datasets.cells import Exact
from fedloom.datasets.text import open_bytes
from fedloom.errors import InputError

_BATCH_ROWS = 2**16
#: What pyarrow raises for a value that Python cannot hold: nanoseconds, the year 10000, or an unknown time zone.
_NO_PYTHON_VALUE = (ValueError, OverflowError, KeyError, NotImplementedError)
_MAGIC = {
    b"PAR1\x15": "parquet",
    b"ARROW1\0": "arrow",
    b"\xff\xff\xff\xff": "arrow stream",  # what Hugging Face's save_to_disk writes
    b"PK\3\4": "workbook",
    b"\xd0\xcf\x11\xe0": "workbook",
}


def format_of(path: Path) -> str:
    """The format that the file's first bytes show, or else "text"."""
    if not path.is_file():  # A pipe can be read only once.
        return "text"
    with open_bytes(path) as stream:
        head = stream.read(8)
    if head == b"version " and path.stat().st_size < 1024 and b"git-lfs" in path.read_bytes():
        raise InputError(f"{path} is a pointer of Git LFS, and not the data. Fetch that with: git lfs pull")
    return next((name for magic, name in _MAGIC.items() if head.startswith(magic)), "text")


def read_batches(path: Path, kind: str, rows: int = _BATCH_ROWS) -> Iterator[Any]:
    """The columns' names, and then Arrow's record batches."""
    from pyarrow import ipc, parquet  # Every master imports this module, and few read a table.

    with open_bytes(path) as stream:
        if kind == "parquet":
            file = parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            yield file.schema_arrow.names
            yield from file.iter_batches(rows, use_threads=False)
            return
        file = ipc.open_file(stream) if kind == "arrow" else ipc.open_stream(stream)
        yield file.schema.names
        batches = map(file.get_batch, range(file.num_record_batches)) if kind == "arrow" else file
        for batch in batches:
            yield from (batch.slice(start, rows) for start in range(0, len(batch), rows))


def cells_of(column: Any) -> list[str]:
    """An Arrow array's values, as a text file would have them."""
    if str(column.type).startswith(("float", "double", "decimal")):  # Python would write float32's 0.1 at length.
        return [Exact(text or "") for text in column.cast("string").to_pylist()]
    return list(map(cell_of, values_of(column)))


def values_of(column: Any) -> list[Any]:
    """An Arrow array's values, whatever its type. One that Python cannot hold must not stop a task that ignores it."""
    try:
        return column.to_pylist()
    except _NO_PYTHON_VALUE:
        return [_value_of(scalar) for scalar in column]


def _value_of(scalar: Any) -> Any:
    with contextlib.suppress(*_NO_PYTHON_VALUE):
        return scalar.as_py()
    import pyarrow as pa

    if isinstance(scalar, pa.StructScalar):
        return {field.name: _value_of(scalar[at]) for at, field in enumerate(scalar.type)}
    if isinstance(scalar, pa.ListScalar):
        return values_of(scalar.values)
    if isinstance(scalar, pa.StringScalar):  # Its bytes are not UTF-8.
        return scalar.as_buffer().to_pybytes()
    with contextlib.suppress(*_NO_PYTHON_VALUE):
        return scalar.cast(pa.string()).as_py()
    inner = scalar.value
    return _value_of(inner) if isinstance(inner, pa.Scalar) else inner


def as_text(value: bytes) -> str | bytes:
    """Impala and older Spark store text as plain bytes. Other bytes stay as they are."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value


def cell_of(value: Any, keep_spaces: bool = False) -> str:
    if isinstance(value, float):
        return Exact(repr(value).removesuffix(".0"))
    if isinstance(value, bytes):
        value = as_text(value)
    if isinstance(value, str):
        return value if keep_spaces else value.strip()
    return "" if value is None else str(value)
