"""Packing a job or a sweep for the coordinator: its file, its code, and the files that its master reads.

It imports neither torch nor the job's code. The files keep their places relative to each other, and an override
gives the new place of each that the job names. No training data is ever among them.
"""

import io
import json
import logging
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from pydantic import ValidationError

from fedloom.config import yamlfile
from fedloom.config.components import SITE
from fedloom.config.grid import Choices, command_line_layer, is_sweep_file, load_plan, value_text
from fedloom.config.jobfile import JobFile, absolute, flatten, load_job, parse_overrides
from fedloom.config.project import split_pattern
from fedloom.errors import InputError
from fedloom.federation.file_stream import messages_of, receive_files
from fedloom.federation.project_files import included_files, with_neighbours
from fedloom.federation.user_calls import INPUTS, MAX_ROWS, MAX_TITLE, NewRun
from fedloom.system.results import check_result

#: The keys that name a file which the master alone reads.
_MASTERS_FILES = ("init", "asynchronous.replay", "simulate.seconds.file")
#: What a master reads of a run that `init` names. The last two tell it whether the model is whole.
_OF_A_RUN = ("model.safetensors", "job.yaml", "metrics.jsonl")
_MODELS = ("model.safetensors", "best.safetensors")
#: Stands for the job file of a sweep that has none.
_NO_JOB = ".empty.yaml"

log = logging.getLogger("fedloom")


@dataclass
class PackedJob:
    runs: list[NewRun] = field(default_factory=list)
    #: By its name in the submission: each file, or its content.
    files: dict[str, Path | bytes] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return sum(len(file) if isinstance(file, bytes) else file.stat().st_size for file in self.files.values())

    @contextmanager
    def stream(self) -> Iterator[Iterator[bytes]]:
        """The files as messages. All are opened first, so that none fails halfway."""
        with ExitStack() as stack:
            opened: dict[str, BinaryIO] = {}
            for name, file in self.files.items():
                try:
                    opened[name] = io.BytesIO(file) if isinstance(file, bytes) else stack.enter_context(file.open("rb"))
                except OSError as error:
                    raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
            yield (message for name, file in opened.items() for message in messages_of(name, file))

    @contextmanager
    def unpacked(self) -> Iterator[Path]:
        """A folder with just what the coordinator would get."""
        with tempfile.TemporaryDirectory(prefix="fedloom-job-") as folder, self.stream() as messages:
            receive_files(messages, Path(folder))
            yield Path(folder)


class _Point(NamedTuple):
    #: None in a sweep file that has all of the job's keys itself.
    file: Path | None
    found: JobFile
    overrides: list[str]
    label: str = ""


def pack(path: Path, overrides: Sequence[str]) -> PackedJob:
    """`path` is a job file or a sweep file. An override with several values makes a sweep, too."""
    points = _points(path, list(overrides))
    for point in points:
        if point.found.job.fork:
            raise InputError("fork: a submitted job cannot go on from a checkpoint. Use init to start from its model.")
    if any(point.found.job.log.trackers for point in points):
        log.warning("log.trackers is left out, since a submitted job has no network. `fedloom ui` shows its curves.")
    packer = _Packer(_common_folder(points, path))
    for point in points:
        packer.add(point, default_title=path.stem)
    return packer.packed


def pack_one(path: Path, overrides: Sequence[str], stats: bool = False) -> PackedJob:
    """For a command that takes no sweep."""
    packed = pack(path, overrides)
    if len(packed.runs) > 1:
        raise InputError("this command takes one job, and no sweep. Give each key a single value.")
    packed.runs[0].stats = stats
    return packed


def _override(key: str, value: Any) -> str:
    return f"{key}={json.dumps(value, default=str, ensure_ascii=False)}"


def _points(path: Path, overrides: list[str]) -> list[_Point]:
    # A comma in a title is only a comma.
    prose = [override for override in overrides if override.startswith("about.")]
    layer = command_line_layer(override for override in overrides if override not in prose)
    if not is_sweep_file(yamlfile.read(path)) and not any(choices.swept for choices in layer.values()):
        return [_Point(path.absolute(), load_job(path, overrides), overrides)]
    layer |= {key: Choices([value]) for key, value in parse_overrides(prose).items()}
    plan = load_plan(path, layer)
    if len(plan.points) > MAX_ROWS:
        raise InputError(f"the sweep has over {MAX_ROWS:,} points, which no queue takes. Split it.")
    return [
        _Point(
            point.job if isinstance(point.job, Path) else None,
            point.load(),
            [_override(key, value) for key, value in point.overrides.items()],
            " ".join(f"{key}={value_text(value)}" for key, value in point.values.items()),
        )
        for point in plan.points
    ]


