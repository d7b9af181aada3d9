"""The objects of a JSON file, each with its line."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedloom.datasets.text import BLOCK, read_blocks
from fedloom.errors import InputError

#: The most characters that are held at once.
MAX_TEXT = 2**30

_DECODER = json.JSONDecoder()
_SPACE = re.compile(r"[\s\ufeff]*+(?P<comma>,[\s\ufeff]*+)?")  # Files joined with `cat` have marks in the middle.
_COMMENT = r"/\*(?s:.*?)\*/|(?://|#|```).*+"
# Strings are matched too, so that what looks like a comment or a last comma inside them is passed over.
_NOT_JSON = re.compile(rf'("(?:[^"\\\n]++|\\.)*+"?)|{_COMMENT}|(/\*(?s:.*))|,(?=(?:\s|{_COMMENT})*+[]}}])')


def read_json(path: Path, encoding: str | None = None) -> Iterator[tuple[int, dict[str, Any]]]:
    """Those of an array, or of JSON Lines. Plain JSON is read a block at a time."""
    blocks, text, at, line = read_blocks(path, encoding), "", 0, 1
    last, in_array, tidied = "", False, False
    while True:
        if len(text) - at < BLOCK // 2 and (block := next(blocks, "")):
            text, at = text[at:] + block, 0
            continue
        gap: Any = _SPACE.match(text, at)
        start, mark = gap.end(), text[gap.end() : gap.end() + 1]
        here = line + text.count("\n", at, start)
        try:
            value, end = ({}, start + 1) if mark == "[]"[in_array] else _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            if block := _rest(blocks, path):  # The record is longer than a block, or else not plain JSON.
                text, at = text[at:] + block, 0
            elif mark and not tidied:  # Spaces take the place of comments and last commas, which keeps every place.
                text, tidied = text[:at] + _NOT_JSON.sub(_blanked, text[at:]), True
            elif mark or in_array:
                raise InputError(f"{path}, line {here}: {_explain(error, here, start)}") from None
            elif not last:
                raise InputError(f"{path} is empty. It should hold a JSON array, or an object on each line.") from None
            else:
                return
            continue
        except (RecursionError, ValueError):
            cause = "this record is nested too deeply, or has a number with thousands of digits."
            raise InputError(f"{path}, line {here}: {cause}") from None
        if mark == "[]"[in_array]:
            in_array = not in_array
        elif mark != "{":
            raise InputError(f"{path}, line {here}: a record must be a JSON object, not {text[start:end]:.40}.")
        elif in_array and last == "{" and not gap["comma"]:
            raise InputError(f"{path}, line {here}: not valid JSON: a ',' is missing before this.")
        else:
            yield here, value
        line, at, last = here + text.count("\n", start, end), end, mark


def _blanked(found: re.Match[str]) -> str:
    return found[0] if found.lastindex else re.sub(".", " ", found[0])


def _rest(blocks: Iterator[str], path: Path) -> str:
    rest = [block for _, block in zip(range(MAX_TEXT // BLOCK), blocks, strict=False)]
    if next(blocks, ""):
        raise InputError(f"{path} has over {MAX_TEXT:,} characters, and a long or faulty record. Split it into files.")
    return "".join(rest)


def _explain(error: json.JSONDecodeError, line: int, start: int) -> str:
    if error.msg.startswith("Unterminated") or not error.doc[error.pos : error.pos + 80].strip("-+.eE \n"):
        return "the file ends too early. It is cut off: copy it again."
    line += error.doc.count("\n", start, error.pos)
    return f"this record is not valid JSON: {error.msg.removesuffix(' at')} at line {line}, column {error.colno}."
