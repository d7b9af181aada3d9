"""Bytes as text, in the encoding that their byte-order mark names or in the first of a list that fits."""

import codecs
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fedloom.errors import InputError

UTF_8 = "utf-8"
#: What Excel and Notepad call ANSI in Western Europe and the Americas.
WINDOWS_1252 = "cp1252"

#: Every byte is valid in it. At the end of the list, it keeps the library from going on to guess with chardet.
_NEVER_FAILS = "iso8859-1"
#: How UTF-8 begins any character that is not ASCII.
_START_OF_UTF_8 = re.compile(rb"[\xc2-\xf4][\x80-\xbf]")


class Decoded(NamedTuple):
    #: None if the bytes are not valid in `encoding`.
    text: str | None
    #: The one that the mark names, or else the first that fits, or else the first of the list.
    encoding: str


def decode(content: bytes, encodings: Sequence[str]) -> Decoded:
    if content.isascii() and encodings[0] == UTF_8:
        return Decoded(content.decode(), UTF_8)  # Most files are ASCII, and the import below takes 0.1 s.

    from bs4 import UnicodeDammit

    allowed = [codecs.lookup(name).name for name in encodings]
    result = UnicodeDammit(content, user_encodings=[*allowed, _NEVER_FAILS])
    if result.detector.sniffed_encoding:
        allowed = [result.detector.sniffed_encoding]
    if result.original_encoding in allowed:
        return Decoded(result.unicode_markup, result.original_encoding)
    return Decoded(None, allowed[0])


def refuse_lines_in_utf8(content: bytes, path: Path, first_line: int = 1) -> None:
    """For text that is read as Windows-1252, which takes UTF-8 without an error, and garbles it."""
    if not _START_OF_UTF_8.search(content):
        return
    for number, line in enumerate(content.splitlines(), first_line):
        if _START_OF_UTF_8.search(line) and decode(line, [UTF_8]).text:
            raise InputError(
                f"{path}, line {number}: this line is UTF-8, and others are not. "
                "Mend the letters that an editor shows wrongly, and save the file as UTF-8."
            )
