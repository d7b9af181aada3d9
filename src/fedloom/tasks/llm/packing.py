"""Documents as one stream of tokens, and that stream as sequences of one length."""

import hashlib
import json
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from fedloom.datasets.folders import data_files, unpacked_name, visible_entries
from fedloom.datasets.mapped import Arrays, parse_once
from fedloom.datasets.records import Record, read_records
from fedloom.datasets.text import read_lines
from fedloom.errors import InputError

_PLAIN, _RECORDS = (".txt", ".text", ".md"), (".json", ".jsonl", ".ndjson")
#: A tokenizer needs a hundred times its input's memory, so a long file goes in pieces of about this many characters.
_PIECE = 2**18
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")

log = logging.getLogger(__name__)


def sources_at(path: Path) -> dict[str, list[Path]]:
    """By name: one file, or each of a folder's files, and each of its subfolders with all the files below it."""
    if not path.is_dir():
        return {_name(path): [path]}
    unread: list[Path] = []
    named: dict[str, list[Path]] = {}
    for entry, files in _entries(path, unread):
        if named.setdefault(name := entry.name if entry.is_dir() else _name(entry), files) is not files:
            raise InputError(f"{named[name][0]} and {entry} would both be '{name}'. Move or rename one.")
    endings = ", ".join(_PLAIN + _RECORDS)
    if not named:
        raise InputError(f"{path} holds no file that ends in {endings}. Name the folder that does, or one file.")
    if unread:
        log.warning("%d files are not read, since they end in none of %s (first: %s).", len(unread), endings, unread[0])
    return named


def _entries(folder: Path, unread: list[Path]) -> Iterator[tuple[Path, list[Path]]]:
    readable = set(data_files(folder, _PLAIN + _RECORDS))
    for entry in visible_entries(folder):
        if entry in readable:
            yield entry, [entry]
        elif not entry.is_dir():
            unread.append(entry)
        elif entry.resolve() in (above.resolve() for above in entry.parents):
            raise InputError(f"{entry} is a link to a folder above it. Remove the link.")
        elif files := [file for _, below in _entries(entry, unread) for file in below]:
            yield entry, files


def _name(file: Path) -> str:
    return Path(unpacked_name(file)).stem


@dataclass(frozen=True)
class Documents:
    """The tokens of some files. Every document ends with the end token."""

    tokens: np.ndarray
    #: For each document: where it starts and stops, the number of its file, and its label if one was asked for.
    spans: np.ndarray
    files: np.ndarray
    labels: np.ndarray

    @classmethod
    def read(cls, files: Sequence[Path], tokenizer: Any, column: str | None) -> "Documents":
        rules = hashlib.sha256(tokenizer.backend_tokenizer.to_str().encode()).hexdigest()
        settings = "text", rules, tokenizer.eos_token_id, column
        arrays = parse_once(files, settings, lambda: _tokenised(files, tokenizer, column))
        if len(empty := arrays["empty"]):
            log.warning("%d documents are empty and left out (first: %s).", arrays["empties"][0], empty[0])
        return cls(arrays["tokens"], arrays["spans"], arrays["files"], arrays["labels"])


def _tokenised(files: Sequence[Path], tokenizer: Any, column: str | None) -> Arrays:
    dtype = np.min_scalar_type(len(tokenizer))
    pieces, spans, numbers, labels, empty = [np.zeros(0, dtype)], [], [], [], []
    size = 0
    for number, file in enumerate(files):
        for where, texts, label in _documents(file, column):
            own = [np.array(tokenizer.encode(text, add_special_tokens=False, verbose=False), dtype) for text in texts]
            if not (length := sum(map(len, own))):
                empty.append(where)
                continue
            pieces += [*own, np.array([tokenizer.eos_token_id], dtype)]
            spans.append((size, size := size + length + 1))
            numbers.append(number)
            labels.append(label)
    return {
        "tokens": np.concatenate(pieces),
        "spans": np.array(spans, np.int64).reshape(-1, 2),
        "files": np.array(numbers, np.int64),
        "labels": np.array(labels, str),
        "empty": np.array(empty[:1], str),
        "empties": np.array([len(empty)]),
    }


def _documents(file: Path, column: str | None) -> Iterator[tuple[str, Iterator[str], str]]:
    """Each document's place, its text in pieces, and its label."""
    if unpacked_name(file).lower().endswith(_RECORDS):
        for record in read_records(file):
            if not isinstance(text := _field(record, "text"), str):
                raise InputError(f"{record.where}: 'text' must be a string, not {json.dumps(text)[:40]}.")
            if _HALF_CHARACTER.search(text):
                raise InputError(f"{record.where}: 'text' has half of a character, as in \\ud800. Mend or remove it.")
            yield record.where, iter([text]), str(_field(record, column)).strip() if column else ""
    elif column:
        raise InputError(f"{file} is plain text, with no '{column}' to be grouped by. Use partition: iid, or records.")
    else:
        yield str(file), _in_pieces(file), ""


def _field(record: Record, name: str) -> Any:
    fields = {key.strip().lower(): value for key, value in record.fields.items()}
    if fields.get(name) is None:
        raise InputError(
            f"{record.where}: this record has no '{name}'. Its fields are {json.dumps(list(fields))[:200]}."
        )
    return fields[name]


def _in_pieces(file: Path) -> Iterator[str]:
    lines: list[str] = []
    size = 0
    for _, line in read_lines(file):
        # Before a line that begins with a word, where hardly any tokenizer has a token across the cut.
        if size >= _PIECE and (not line[0].isspace() or size >= 4 * _PIECE):
            yield "".join(lines)
            lines, size = [], 0
        lines.append(line)
        size += len(line)
    yield "".join(lines)


class Packed(Dataset):
    """Stretches of `tokens`, joined and cut into sequences. Every token is a target once.

    An item is `length` targets, or fewer at the very end, after the token that comes before them.
    """

    def __init__(self, tokens: np.ndarray, spans: np.ndarray, length: int, first: int) -> None:
        self._tokens, self._spans, self._length, self._first = tokens, spans, length, first
        self._ends = np.cumsum(spans[:, 1] - spans[:, 0])
        self.size = int(self._ends[-1]) if len(spans) else 0

    def __len__(self) -> int:
        return -(-self.size // self._length)

    def __getitem__(self, index: int) -> np.ndarray:
        if not 0 <= index < len(self):
            raise IndexError(index)
        places = np.arange(index * self._length - 1, min((index + 1) * self._length, self.size))
        span = self._ends.searchsorted(places, side="right")
        ids = self._tokens[self._spans[span, 1] - (self._ends[span] - places)].astype(np.int64)
        if not index:
            ids[0] = self._first
        return ids


def cut_at(spans: np.ndarray, place: int) -> tuple[np.ndarray, np.ndarray]:
    """The parts of `spans` before a place in the stream, and those from it on. Some may be empty."""
    return spans.clip(max=place), spans.clip(min=place)
