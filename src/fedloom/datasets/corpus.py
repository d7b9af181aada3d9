"""Conversations dealt out to clients, to their validation sets and to the test set.

A first pass over the files counts the examples and takes their labels. From then on an example is its number.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from fedloom.datasets.conversations import Conversation
from fedloom.datasets.copies import refuse_copies
from fedloom.datasets.fields import NAMES, lowered, renamed, sources_in
from fedloom.datasets.folders import stem_of, tables_in
from fedloom.datasets.mapped import Arrays, parse_once
from fedloom.datasets.partition import Labels, Partition
from fedloom.datasets.persons import numbered, person_field, person_in
from fedloom.datasets.records import (
    JSON_SUFFIXES,
    SUFFIXES,
    TABLE_SUFFIXES,
    DataRecord,
    RecordChoice,
    RecordFiles,
    RecordsInUse,
    read_records,
)
from fedloom.datasets.reporting import note, reporting
from fedloom.datasets.subsets import consecutive
from fedloom.datasets.text import read_lines
from fedloom.errors import InputError, suggest

Groups = dict[str, list[Conversation]]
_NOBODY = 0


def files_at(path: Path, apart_from: Path | None = None, fits: Callable[[Path], bool] = bool) -> dict[str, Path]:
    """By name: one file, a folder's files, or the tasks that a Natural Instructions split lists."""
    if path.is_dir():
        files = tables_in(path, JSON_SUFFIXES, TABLE_SUFFIXES, [apart_from] if apart_from else [], fits)
        if not files:
            raise InputError(f"{path} holds no {', '.join(SUFFIXES)} file. Name the folder that does, or one file.")
    elif path.suffix.lower() == ".txt":
        files = _listed(path) or [path]
    else:
        files = [path]
    named: dict[str, Path] = {}
    for file in sorted(files):
        name = stem_of(file, SUFFIXES)
        if named.setdefault(name, file) != file:
            raise InputError(f"{named[name]} and {file} would both be '{name}'. Move or rename one.")
    return named


def _listed(split: Path) -> list[Path]:
    """The files of the tasks in a list, which are beside it or in a `tasks` folder above it."""
    folders = [split.parent, *(folder / "tasks" for folder in split.absolute().parents[:3])]
    files = []
    for number, line in read_lines(split):
        name = line.strip().removesuffix(".gz").removesuffix(".json")
        if name.startswith(("{", "[")):  # JSON under another name
            return []
        if not name or name.startswith("#"):
            continue
        places = (folder / f"{name[:200]}.json{packed}" for folder in folders for packed in ("", ".gz"))
        file = next(filter(Path.is_file, places), None)
        if not file:
            raise InputError(
                f"{split}, line {number}: the task {name[:200]!r} has no .json file beside this list, "
                "or in a 'tasks' folder above it. Add the file, or remove the line."
            )
        files.append(file)
    return files


def cache_name(function: Callable[..., Any]) -> str | None:
    """What stands for a function in the cache. None for a user's own, which may change while the files do not."""
    module = getattr(function, "__module__", None) or ""
    return f"{module}.{function.__qualname__}" if module.startswith("fedloom.") else None


@dataclass(frozen=True)
class CorpusFiles:
    """Files of conversations, and how to read them."""

    files: list[Path]
    read: Callable[[DataRecord], Iterable[Conversation]]
    fields: Mapping[str, list[str]]
    encoding: str | None
    in_use: Mapping[Path, RecordsInUse] = field(default_factory=dict)

    @property
    def names(self) -> set[str]:
        return {name for listed in (*NAMES.values(), *self.fields.values()) for name in listed}

    def fits(self, file: Path) -> bool:
        """Whether the file's first record has any field of a conversation."""
        with reporting([]):
            first = next(read_records(file, self.encoding, self.names), None)
        if first is None:
            return False
        names = lowered(first.fields).keys() - {"label"}  # Many other tables have a label too.
        return not self.names.isdisjoint(names)

    def examples(self, file: Path) -> Iterator[Conversation]:
        records = read_records(file, self.encoding, self.names)
        for record in self.in_use[file].among(records) if file in self.in_use else records:
            yield from self.read(renamed(record, self.fields) if self.fields else record)

    def parse_once(self, settings: object, parse: Callable[[], Arrays], *, keep: bool = True, again: bool) -> Arrays:
        """A pass that comes `again` does not repeat the first one's warnings."""
        reader = cache_name(self.read)
        settings = reader, self.fields, self.encoding, self.in_use, settings
        return parse_once(self.files, settings, parse, keep=keep and reader is not None, quiet=again)


