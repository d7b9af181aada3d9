"""Checksums of the files that a point's task names, by which a later sweep notices other data."""

import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedloom.errors import InputError
from fedloom.program import Program
from fedloom.report.sweep_folder import DATA
from fedloom.system.files import crc_of, read_sealed, write_sealed

#: Under one path, at most so many bytes and files are read. Further files count by their names and sizes.
_MAX_READ = 256 << 20
_MAX_FILES_READ = 1000


def _paths_in(value: Any) -> Iterator[Path]:
    if isinstance(value, str) and Path(value).is_absolute():
        yield Path(value)
    elif isinstance(value, dict):
        yield from _paths_in(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _paths_in(item)


class DataChecksums:
    """Reads each path once."""

    def __init__(self, sweep: Path) -> None:
        self._sweep = sweep
        self._known: dict[Path, int] = {}

    def of(self, program: Program) -> dict[str, int]:
        """A checksum for each of the task's paths. Folders count only for built-in tasks: others may write in them."""
        task = program.task
        checksums = {}
        built_in = ":" not in task.name
        for key in task.path_keys:
            with suppress(OSError):  # the task has the better message
                paths = _paths_in(task.options[key])
                found = [self._checksum(path) for path in paths if path.is_file() or (built_in and path.is_dir())]
                if found:
                    checksums[f"task.{key}"] = zlib.crc32(repr(found).encode())
        return checksums

    def _checksum(self, path: Path) -> int:
        if path not in self._known:
            entries: list[tuple[str, int]] = []
            room = _MAX_READ
            for file in self._files(path):
                size = file.stat().st_size
                name = str(file.relative_to(path))
                if size <= room and len(entries) < _MAX_FILES_READ:
                    room -= size
                    entries.append((name, crc_of(file)))
                else:
                    entries.append((name, size))
            self._known[path] = zlib.crc32(repr(entries).encode())
        return self._known[path]

    def _files(self, path: Path) -> list[Path]:
        if path.is_file():
            return [path]
        if self._sweep.is_relative_to(path):  # it holds results too
            return []
        shown = (file for file in path.rglob("*") if not any(part[0] == "." for part in file.relative_to(path).parts))
        return sorted(file for file in shown if file.is_file())


def note_data(point: Path, checksums: dict[str, int]) -> None:
    if checksums or (point / DATA).exists():
        write_sealed(point / DATA, checksums)


def noted_data(point: Path) -> dict[str, int]:
    try:
        return read_sealed(point / DATA)
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError):
        raise InputError(f"{point / DATA} is damaged. If the task's data is as it was, delete that file.") from None
