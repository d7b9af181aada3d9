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
    """The objects of an array or of JSON Lines.

    Plain JSON is read a block at a time. The rest of the file is held at once from the first record on that is longer
    than half a block, or that has a comment or a trailing comma.
    """
    blocks = read_blocks(path, encoding)
    text = ""
    at = 0  # the place in `text` after the last record or bracket
    line = 1  # the line of that place
    previous = ""  # the first character of that record or bracket
    in_array = False
    is_tidied = False
    while True:
        if len(text) - at < BLOCK // 2:
            block = next(blocks, "")
            if block:
                text = text[at:] + block
                at = 0
                continue

        gap = _SPACE.match(text, at)
        assert gap is not None
        start = gap.end()
        start_line = line + text.count("\n", at, start)
        character = text[start : start + 1]
        is_bracket = character == ("]" if in_array else "[")
        try:
            value, end = ({}, start + 1) if is_bracket else _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            if rest := _read_rest(blocks, path):
                text = text[at:] + rest
                at = 0
            elif character and not is_tidied:
                text = text[:at] + _NOT_JSON.sub(_blanked, text[at:])
                is_tidied = True
            elif character or in_array:
                raise InputError(f"{path}, line {start_line}: {_explain(error, start_line, start)}") from None
            elif not previous:
                raise InputError(f"{path} is empty. It should hold a JSON array, or an object on each line.") from None
            else:
                return
            continue
        except (RecursionError, ValueError):
            cause = "this record is nested too deeply, or has a number with thousands of digits."
            raise InputError(f"{path}, line {start_line}: {cause}") from None

        if is_bracket:
            in_array = not in_array
        elif character != "{":
            raise InputError(f"{path}, line {start_line}: a record must be a JSON object, not {text[start:end]:.40}.")
        elif in_array and previous == "{" and not gap["comma"]:
            raise InputError(f"{path}, line {start_line}: not valid JSON: a ',' is missing before this.")
        else:
            yield start_line, value
        line = start_line + text.count("\n", start, end)
        at = end
        previous = character


def _blanked(found: re.Match[str]) -> str:
    """Spaces take the place of a comment or a trailing comma, so that lines and columns stay as they are."""
    is_kept = found.lastindex is not None  # a string, or a comment that is never closed
    return found[0] if is_kept else re.sub(".", " ", found[0])


def _read_rest(blocks: Iterator[str], path: Path) -> str:
    rest = []
    length = 0
    for block in blocks:
        rest.append(block)
        length += len(block)
        if length > MAX_TEXT:
            raise InputError(
                f"{path} has over {MAX_TEXT:,} characters, and a long or faulty record. Split it into files."
            )
    return "".join(rest)


def _explain(error: json.JSONDecodeError, line: int, start: int) -> str:
    if error.msg.startswith("Unterminated") or not error.doc[error.pos : error.pos + 80].strip("-+.eE \n"):
        return "the file ends too early. It is cut off: copy it again."
    line += error.doc.count("\n", start, error.pos)
    return f"this record is not valid JSON: {error.msg.removesuffix(' at')} at line {line}, column {error.colno}."