@dataclass(frozen=True)
class Selection:
    """Some of a source's examples, in groups."""

    source: CorpusFiles
    #: The numbers of each group's examples, in rising order.
    groups: Mapping[str, np.ndarray]
    #: The person of each of the source's examples, if the task names them.
    persons: np.ndarray | None = None

    def persons_of(self, numbers: np.ndarray) -> np.ndarray | None:
        return None if self.persons is None else self.persons[numbers]

    def at_most(self, size: int | None) -> Self:
        """So many examples of each group, or so many persons."""
        groups = {name: draw(numbers, size, self.persons_of(numbers))[0] for name, numbers in self.groups.items()}
        return replace(self, groups=groups)

    @cached_property
    def numbers(self) -> np.ndarray:
        return np.sort(np.concatenate([np.empty(0, np.int64), *self.groups.values()]))

    def __iter__(self) -> Iterator[tuple[int, Conversation]]:
        """Each example with its number, in the order of the files."""
        examples = enumerate(example for file in self.source.files for example in self.source.examples(file))
        for wanted in self.numbers:
            found = next(((number, example) for number, example in examples if number == wanted), None)
            if not found:
                raise InputError(f"{self.source.files[-1]} or a file beside it changed while it was read. Run again.")
            yield found

    def load(self) -> Groups:
        with reporting(self.source.files):
            found = dict(iter(self))
        return {name: [found[number] for number in numbers] for name, numbers in self.groups.items()}


