"""From a job file and its overrides to a `Job`."""

import copy
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fedloom.config import yamlfile
from fedloom.config.job import Job
from fedloom.config.own_model import renamed_task
from fedloom.config.project import rooted
from fedloom.config.section import input_error
from fedloom.errors import InputError
from fedloom.system.text import is_under

Overrides = Iterable[str] | Mapping[str, Any]

PATH_KEYS: tuple[str, ...] = (
    "out",
    "init",
    "fork.run",
    "cluster.site_dir",
    "cluster.tls.ca",
    "cluster.tls.cert",
    "cluster.tls.key",
    "asynchronous.replay",
    "simulate.seconds.file",
)
_MAX_PATH_BYTES = 4096
#: Matches a path up to the end of its last part that has a variable, such as `$HOME` or `%TEMP%`.
_TO_VARIABLE = re.compile(r"(?s).*(?<!\s)(\$\{?[A-Za-z_]\w*\}?|%[A-Z_]{3,}%)[^/]*")
#: An override of one of these keys removes the other from the section `client`.
EXCLUDES = {"client.epochs": "steps", "client.steps": "epochs"}


@dataclass(frozen=True)
class JobFile:
    """A valid job, and where each of its values came from."""

    job: Job
    folder: Path
    overridden: tuple[str, ...]
    #: The keys that the file or an override gives, as against the defaults.
    given: frozenset[str] = frozenset()
    #: For each override that a sweep file gives, that file's folder.
    origins: Mapping[str, Path] = field(default_factory=dict)
    #: The sections as they are written, with `yes`, `no`, `on` and `off` as text.
    words: Mapping[str, Any] = field(default_factory=dict)

    def base(self, key: str) -> Path:
        """The folder that a relative path under `key` starts from."""
        given = [other for other in self.overridden if is_under(key, [other])]
        return self.origins.get(given[-1], Path.cwd()) if given else self.folder

    def giving(self, overrides: dict[str, Any]) -> "JobFile":
        """With these values, which count as given, so that no stored default takes their place."""
        return replace(self, job=self.job.replace(overrides), given=self.given.union(overrides))


def absolute(path: Path, base: Path) -> Path:
    try:
        if len(os.fsencode(path)) > _MAX_PATH_BYTES:
            raise ValueError(f"it has over {_MAX_PATH_BYTES:,} bytes")
        found = _TO_VARIABLE.match(str(path))
        if found and not os.path.lexists(base / os.path.expanduser(found[0])):
            raise ValueError(
                f"{found[1]:.80} is not expanded in a job. Write ~ for your home folder, "
                "or give the path as an override, where your shell expands it."
            )
        return (base / os.path.expanduser(path)).resolve()
    except (ValueError, OSError, RuntimeError) as error:  # such as a null character, or a loop of links
        raise InputError(f"{str(path)!r:.80} cannot be a path: {error}") from None


def flatten(data: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested sections as dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in data.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def _is_plain_text(value: str) -> bool:
    """Whether YAML would misread an override's value: as a mapping, as a comment, or as a sign such as | alone."""
    lone_sign = len(value) == 1 and not value.isalnum() and value != "~"
    return lone_sign or value.startswith(("{worker}", "#")) or " #" in value


def parse_overrides(overrides: Overrides, words: bool = False) -> dict[str, Any]:
    """With `words`, the values `yes`, `no`, `on` and `off` stay text."""
    if isinstance(overrides, Mapping):
        return dict(overrides)
    if isinstance(overrides, str):
        overrides = [overrides]
    parsed: dict[str, Any] = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not all(key.split(".")):
            raise InputError(f"'{override:.80}' is not an override. Write key=value, as in client.optimizer.lr=0.1")
        levels = key.count(".") + 1
        if levels >= yamlfile.MAX_DEPTH:
            raise InputError(f"the override of {key:.80} is nested over {yamlfile.MAX_DEPTH} deep")
        parsed.pop(key, None)  # a key that is given again takes effect in its later place
        source = f"the override of {key:.80}"
        parsed[key] = text if _is_plain_text(text) else yamlfile.parse(text, source, levels, words)
    return parsed


def _set(data: dict[str, Any], key: str, value: Any) -> None:
    *parents, last = key.split(".")
    for parent in parents:
        inner = data.get(parent)
        if inner is None or isinstance(inner, str):
            data[parent] = {"name": inner} if inner else {}
        elif isinstance(inner, dict):
            data[parent] = dict(inner)  # a YAML alias may share it with another section
        else:
            raise InputError(f"cannot set {key}: '{parent}' holds a value, not keys")
        data = data[parent]
    data[last] = value


def load_job(
    source: str | os.PathLike[str] | Mapping[str, Any], overrides: Overrides = (), origins: Mapping[str, Path] = {}
) -> JobFile:
    if isinstance(source, Mapping):
        data = copy.deepcopy(dict(source))
        words = dict(source)
        folder = Path.cwd()
        name = "job"
    else:
        path = Path(source)
        text = yamlfile.read_text(path)
        data = yamlfile.parse(text, str(path))
        words = yamlfile.parse(text, str(path), words=True)
        folder = path.absolute().parent
        name = path.stem
        if not isinstance(data, dict):
            raise InputError(f"{path} is not a job: it needs at least the keys 'task' and 'rounds'")
    data.setdefault("out", f"runs/{name}")
    data.setdefault("algorithm", "fedavg")  # so that an override of one of its keys has a name beside it

    if not isinstance(overrides, str | Mapping):
        overrides = list(overrides)  # they are read twice
    changes = parse_overrides(overrides)
    for key, value in changes.items():
        _set(data, key, value)
        if key in EXCLUDES and value is not None and f"client.{EXCLUDES[key]}" not in changes:
            data["client"].pop(EXCLUDES[key], None)
            if key == "client.steps" and "client.min_epochs" not in changes:
                data["client"].pop("min_epochs", None)
    for key, value in parse_overrides(overrides, words=True).items():
        _set(words, key, value)
    try:
        found = JobFile(Job.model_validate(data), folder, tuple(changes), origins=origins)
    except ValidationError as error:
        raise input_error(error, Job) from None

    given = frozenset(flatten(found.job.model_dump(exclude_unset=True)))
    values = flatten(found.job.model_dump(exclude={"task", "algorithm"}))
    paths: dict[str, Any] = {key: absolute(values[key], found.base(key)) for key in PATH_KEYS if values.get(key)}
    paths["include"] = [rooted(pattern, found.base("include")) for pattern in found.job.include]
    paths |= _own_code(found)
    return JobFile(found.job.replace(paths), folder, found.overridden, given, origins, words)


def _located(name: str, base: Path) -> str:
    place, _, rest = name.rpartition(":")
    return f"{absolute(Path(place), base)}:{rest}" if place.endswith(".py") else name


def _own_code(found: JobFile) -> dict[str, Any]:
    """The changes that name the user's own model and rule in a way that holds in any folder."""
    job = found.job
    changes: dict[str, Any] = {}
    if job.server.aggregate.is_own:
        changes["server.aggregate.name"] = _located(job.server.aggregate.name, found.base("server.aggregate.name"))
    latest = [key for key in found.overridden if key in ("task.name", "task.model")][-1:]
    if task := renamed_task(job.plain()["task"], name_wins=latest == ["task.name"]):
        if task["name"] != job.task.name:
            task["name"] = _located(task["name"], found.base("task.model"))
        changes["task"] = task
    return changes
