"""Conversations dealt out to clients, to their validation sets and to the test set."""

import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

import numpy as np

from fedloom.datasets.conversations import Conversation
from fedloom.datasets.partition import Partition
from fedloom.datasets.records import Record, read_records
from fedloom.datasets.text import read_lines
from fedloom.errors import InputError, suggest

_ENDING = re.compile(r"\.(json|jsonl|ndjson)(\.gz)?$", re.IGNORECASE)


def files_at(path: Path) -> dict[str, Path]:
    """By name: one file, a folder's JSON files, or the tasks that a Natural Instructions split lists."""
    if path.is_dir():
        files = [file for file in path.iterdir() if _ENDING.search(file.name) and file.name[0] != "."]
        if not files:
            raise InputError(f"{path} holds no .json or .jsonl file. Name the folder that does, or one file.")
    else:
        files = (path.suffix.lower() == ".txt" and _listed(path)) or [path]
    named: dict[str, Path] = {}
    for file in sorted(files):
        name = _ENDING.sub("", file.name)
        if named.setdefault(name, file) != file:
            raise InputError(f"{named[name]} and {file} would both be '{name}'. Move or rename one.")
    return named


def _listed(split: Path) -> list[Path]:
    """The files of the tasks in a list, which are beside it or in a `tasks` folder above it."""
    folders = [split.parent, *(folder / "tasks" for folder in split.absolute().parents[:3])]
    files = []
    for number, line in read_lines(split):
        name = _ENDING.sub("", line.strip())
        if name.startswith(("{", "[")):  # JSON under another name
            return []
        if not name or name.startswith("#"):
            continue
        places = (folder / f"{name[:200]}.json{packed}" for folder in folders for packed in ("", ".gz"))
        if not (file := next(filter(Path.is_file, places), None)):
            raise InputError(
                f"{split}, line {number}: the task {name[:200]!r} has no .json file beside this list, "
                "or in a 'tasks' folder above it. Add the file, or remove the line."
            )
        files.append(file)
    return files


T = TypeVar("T")
Groups = dict[str, list[Conversation]]


class Corpus:
    """Where a task's conversations are. Flawed ones are dealt out too, so that they can be counted."""

    def __init__(
        self,
        read: Callable[[Record], Iterable[Conversation]],
        data: Path,
        test: Path | None = None,
        partition: Partition | None = None,
        holdout: str | int | list[str | int] | None = None,
    ):
        names = holdout if isinstance(holdout, list) else [] if holdout is None else [holdout]
        if test and names:
            raise InputError("task.test and task.holdout both name the test set. Remove one.")
        self.read, self.data, self.test, self.partition = read, data, test, partition
        self.holdout = [str(name) for name in names]
        self._column = ((partition and partition.column) or "category").strip().lower()

    def clients(self) -> Groups:
        files = files_at(self.data)
        if self.test and self.test.exists() and self.test.resolve() != self.data.resolve():
            # Test files may lie among the clients' files. A site need not have them.
            tests = {file.resolve() for file in files_at(self.test).values()}
            files = {name: file for name, file in files.items() if file.resolve() not in tests}
        groups = self._read(files)
        if self.holdout:
            groups = {
                name: kept
                for name, group in groups.items()
                if (kept := [example for example in group if self._label(example) not in self.holdout])
            }
        if not groups:
            raise InputError(f"{self.data} holds nothing but the test set. Check task.test and task.holdout.")
        if not self.partition:
            return groups
        pooled = [example for group in groups.values() for example in group]
        labels = [self._label(example) for example in pooled] if self.partition.needs_labels else None
        parts = self.partition.indices(len(pooled), labels)
        return {client: [pooled[row] for row in rows] for client, rows in parts.items()}

    def tests(self) -> Groups:
        """By file, or by held-out category."""
        if not self.holdout:
            return self._read(files_at(self.test)) if self.test else {}
        categories: Groups = {}
        for group in self._read(files_at(self.data)).values():
            for example in group:
                categories.setdefault(self._label(example), []).append(example)
        for name in self.holdout:
            if name not in categories:
                raise InputError(
                    f"task.holdout: no example in {self.data} has the {self._column} '{name}'. "
                    + suggest(name, categories)[:300]
                )
        return {name: categories[name] for name in self.holdout}

    def _read(self, files: dict[str, Path]) -> Groups:
        return {
            name: [example for record in read_records(file) for example in self.read(record)]
            for name, file in files.items()
        }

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


def draw(examples: list[T], size: int | None) -> tuple[list[T], list[T]]:
    """`size` examples at random, and the rest, both in their old order.

    The draw ignores the job's seed, so that runs with different seeds are tested alike.
    """
    if size is None:
        return examples, []
    order = np.random.default_rng(0).permutation(len(examples))
    return [examples[row] for row in np.sort(order[:size])], [examples[row] for row in np.sort(order[size:])]
