"""Documents as one stream of tokens, and that stream as sequences of one length."""

import json
import math
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import ConcatDataset, Dataset

from fedloom.datasets.fields import lowered, note_unused, renamed
from fedloom.datasets.folders import (
    data_files,
    is_about_data,
    refuse_loop,
    stem_of,
    visible_entries,
    warn_of_unread,
)
from fedloom.datasets.mapped import Arrays, parse_once
from fedloom.datasets.messages import text_of
from fedloom.datasets.partition import Labels
from fedloom.datasets.persons import numbered, person_in, with_person_ids
from fedloom.datasets.records import SUFFIXES, DataRecord, RecordsInUse, has_records, read_records
from fedloom.datasets.reporting import note
from fedloom.datasets.text import read_lines
from fedloom.errors import InputError
from fedloom.tasks.llm.chat import tokenizer_digest
from fedloom.tasks.llm.encoder import Encoder

_ENDINGS = (".txt", ".text", ".md", *SUFFIXES)
#: A tokenizer needs a hundred times its input's memory, so a long file goes in pieces of about this many characters.
_PIECE = 2**18


def sources_at(path: Path) -> dict[str, list[Path]]:
    """By name: one file, or each of a folder's files, and each of its subfolders with all the files below it."""
    if not path.is_dir():
        return {stem_of(path, _ENDINGS): [path]}
    unread: list[Path] = []
    named: dict[str, list[Path]] = {}
    for entry, files in _entries(path, unread):
        name = entry.name if entry.is_dir() else stem_of(entry, _ENDINGS)
        if name in named:
            raise InputError(f"{named[name][0]} and {entry} would both be '{name}'. Move or rename one.")
        named[name] = files
    if not named:
        raise InputError(f"{path} holds no {', '.join(_ENDINGS)} file. Name the folder that does, or one file.")
    warn_of_unread(unread, f"A file is read if it ends in {', '.join(_ENDINGS)}, and is no copy of another.")
    return named


def _entries(folder: Path, unread: list[Path]) -> Iterator[tuple[Path, list[Path]]]:
    refuse_loop(folder)
    readable = set(data_files(folder, _ENDINGS))
    for entry in visible_entries(folder):
        if entry in readable and not is_about_data(entry):
            yield entry, [entry]
        elif not entry.is_dir():
            unread.append(entry)
        elif files := [file for _, below in _entries(entry, unread) for file in below]:
            yield entry, files


class _Document(NamedTuple):
    file: int
    #: Its number in the file, since one line may hold several.
    place: int
    where: str
    label: str
    person: str


