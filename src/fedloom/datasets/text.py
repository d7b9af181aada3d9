"""Text files as people save them: plain or gzipped, UTF-8, -16 or -32, with any line ending."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from fedloom.errors import InputError, not_found

#: The most characters in a line of a file that is read line by line, and in a file that is read whole.
MAX_LINE = 2**26
MAX_TEXT = 2**30

_UNDECODED = re.compile("[\udc80-\udcff]")
_ARCHIVES = {b"PK\x03\x04": "zip or Excel", b"BZh91AY": "bzip2", b"\xfd7zXZ": "xz", b"(\xb5/\xfd": "zstd"}


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """A binary stream with `peek`, unpacked if the content is gzip. A failed read is an `InputError`."""
    try:
        with ExitStack() as stack:
            stream: Any = stack.enter_context(open(path, "rb"))
            if stream.peek(2).startswith(b"\x1f\x8b"):
                stream = stack.enter_context(gzip.open(stream))
            yield stream
    except FileNotFoundError:
        raise InputError(not_found(path)) from None
    except (EOFError, gzip.BadGzipFile, zlib.error):
        raise InputError(f"{path} is cut off or damaged: it does not unpack. Copy it again.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}.") from None


def read_lines(path: Path, *, windows_1252: bool = False) -> Iterator[tuple[int, str]]:
    """Each line with its number, from 1. A line ends in "\\n", except perhaps the last.

    With `windows_1252`, a line that is not UTF-8 is read in that code page, as spreadsheets save it.
    """
    with _open_text(path) as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE + 1), ""), 1):
            if len(line) > MAX_LINE:
                raise InputError(
                    f"{path}, line {number}: a line may have at most {MAX_LINE:,} characters. "
                    "Put each record on a line of its own."
                )
            if windows_1252 and _UNDECODED.search(line):
                line = line.encode(errors="surrogateescape").decode("cp1252", errors="surrogateescape")
            _check_decoded(line, path, number)
            yield number, line


def read_text(path: Path) -> str:
    """The whole file, with "\\n" for every line ending."""
    pieces: list[str] = []
    size = 0
    with _open_text(path) as stream:
        while piece := stream.read(2**22):
            size += len(piece)
            if size > MAX_TEXT:
                raise InputError(f"{path} has more than {MAX_TEXT:,} characters. Split it into several files.")
            pieces.append(piece)
            if "\0" in piece:
                break
    text = "".join(pieces)
    _check_decoded(text, path, 1)
    return text


@contextmanager
def _open_text(path: Path) -> Iterator[IO[str]]:
    with open_bytes(path) as stream:
        head = stream.peek(8)[:8]
        for magic, kind in _ARCHIVES.items():
            if head.startswith(magic):
                raise InputError(f"{path} is a {kind} file. Save it as plain or gzipped text.")
        encoding = _encoding(head)
        errors = "surrogateescape" if encoding == "utf-8-sig" else "strict"
        try:
            yield io.TextIOWrapper(stream, encoding, errors)
        except UnicodeError:
            raise InputError(f"{path} is cut off, or is not text. Save it again as UTF-8.") from None


def _encoding(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # With no mark, the zero byte beside an ASCII first character gives UTF-16 away.
    zeros = [byte == 0 for byte in head[:2]]
    if zeros == [False, True]:
        return "utf-16-le"
    return "utf-16-be" if zeros == [True, False] else "utf-8-sig"


def _check_decoded(text: str, path: Path, first_line: int) -> None:
    at = text.find("\0")
    if at < 0 and not text.isascii() and (found := _UNDECODED.search(text)):
        at = found.start()
    if at >= 0:
        line = first_line + text.count("\n", 0, at)
        raise InputError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.")
