"""JSON objects from a file, each with its place, for messages."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedloom.datasets.text import read_text
from fedloom.errors import InputError

_SPACE = re.compile(r"[\s\ufeff]*")  # Files that were joined with `cat` have marks in the middle.
_DECODER = json.JSONDecoder()
# Strings are matched too, so that what looks like a comment or a comma inside them is passed over.
_STRING = r'"(?:[^"\\\n]++|\\.)*+"?'
_COMMENT = re.compile(rf"{_STRING}|/\*(?s:(?P<inside>.*?)\*/|.*)|(?P<rest>(?://|#|```).*)")
_LAST_COMMA = re.compile(rf"{_STRING}|(?P<comma>,)(?=\s*+[]}}])")


@dataclass(frozen=True, slots=True)
class Record:
    fields: dict[str, Any]
    path: Path
    line: int

    @property
    def where(self) -> str:
        return f"{self.path}, line {self.line}"


def read_records(path: Path) -> Iterator[Record]:
    """The objects of a JSON array or of JSON Lines. A file of one object gives one record.

    Comments, trailing commas and a Markdown code fence are passed over.
    """
    cursor = _Cursor(read_text(path), path)
    if not cursor.peek():
        raise InputError(f"{path} is empty. It should hold a JSON array, or a JSON object on each line.")
    while cursor.peek():
        if cursor.take("["):
            yield from _array(cursor)
        else:
            yield cursor.record()
            cursor.take(",")


def _array(cursor: "_Cursor") -> Iterator[Record]:
    while not cursor.take("]"):
        if not cursor.peek():
            raise cursor.error("the file ends inside its array. It is cut off: copy it again.")
        yield cursor.record()
        if not cursor.take(",") and cursor.peek() not in ("]", ""):
            raise cursor.error("not valid JSON: a ',' is missing before this.")


def _blank(found: re.Match[str]) -> str:
    return re.sub(".", " ", found[0]) if found.lastgroup else found[0]


class _Cursor:
    def __init__(self, text: str, path: Path):
        self.text, self.path = text, path
        self.at, self.line = 0, 1
        self._tidied = False

    def peek(self) -> str:
        """The next character that is not space or a comment, or "" at the end."""
        if space := _SPACE.match(self.text, self.at):
            self._move(space.end())
        if self.text.startswith(("/", "#", "`"), self.at) and self._tidy():
            return self.peek()
        return self.text[self.at : self.at + 1]

    def take(self, mark: str) -> bool:
        found = self.peek() == mark
        self.at += found
        return found

    def record(self) -> Record:
        try:
            value, end = _DECODER.raw_decode(self.text, self.at)
        except json.JSONDecodeError as error:
            if self._tidy():
                return self.record()
            raise self.error(self._explain(error)) from None
        except RecursionError:
            raise self.error("this record is nested too deeply. Keep it under 100 levels.") from None
        except ValueError:
            raise self.error("this record has a number with thousands of digits.") from None
        if not isinstance(value, dict):
            raise self.error(f"a record must be a JSON object, {{...}}, not {json.dumps(value)[:40]}.")
        record = Record(value, self.path, self.line)
        self._move(end)
        return record

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.path}, line {self.line}: {cause}")

    def _tidy(self) -> bool:
        """Put spaces for comments and trailing commas, which keeps every place. A clean file never needs it."""
        if self._tidied:
            return False
        self.text, self._tidied = _LAST_COMMA.sub(_blank, _COMMENT.sub(_blank, self.text)), True
        return True

    def _explain(self, error: json.JSONDecodeError) -> str:
        if error.msg.startswith("Unterminated") or not self.text[error.pos : error.pos + 80].strip("-+.eE \n"):
            return "the file ends inside this record. It is cut off: copy it again."
        cause = error.msg.removesuffix(" at")
        return f"this record is not valid JSON: {cause} at line {error.lineno}, column {error.colno}."

    def _move(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to