@dataclass(frozen=True)
class DocumentReader:
    """How files become documents. `column` is the field that labels a record, if labels are needed.

    `person` is the field that says whose it is.
    """

    fields: Mapping[str, list[str]]
    encoding: str | None
    column: str | None = None
    person: str | None = None
    in_use: Mapping[Path, RecordsInUse] = field(default_factory=dict)
    #: Whether a record that cannot be read is left out. Otherwise it is an error.
    is_quiet: bool = False

    @property
    def names(self) -> set[str]:
        return {"text", *self.fields.get("text", ())}

    def tokenised(self, files: Sequence[Path], tokenizer: Any) -> Arrays:
        """The files' documents, as these arrays:

        - `tokens`, with the end token after each document;
        - `spans`, where each document starts and stops among them;
        - `files`, the number of each document's file;
        - `names` and `codes`, the documents' `Labels`;
        - `persons`, a number for each document's person.
        """
        return parse_once(files, (self, tokenizer_digest(tokenizer)), lambda: self._parse(files, tokenizer))

    def _parse(self, files: Sequence[Path], tokenizer: Any) -> Arrays:
        tokens = array("H" if max(tokenizer.get_vocab().values()) < 2**16 else "I")
        spans = array("q")
        numbers = array("q")
        labels = Labels()
        persons = Labels()
        encoder = Encoder(tokenizer)
        end_id = tokenizer.eos_token_id
        encoded = encoder.map(lambda piece: encoder(piece[1]), self._pieces(files), lambda piece: len(piece[1]))
        for document, pieces in groupby(encoded, key=lambda found: found[0][0]):
            start = len(tokens)
            for _, ids in pieces:
                tokens.frombytes(ids.astype(tokens.typecode).tobytes())
            if len(tokens) == start:
                note("this document is empty, and is left out.", document.where)
                continue
            tokens.append(end_id)
            spans.extend((start, len(tokens)))
            numbers.append(document.file)
            labels.add(document.label)
            persons.add(document.person)
        found = {"tokens": np.asarray(tokens), "spans": np.asarray(spans).reshape(-1, 2), "files": np.asarray(numbers)}
        return found | labels.arrays() | {"persons": persons.codes()}

    def _pieces(self, files: Sequence[Path]) -> Iterator[tuple[_Document, str]]:
        for number, file in enumerate(files):
            for place, (where, pieces, label, person) in enumerate(self._documents(file)):
                document = _Document(number, place, where, label, person)
                yield from ((document, piece) for piece in pieces)

    def _documents(self, file: Path) -> Iterator[tuple[str, Iterable[str], str, str]]:
        """Each document's place, its text in pieces, its label and its person."""
        if not has_records(file):
            if self.column:
                raise InputError(f"{file} is plain text, with no '{self.column}' to be grouped by. Use partition: iid.")
            if self.person:
                raise InputError(f"{file} is plain text, and task.person needs records. Convert it to JSON lines.")
            yield str(file), _in_pieces(line for _, line in read_lines(file, self.encoding)), "", ""
            return
        records = read_records(file, self.encoding, self.names)
        for record in self.in_use[file].among(records) if file in self.in_use else records:
            try:
                yield self._document(record)
            except InputError as error:
                if not self.is_quiet:
                    raise
                why = str(error).removeprefix(f"{record.where}: ")
                note(f"{why} It is left out, and the job's master is not told.", record.where)

    def _document(self, record: DataRecord) -> tuple[str, Iterable[str], str, str]:
        fields = lowered(renamed(record, self.fields).fields)
        where = record.where
        if "text" not in fields:
            raise _missing_field("text", "task.fields.text", fields, where)
        if self.column and fields.get(self.column) is None:
            raise _missing_field(self.column, "task.partition.column", fields, where)
        text = text_of(fields["text"], "text", where)
        note_unused(fields, ("text", self.column, self.person), [text], where)
        label = str(fields[self.column]).strip() if self.column else ""
        person = person_in(fields, self.person, where) if self.person else ""
        return where, _in_pieces(text.splitlines(keepends=True)), label, person


def _missing_field(name: str, key: str, fields: Mapping[str, Any], where: str) -> InputError:
    known = json.dumps(list(fields))[:200]
    return InputError(f"{where}: this record has no '{name}'. Its fields are {known}. Set {key}.")


def _in_pieces(lines: Iterable[str]) -> Iterator[str]:
    held: list[str] = []
    size = 0
    for line in lines:
        # Cut before a line that begins with a word, where hardly any tokenizer has a token across the cut.
        if size >= _PIECE and (not line[0].isspace() or size >= 4 * _PIECE):
            yield "".join(held)
            held = []
            size = 0
        held.append(line)
        size += len(line)
    yield "".join(held)


class Packed(Dataset):
    """Stretches of `tokens`, joined and cut into sequences. Every token is a target once.

    An item is `length` targets, or fewer at the very end, after the token that comes before them.
    `first` stands before the very first target.
    """

    def __init__(self, tokens: np.ndarray, spans: np.ndarray, length: int, first: int) -> None:
        self._tokens = tokens
        self._spans = spans
        self._length = length
        self._first = first
        self._ends = np.cumsum(spans[:, 1] - spans[:, 0])
        self.size = int(self._ends[-1]) if len(spans) else 0

    def __len__(self) -> int:
        return math.ceil(self.size / self._length)

    def __getitem__(self, index: int) -> np.ndarray:
        if not 0 <= index < len(self):
            raise IndexError(index)
        places = np.arange(index * self._length - 1, min((index + 1) * self._length, self.size))
        span = self._ends.searchsorted(places, side="right")
        ids = self._tokens[self._spans[span, 1] - (self._ends[span] - places)].astype(np.int64)
        if not index:
            ids[0] = self._first
        return ids


def packed_by_person(tokens: np.ndarray, spans: np.ndarray, persons: np.ndarray, length: int, first: int) -> Dataset:
    """As `Packed`, but no sequence has tokens of two persons."""
    owners, firsts = numbered(persons)
    each = np.split(spans[np.argsort(owners, kind="stable")], np.bincount(owners).cumsum()[:-1])
    parts = [Packed(tokens, own, length, first) for own in each]
    return with_person_ids(ConcatDataset(parts), np.repeat(persons[firsts], [len(part) for part in parts]))


def cut_at(spans: np.ndarray, place: int) -> tuple[np.ndarray, np.ndarray]:
    """The parts of `spans` before a place in the stream, and those from it on. Some may be empty."""
    return spans.clip(max=place), spans.clip(min=place)