class Corpus:
    """Where a task's conversations are. Flawed ones are dealt out too, so that they can be counted."""

    def __init__(
        self,
        read: Callable[[DataRecord], Iterable[Conversation]],
        data: Path,
        test: Path | None = None,
        partition: Partition | None = None,
        holdout: str | int | list[str | int] | None = None,
        fields: Mapping[Any, str | list[str] | None] | None = None,
        encoding: str | None = None,
        person: str | None = None,
        needs_person: bool = True,
        choose: RecordChoice | None = None,
    ):
        if holdout is None:
            holdout = []
        names = holdout if isinstance(holdout, list) else [holdout]
        if test and names:
            raise InputError("task.test and task.holdout both name the test set. Remove one.")
        self.data = data
        self.test = test
        self.partition = partition
        self.holdout = [str(name) for name in names]
        self._source = CorpusFiles([], read, sources_in(fields or {}), encoding)
        self.person = person_field(person, self._source.names)
        self._needs_person = needs_person
        self._choose = choose
        column = partition.column if partition else None
        self._column = (column or "category").strip().lower()

    def clients(self) -> Selection:
        everything, index = self._data
        groups = everything.groups
        codes = index["codes"]
        if self.holdout:
            kept = ~np.isin(index["names"], self.holdout)[codes]
            groups = {name: own[kept[own]] for name, own in groups.items() if kept[own].any()}
        if not groups:
            raise InputError(f"{self.data} holds nothing but the test set. Check task.test and task.holdout.")
        if self.partition:
            pooled = np.concatenate(list(groups.values()))
            persons = everything.persons_of(pooled)
            if self.partition.needs_labels:
                parts = self.partition.by_names(index["names"], codes[pooled], persons)
            else:
                parts = self.partition.indices(len(pooled), persons=persons)
            groups = {client: pooled[rows] for client, rows in parts.items()}
        return replace(everything, groups=groups)

    def tests(self) -> Selection:
        """The test set, in a group for each file or for each held-out category."""
        if not self.holdout:
            return self._index(self._test_files if self.test else {}, None, labelled=False)[0]
        everything, index = self._data
        names = index["names"].tolist()
        for name in self.holdout:
            if name not in names:
                raise InputError(
                    f"task.holdout: no example in {self.data} has the {self._column} '{name}'. "
                    + suggest(name, names)[:300]
                )
        groups = {name: np.flatnonzero(index["codes"] == names.index(name)) for name in self.holdout}
        return replace(everything, groups=groups)

    @cached_property
    def _test_files(self) -> dict[str, Path]:
        assert self.test
        return files_at(self.test, fits=self._source.fits)

    @cached_property
    def _data(self) -> tuple[Selection, Arrays]:
        files = files_at(self.data, self.test if self.test != self.data else None, self._source.fits)
        if self.test and self.test.exists() and self.test.resolve() != self.data.resolve():
            # Test files may lie among the clients' files. A site need not have them.
            tests = {file.resolve() for file in self._test_files.values()}
            files = {name: file for name, file in files.items() if file.resolve() not in tests}
        needs_labels = self.partition is not None and self.partition.needs_labels
        everything, index = self._index(files, self.partition, bool(self.holdout) or needs_labels, self.person)
        if self.person and self.holdout:
            _hold_out_whole_persons(index, self.holdout)
        return everything, index

    def _index(
        self, files: dict[str, Path], partition: Partition | None, labelled: bool, person: str | None = None
    ) -> tuple[Selection, Arrays]:
        """The first pass: all examples in a group for each file, and the arrays of their `Labels` if `labelled`."""
        source = replace(self._source, files=list(files.values()))
        if self._choose:
            clients = {file: name for name, file in files.items()}
            by = self._column if partition and partition.name == "column" else None
            about = RecordFiles("conversations", clients, source.encoding, source.names, not partition, by, person)
            source = replace(source, in_use=self._choose(about))

        def parse() -> Arrays:
            labels = Labels()
            persons = Labels()
            persons.code("")  # it is the first, and so _NOBODY
            ends = []
            count = 0
            for file in source.files:
                count_before = count
                for example in source.examples(file):
                    count += 1
                    if labelled:
                        labels.add(self._label(example))
                    if person:
                        persons.add(self._person_of(example, person))
                if count == count_before:
                    note("this file has no examples.", file)
                ends.append(count)
            return labels.arrays() | {"ends": np.array(ends, np.int64), "persons": persons.codes()}

        index = source.parse_once((labelled and self._column, person, self._needs_person), parse, again=False)
        spans = consecutive(files, index["ends"])
        refuse_copies(files[name] for name, span in spans.items() if span)
        groups = {name: np.arange(span.start, span.stop) for name, span in spans.items()}
        if person:
            groups = {name: own[index["persons"][own] != _NOBODY] for name, own in groups.items()}
        return Selection(source, groups, index["persons"] if person else None), index

    def _person_of(self, example: Conversation, name: str) -> str:
        try:
            return person_in(example.fields, name, example.where)
        except InputError:
            if self._needs_person:
                raise
            note(f"this record has no '{name}', and is left out.", example.where)
            return ""

    def _label(self, example: Conversation) -> str:
        value = example.fields.get(self._column)
        if isinstance(value, list) and value:
            value = value[0]
        if value is None or not str(value).strip():
            raise InputError(
                f"{example.where}: this record has no '{self._column}' to be grouped by. Its fields are "
                f"{json.dumps(list(example.fields))[:200]}. Fill it in, or set task.partition.column."
            )
        return str(value).strip()


def _hold_out_whole_persons(index: Arrays, holdout: list[str]) -> None:
    """Give all examples of a person a held-out label, if any of them has one."""
    codes = index["codes"]
    persons = index["persons"]
    is_held = np.isin(index["names"], holdout)[codes]
    held_code = np.full(persons.max(initial=-1) + 1, -1)
    np.maximum.at(held_code, persons[is_held], codes[is_held])
    index["codes"] = np.where(~is_held & (held_code[persons] >= 0), held_code[persons], codes)


def draw(numbers: np.ndarray, size: int | None, persons: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """`size` of the numbers at random, or those of so many `persons`, and the rest, both in their old order.

    The draw ignores the job's seed, so that runs with different seeds are tested alike.
    """
    if size is None:
        return numbers, numbers[:0]
    owners = np.arange(len(numbers)) if persons is None else numbered(persons)[0]
    is_drawn = np.isin(owners, np.random.default_rng(0).permutation(owners.max(initial=-1) + 1)[:size])
    return numbers[is_drawn], numbers[~is_drawn]
