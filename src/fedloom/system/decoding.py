"""Bytes as text, in the encoding that their byte-order mark names or in the first of a list that fits."""

import codecs
from collections.abc import Sequence
from typing import NamedTuple

UTF_8 = "utf-8"
#: What Excel and Notepad call ANSI in Western Europe and the Americas.
WINDOWS_1252 = "cp1252"

#: Every byte is valid in it. At the end of the list, it keeps the library from going on to guess with chardet.
_NEVER_FAILS = "iso8859-1"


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