def _classes(found: JobFile) -> Iterator[tuple[str, Path, str]]:
    """Each key that holds `file.py:Name`, with that file and that name."""
    for key, value in flatten(found.job.plain()).items():
        place, _, name = str(value).rpartition(":")
        if isinstance(value, str) and place.endswith(".py") and not key.startswith("about."):
            source = absolute(Path(place), found.base(key))
            if not source.is_file():
                raise InputError(f"{key.removesuffix('.name')}: the file {source} does not exist")
            yield key, source, name


def _common_folder(points: Sequence[_Point], path: Path) -> Path:
    folders = []
    for point in points:
        folders.append((point.file or path.absolute()).parent.resolve())
        folders += [source.parent for _, source, _ in _classes(point.found)]
        folders += [split_pattern(pattern)[0] for pattern in point.found.job.include]
    return Path(os.path.commonpath(folders))


class _Packer:
    def __init__(self, root: Path) -> None:
        self.packed = PackedJob()
        self._root = root
        #: The name of each file or run that only a master reads.
        self._inputs: dict[Path, str] = {}

    def _name(self, path: Path) -> str:
        return path.relative_to(self._root).as_posix()

    def _take(self, path: Path) -> str:
        self.packed.files[self._name(path)] = path
        return self._name(path)

    def add(self, point: _Point, default_title: str) -> None:
        found = point.found
        if point.file:
            job = self._take(point.file.parent.resolve() / point.file.name)
        else:
            job = _NO_JOB
            self.packed.files[job] = b"{}"
        changes = self._add_included(found) | self._add_code(found) | self._add_inputs(found)
        if found.job.log.trackers:
            changes["log.trackers"] = []
        overrides = [*point.overrides, *(_override(key, value) for key, value in changes.items())]
        title = found.job.about.title or default_title
        try:
            run = NewRun(
                file=job,
                named_sites=list(found.job.sites),
                title=title[:MAX_TITLE],
                point=point.label[:MAX_TITLE],
                overrides=overrides,
            )
        except ValidationError:
            raise InputError("there are too many overrides, or too long a one. Write them in the job file.") from None
        self.packed.runs.append(run)

    def _add_code(self, found: JobFile) -> dict[str, Any]:
        changes = {}
        for key, source, name in _classes(found):
            for neighbour in with_neighbours(source):
                self._take(source.parent / neighbour)
            changes[key] = f"{self._name(source)}:{name}"
        return changes

    def _add_included(self, found: JobFile) -> dict[str, Any]:
        """The job file's own relative paths hold as they are. Others that lead to these files are written anew."""
        start, included = included_files(found.job)
        if start is None:
            return {}
        places = {(start / name).resolve(): self._take(start / name) for name in included}
        for name in included:
            places |= {(start / above).resolve(): self._name(start / above) for above in Path(name).parents[:-1]}

        def moved(value: Any, base: Path) -> Any:
            if isinstance(value, list):
                return [moved(item, base) for item in value]
            if isinstance(value, str) and "\0" not in value:
                return places.get(Path(os.path.realpath(base / os.path.expanduser(value))), value)
            return value

        changes = {}
        options = flatten(found.job.model_dump(mode="json", include={"task", "algorithm", "analysis"}))
        for key, value in options.items():
            stays = found.base(key) == found.folder and key not in found.overridden
            if (new := moved(value, Path("/") if stays else found.base(key))) != value:
                changes[key] = new
        folder = "" if start == self._root else f"{self._name(start)}/./"
        changes["include"] = [folder + split_pattern(pattern)[1] for pattern in found.job.include]
        return changes

    def _add_inputs(self, found: JobFile) -> dict[str, Any]:
        values = flatten(found.job.plain())
        paths = {key: Path(values[key]) for key in _MASTERS_FILES if values.get(key)}
        test = values.get("task.test")
        if found.job.eval.where == "master" and isinstance(test, str) and not test.startswith(SITE):
            paths["task.test"] = absolute(Path(test), found.base("task.test"))
        return {key: self._add_input(key, path) for key, path in paths.items()}

    def _add_input(self, key: str, path: Path) -> str:
        if path not in self._inputs:
            folder = f"{INPUTS}/{len(self._inputs)}"
            file = path / _OF_A_RUN[0] if key == "init" and path.is_dir() else path
            if not file.is_file():
                raise InputError(f"{key}: {file} is no file, so it cannot go with the job")
            check_result(file)
            beside = _OF_A_RUN[1:] if key == "init" and file.name in _MODELS else ()
            for name in (file.name, *beside):
                if file.with_name(name).is_file():
                    self.packed.files[f"{folder}/{name}"] = file.with_name(name)
            self._inputs[path] = folder if path.is_dir() else f"{folder}/{file.name}"
        return self._inputs[path]
