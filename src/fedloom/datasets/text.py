"""From a file to its bytes, unpacked, and from those to text, a block at a time."""

import codecs
import io
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any
from zipfile import ZipFile

from pydantic import AfterValidator
from xopen import xopen

from fedloom.datasets.reporting import WatchedFile, note
from fedloom.errors import InputError, not_found
from fedloom.system.decoding import UTF_8, WINDOWS_1252, decode, refuse_lines_in_utf8

#: The bytes that are read at once.
BLOCK = 2**22
#: The most characters in a line, where a reader needs whole lines.
MAX_LINE = 2**26

#: A block is lengthened by up to this many bytes, so that the lines which show its encoding are whole.
_MAX_SAMPLE = 2**16
#: From the first byte that is not ASCII to the end of its line. A byte-order mark is known by four bytes.
_SAMPLE = re.compile(rb"[\x80-\xff].{0,3}[^\r\n]*", re.DOTALL)
#: A zero byte, or what the error handler "surrogateescape" makes of a byte that it cannot decode.
_NO_TEXT = re.compile("[\0\udc80-\udcff]")

log = logging.getLogger(__name__)


def _known(encoding: str) -> str:
    try:
        "a".encode(encoding)
    except LookupError:
        raise ValueError(f"{encoding!r:.40} is not an encoding. Name one such as cp1250, gbk or shift-jis") from None
    return encoding


Encoding = Annotated[str, AfterValidator(_known)]


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """The unpacked bytes, as a stream with `peek`. The file's content, and not its name, says how it is packed."""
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
    """The archive's files, without folders, hidden files and what macOS adds."""
    return [name for name in archive.namelist() if not re.search(r"/$|(^|/)(\.[^./]|__MACOSX)", name)]


def _unzipped(file: Any, path: Path) -> Any:
    if file.peek(4)[:4] != b"PK\3\4":
        return file
    archive = ZipFile(file)
    names = members(archive)
    if {"[Content_Types].xml", "mimetype"} & set(names):  # a workbook
        file.seek(0)
        return file
    if len(names) != 1:
        raise InputError(f"{path} holds {len(names)} files, and may hold only one. Unpack it, and name the folder.")
    return archive.open(names[0])


def read_blocks(path: Path, encoding: str | None = None, *, table: bool = False) -> Iterator[str]:
    """The text, with "\\n" for every line ending.

    A byte-order mark outranks `encoding`. With neither, the file is UTF-8, though a `table` may be Windows-1252.
    """
    if encoding:
        encodings = [encoding]
    elif table:
        encodings = [UTF_8, WINDOWS_1252]
    else:
        encodings = [UTF_8]

    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line = 1
    is_chosen = False
    at_end = False
    with open_bytes(path) as stream:
        while not at_end:
            content = stream.read(BLOCK)
            at_end = not content
            if len(encodings) > 1:
                content += stream.readline(_MAX_SAMPLE)
            if not is_chosen:
                chosen = _choose_encoding(content, encodings, path, line)
                decoder = codecs.getincrementaldecoder(chosen)("surrogateescape")
                # ASCII reads alike in UTF-8 and in Windows-1252, so it leaves the choice open.
                is_chosen = len(encodings) == 1 or not content.isascii()
            block = newlines.decode(decoder.decode(content, at_end), at_end)
            if line == 1:
                block = block.removeprefix("\N{BYTE ORDER MARK}")
            # A block with zero bytes is no text at all, which the next check says.
            if chosen == WINDOWS_1252 and not encoding and "\0" not in block:
                refuse_lines_in_utf8(content, path, line)
            _refuse_other_than_text(block, chosen, path, line)
            line += block.count("\n")
            if block:
                yield block


def _choose_encoding(content: bytes, encodings: Sequence[str], path: Path, line: int) -> str:
    """The first line that is not ASCII decides for the rest of the file. `content` begins on `line`."""
    found = None if content.isascii() else _SAMPLE.search(content)
    if not found:
        return encodings[0]
    sample = content[: found.end()]
    chosen = decode(sample, encodings).encoding
    line += len(content[: found.start() + 1].splitlines()) - 1
    if chosen == WINDOWS_1252 and len(encodings) > 1:
        log.info("%s, line %d: read as Windows-1252. If letters come out wrong, set task.encoding.", path, line)
    elif not chosen.startswith("utf") and decode(sample, [UTF_8]).text:
        note(f"this looks like UTF-8, but is read as {encodings[0]}. Check task.encoding.", f"{path}, line {line}")
    return chosen


def _refuse_other_than_text(block: str, encoding: str, path: Path, line: int) -> None:
    if block.isascii() and "\0" not in block:  # Much quicker than the search.
        return
    found = _NO_TEXT.search(block)
    if not found:
        return
    line += block.count("\n", 0, found.start())
    if "\0" in block[found.start() : found.start() + _MAX_SAMPLE]:
        raise InputError(
            f"{path}, line {line}: this is no text, since it has zero bytes. The file is cut off or damaged, or of a "
            "kind that is not read here, such as tar, a pickle or Stata's. Unpack it, or save it as UTF-8 text. "
            "For UTF-16 with no byte-order mark, set task.encoding to utf-16-le."
        )
    name = "UTF-8" if encoding == UTF_8 else encoding
    raise InputError(f"{path}, line {line}: this is not {name} text. Save the file as UTF-8, or set task.encoding.")


def read_whole_lines(path: Path, encoding: str | None = None, *, table: bool = False) -> Iterator[str]:
    """As `read_blocks`, but no line is split between two blocks."""
    unfinished = ""
    for block in read_blocks(path, encoding, table=table):
        lines, newline, rest = block.rpartition("\n")
        if newline:
            yield unfinished + lines + newline
            unfinished = ""
        unfinished += rest
        if len(unfinished) > MAX_LINE:
            raise InputError(f"{path} has a line of over {MAX_LINE:,} characters. Break it into several.")
    if unfinished:
        yield unfinished


def read_lines(path: Path, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Each line with its number, from 1."""
    lines = (line for block in read_whole_lines(path, encoding) for line in io.StringIO(block))
    return enumerate(lines, 1)
