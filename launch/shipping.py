"""A job for hosts that share no disk with this one: the files that go with it, and the paths that cannot."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedloom.config.components import Component
from fedloom.config.jobfile import PATH_KEYS, JobFile, flatten
from fedloom.errors import InputError
from fedloom.federation.project_files import included_files, with_neighbours
from fedloom.program import Program
from fedloom.report.tracking import load_trackers

JOB_FILE = "job.yaml"


@dataclass
class Shipment:
    #: Where the other hosts will have the files.
    folder: str
    #: By their paths below that folder.
    files: dict[str, bytes]
    #: What makes the job name its code there.
    overrides: list[str] = field(default_factory=list)
    #: The job's folder, if it has `include`. The code below it then keeps its place among those files.
    root: Path | None = None

    def add_code(self, component: Component[Any]) -> str:
        """Add a component's files, and give the name under which the other hosts find its class."""
        if component.source is None:
            return component.name
        home = component.source.parent
        place = home.relative_to(self.root) if self.root and home.is_relative_to(self.root) else Path()
        for name in with_neighbours(component.source):
            content = (home / name).read_bytes()
            if self.files.setdefault(str(place / name), content) != content:
                raise InputError(f"the job's code has two files named {name}. Rename one.")
        return f"{self.folder}/{place / component.source.name}:{component.name.rpartition(':')[2]}"


def ship(job_file: Path, found: JobFile, program: Program, folder: str) -> Shipment:
    """The job file as it is written, with the files that it names or includes and those that they import. No data."""
    root, included = included_files(found.job)
    files = {name: text.encode() for name, text in included.items()}
    shipment = Shipment(folder, files | {JOB_FILE: job_file.read_bytes()}, root=root)
    for component in filter(None, [*program.components, program.aggregator]):
        if component.source:
            shipment.overrides.append(f"{component.section}.name={json.dumps(shipment.add_code(component))}")
    trackers = load_trackers(found)
    if any(tracker.source for tracker in trackers):
        written = zip(found.job.log.trackers, trackers, strict=True)
        moved = [{**spec.options, "name": shipment.add_code(tracker)} for spec, tracker in written]
        shipment.overrides.append(f"log.trackers={json.dumps(moved)}")
    return shipment


def relative_paths(found: JobFile, program: Program) -> Iterator[tuple[str, str]]:
    """Each key other than `out` that holds a relative path, with that path."""
    written = {key: value for key, value in flatten(found.words).items() if key in (*PATH_KEYS, "fork")}
    written.pop("out", None)
    specs = (*(getattr(found.job, component.section) for component in program.components), *found.job.log.trackers)
    components: list[Component[Any]] = [*program.components, *load_trackers(found)]
    for spec, component in zip(specs, components, strict=True):
        options = component.defaults | spec.options
        written |= {f"{component.section}.{key}": options.get(key) for key in sorted(component.path_keys)}
    for key, value in written.items():
        yield from ((key, path) for path in _texts_in(value) if not Path(path).is_absolute())


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _texts_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts_in(item)
