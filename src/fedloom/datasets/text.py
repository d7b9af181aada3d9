"""From a file to its bytes, unpacked, and from those to text."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any
from zipfile import ZipFile

from pydantic import AfterValidator
from xopen import xopen

from fedloom.datasets.reading import WatchedFile, note
from fedloom.errors import InputError, not_found

#: The characters in a block, and the most in a line.
BLOCK = 2**22
MAX_LINE = 2**26

_HEAD_BYTES = 2**13
_UNDECODED = re.compile("[\0\udc80-\udcff]")


def _known(encoding: str) -> str:
    try:
        "a".encode(encoding)
    except LookupError:
        raise ValueError(f"{encoding!r:.40} is not an encoding. Name one such as cp1250, gbk or shift-jis") from None
    return encoding


Encoding = Annotated[str, AfterValidator(_known)]


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """A stream with `peek`. Its content, and not its name, says how it is packed."""
    try:
        with io.BufferedReader(WatchedFile(path)) as file, xopen(_unzipped(file, path), "rb", threads=0) as stream:
            yield stream
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(not_found(path)) from None
    except Exception as error:  # Each format's library has errors of its own.
        cause = getattr(error, "strerror", None) or f"it is cut off, damaged or locked ({error!s:.200}). Copy it again"
        raise InputError(f"{path} cannot be read: {cause}.") from None


def members(archive: ZipFile) -> list[str]:
    return [name for name in archive.namelist() if not re.search(r"/$|(^|/)(\.[^./]|__MACOSX)", name)]


def _unzipped(file: Any, path: Path) -> Any:
    if file.peek(4)[:4] != b"PK\3\4":
        return file
    names = members(archive := ZipFile(file))
    if {"[Content_Types].xml", "mimetype"} & set(names):  # a workbook
        file.seek(0)
        return file
    if len(names) != 1:
        raise InputError(f"{path} holds {len(names)} files, and may hold only one. Unpack it, and name the folder.")
    return archive.open(names[0])


def read_blocks(path: Path, encoding: str | None = None, *, lines: bool = False, table: bool = False) -> Iterator[str]:
    """The text, with "\\n" for every line ending. It may come in whole `lines`. A `table` may be Windows-1252."""
    with open_bytes(path) as stream:
        codec, line = json.detect_encoding(stream.peek(4)[:4]), 1  # UTF-8, -16 or -32, by its mark or its zeros
        if encoding and codec == "utf-8" and "utf" not in encoding.lower() and _is_utf8(stream.peek(_HEAD_BYTES)):
            note(f"this looks like UTF-8, but is read as {encoding}. Check task.encoding.", path)
        text = io.TextIOWrapper(stream, encoding if encoding and codec == "utf-8" else codec, "surrogateescape")
        while block := text.read(BLOCK):
            block += (rest := text.readline(MAX_LINE) if lines else "")
            if len(rest) == MAX_LINE:
                raise InputError(f"{path} has a line of over {MAX_LINE:,} characters. Break it into several.")
            if "\0" in block or (not block.isascii() and _UNDECODED.search(block)):
                parts = enumerate(block.split("\n"), line)
                block = "\n".join(_mended(part, f"{path}, line {at}", encoding, table) for at, part in parts)
            line += block.count("\n")
            yield block


def _is_utf8(head: bytes) -> bool:
    return not head.isascii() and "\ufffd" not in head.decode(errors="replace")[:-1]


def _mended(line: str, where: str, encoding: str | None, table: bool) -> str:
    if "\0" in line:
        raise InputError(
            f"{where}: this is no text, since it has zero bytes. The file is cut off or damaged, or of a kind that is "
            "not read here, such as tar, a pickle or Stata's. Unpack it, or save it as UTF-8 text."
        )
    if table and not encoding and _UNDECODED.search(line):
        line = line.encode(errors="surrogateescape").decode("cp1252", "surrogateescape")
        note("this is not UTF-8, and is read as Windows-1252. If letters come out wrong, set task.encoding.", where)
    if _UNDECODED.search(line):
        raise InputError(f"{where}: this is not {encoding or 'UTF-8'} text. Save it as UTF-8, or set task.encoding.")
    return line


def lines_of(block: str) -> list[str]:
    return io.StringIO(block).readlines()


def read_lines(path: Path, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Each line with its number, from 1."""
    return enumerate((line for block in read_blocks(path, encoding, lines=True) for line in lines_of(block)), 1)
