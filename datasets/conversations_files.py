"""The files of conversations that a path stands for."""

import re
from pathlib import Path

from fedloom.datasets.text import read_lines
from fedloom.errors import InputError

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
