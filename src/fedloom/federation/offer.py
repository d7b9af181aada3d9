"""A job as the sites see it: the settings that decide what leaves them, and its code. Its hash is its id."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from fedloom import algorithms, analyses, tasks
from fedloom.config import yamlfile
from fedloom.config.job import WORKER_KEYS, Job
from fedloom.config.jobfile import load_job
from fedloom.config.project import MAX_PURPOSE, MAX_TITLE, PROJECT_KEYS, Requirements
from fedloom.config.protections import Protections
from fedloom.errors import InputError
from fedloom.federation.identity import NAME
from fedloom.federation.project_files import MAX_BYTES, MAX_FILES, included_files, with_neighbours
from fedloom.secure.messages import MIN_SITES

ID = re.compile("[0-9a-f]{32}")
#: The sections of a job that name code, each with what is built in.
CODE = {"task": tasks.BUILT_IN, "algorithm": algorithms.BUILT_IN, "analysis": analyses.BUILT_IN}
#: In an offer, `include:NAME` stands for the path of one of its files or folders.
INCLUDED = "include:"
_FILE_NAME = re.compile(r"(\w[\w.-]{0,63}/){0,6}\w[\w.-]{0,66}", re.ASCII)
_PLAIN_NAMES = "Use plain, relative names, which end in .py for code."
_FINGERPRINT = re.compile("sha256:[0-9a-f]{64}")
_ENCODING = re.compile(r"coding[:=][ \t]*([-\w.]+)")
_REQUIREMENTS: TypeAdapter[tuple[str, ...]] = TypeAdapter(Requirements)
_COMPILED = (".pyc", ".pyd", ".so")
_UTF8 = ("utf-8", "utf8", "utf_8", "ascii")
#: Keys that may change under an approval. Any other needs a new one, and so does a key that is added later.
_FREE = (
    "out",
    "init",
    "stop",
    "checkpoint",
    "log",
    "round.timeout",
    "round.min_clients",
    "cluster.workers",
    "simulate",
    "asynchronous.replay",
    "fork",
    *PROJECT_KEYS,  # an offer has what concerns a site in fields of its own
    *(f"cluster.{key}" for key in WORKER_KEYS),
)


def code_sections(job: Job) -> list[str]:
    """Those of `CODE` that the job has."""
    return [section for section in CODE if getattr(job, section)]


def id_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def binding(settings: Mapping[str, Any], under: str = "") -> dict[str, Any]:
    """The part of a job's settings that an approval is for."""
    return {
        key: binding(value, f"{under}{key}.") if isinstance(value, dict) else value
        for key, value in settings.items()
        if f"{under}{key}" not in _FREE
    }


@dataclass(frozen=True)
class Offer:
    #: A task or an algorithm that is not built in is named as `file.py:Class`, with one of `files`.
    settings: dict[str, Any]
    files: dict[str, str]
    #: Whether it asks for `fedloom stats`, and not for training. An approval of one is none of the other.
    stats: bool = False
    #: The sites of its secure sums: each one's fingerprint, by its name. So other members make another offer.
    members: dict[str, str] = field(default_factory=dict)
    #: The job's `about`, which is the submitter's word, and the submitter's name, which is the coordinator's.
    title: str = ""
    purpose: str = ""
    submitter: str = ""
    requires: list[str] = field(default_factory=list)

    @cached_property
    def content(self) -> bytes:
        parts: dict[str, Any] = {"settings": self.settings, "files": self.files}
        if self.stats:
            parts["stats"] = True
        for name in ("members", "title", "purpose", "submitter", "requires"):
            if value := getattr(self, name):  # so that an offer without them has the id that it always had
                parts[name] = value
        return json.dumps(parts, sort_keys=True).encode()

    @property
    def id(self) -> str:
        return id_of(self.content)

    @cached_property
    def job(self) -> Job:
        """The settings as a job. This imports none of the offer's code."""
        try:
            return load_job(self.settings).job
        except InputError as error:
            raise InputError(f"{error} If the master's fedloom is newer than the site's, upgrade the site.") from None

    @property
    def built_in(self) -> bool:
        return not self.files

    @property
    def has_model(self) -> bool:
        return not (self.stats or self.job.analysis)

    def names_own_files(self, value: Any) -> bool:
        """Whether a value is `include:NAME` for one of the offer's files or folders, or a list or mapping of those."""
        if isinstance(value, list | dict):
            return bool(value) and all(map(self.names_own_files, children_of(value)))
        if not (isinstance(value, str) and value.startswith(INCLUDED)):
            return False
        return _is_among(value.removeprefix(INCLUDED), self.files)

    def located(self, parts: Mapping[str, Any], code: Path) -> dict[str, Any]:
        """These sections of the job, with paths into the folder `code` for their classes and the offer's files."""

        def locate(text: str) -> str:
            return f"{code}/{text.removeprefix(INCLUDED)}" if self.names_own_files(text) else text

        found: dict[str, Any] = map_texts(locate, dict(parts))
        for part in found.values():
            if ":" in part["name"]:
                part["name"] = f"{code}/{part['name']}"
        return found

    @classmethod
    def read(cls, content: bytes) -> "Offer":
        """Raises `InputError` for anything but a sound offer."""
        if len(content) > MAX_BYTES:
            raise InputError(f"the offer has over {MAX_BYTES >> 20} MiB")
        try:
            offer = cls(**json.loads(content))
            labels = [offer.title, offer.purpose, offer.submitter]
            json.dumps([offer.settings, offer.files, labels], ensure_ascii=False).encode()  # raises unless Unicode
            texts = (
                all(isinstance(text, str) for text in (*offer.files.values(), *labels)) and offer._has_sound_labels()
            )
            shallow = _depth(offer.settings) <= yamlfile.MAX_DEPTH
            # One spelling for each offer, so that what is shown is all that was hashed.
            named = all(NAME.fullmatch(name) and _FINGERPRINT.fullmatch(key) for name, key in offer.members.items())
            sound = texts and shallow and named and offer.content == content
            sound = sound and binding(offer.settings) == offer.settings
            sound = sound and not (offer.stats and offer.settings.get("analysis"))
            _REQUIREMENTS.validate_python(offer.requires)
        except (ValueError, TypeError, AttributeError, RecursionError):
            sound = False
        if not sound:
            raise InputError("the offer is malformed")
        offer._check_code()
        offer._check_is_no_simulation()
        offer._check_members()
        return offer

    def _has_sound_labels(self) -> bool:
        if len(self.title) > MAX_TITLE or len(self.purpose) > MAX_PURPOSE or not isinstance(self.requires, list):
            return False
        return not self.submitter or bool(NAME.fullmatch(self.submitter))

    @property
    def fewest_members(self) -> int:
        """How many of its members each secure sum must have."""
        return self.job.round.min_sites or len(self.members)

    def _check_is_no_simulation(self) -> None:
        if self.job.attack:
            raise InputError("the offer has an attack, which is for simulations alone. Remove that key.")
        if self.job.names_own_aggregator:  # a site must import nothing that is not among the offer's files
            raise InputError("the offer names a server.aggregate that is not built in. Name one that is.")

    def _check_members(self) -> None:
        count = len(self.members)
        if not count:
            return
        if not Protections.of(self.job).masks or len(set(self.members.values())) < max(count, MIN_SITES):
            raise InputError(f"an offer names members only for secure sums, and then {MIN_SITES} or more, each once")
        fewest = self.fewest_members
        if not count / 2 < fewest <= count:
            raise InputError(
                f"round.min_sites is {fewest}, and the job has {count} members. It must be over half of them, and at "
                "most all."
            )

    def _check_code(self) -> None:
        if len(self.files) > MAX_FILES:
            raise InputError(f"the offer has over {MAX_FILES} files")
        for name, text in self.files.items():
            if not _FILE_NAME.fullmatch(name):
                raise InputError(f"the offer has a file named {name!r:.80}. {_PLAIN_NAMES}")
            if any(other.startswith(f"{name}/") for other in self.files):
                raise InputError(f"the offer has both a file and a folder named {name}")
            if not name.endswith(".py"):
                if name.endswith(_COMPILED):
                    raise InputError(f"the offer's {name} is compiled code, which nobody can read. {_PLAIN_NAMES}")
                continue
            # In another encoding, such as UTF-7, what a reader takes for a comment could be code.
            first_two_lines = "\n".join(text.split("\n", 2)[:2])
            if any(found.lower() not in _UTF8 for found in _ENCODING.findall(first_two_lines)):
                raise InputError(f"the offer's {name} declares another encoding than UTF-8. Remove that comment.")
        names = {section: getattr(self.job, section).name for section in code_sections(self.job)}
        own = {section: name for section, name in names.items() if name not in CODE[section]}
        for section, name in own.items():
            place = name.rpartition(":")[0]
            if place in self.files and not place.endswith(".py"):
                raise InputError(f"{section}: {place} is no Python file. {_PLAIN_NAMES}")
            if place not in self.files:
                raise InputError(
                    f"{section}: {name!r:.80} is neither built into the site's fedloom nor among the offer's files. "
                    "Name it as file.py:Class or, if it is new in the master's fedloom, upgrade the site."
                )
        if self.files and not own:
            raise InputError("the offer has files that its job does not name")


def _depth(value: Any) -> int:
    return 1 + max(map(_depth, children_of(value)), default=0)


def children_of(value: Any) -> list[Any]:
    """The items of a list, or the values of a mapping. Anything else has none."""
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else []


def map_texts(function: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: map_texts(function, item) for key, item in value.items()}
    if isinstance(value, list):
        return [map_texts(function, item) for item in value]
    return function(value) if isinstance(value, str) else value


def _is_among(name: str, files: Mapping[str, str]) -> bool:
    """As a file, or as a folder that has some."""
    return any(f"{other}/".startswith(f"{name}/") for other in files)


def _gather_files(job: Job, settings: dict[str, Any]) -> dict[str, str]:
    """The job's files by name. It puts those names in the place of their paths in `settings`.

    With `include`, the files keep their places relative to each other. Without it, each class's file is at the top.
    """
    sources = {}
    for section in code_sections(job):
        place = settings[section]["name"].rpartition(":")[0]
        if place.endswith(".py"):
            sources[section] = Path(place)
    start, included = included_files(job)
    root = None
    files: dict[str, str] = {}
    if start:
        if not sources:
            raise InputError("include: the job has only built-in code, which reads no such file. Remove that key.")
        root = Path(os.path.commonpath([start, *(source.parent for source in sources.values())]))
        files = {(start / name).relative_to(root).as_posix(): text for name, text in included.items()}
    only_included = dict(files)

    def by_name(text: str) -> str:
        name = text.removeprefix(f"{root}/")
        return INCLUDED + name if root and name != text and _is_among(name, only_included) else text

    for section, source in sources.items():
        folder = source.parent.relative_to(root or source.parent)
        class_name = settings[section]["name"].rpartition(":")[2]
        settings[section] = map_texts(by_name, settings[section])
        settings[section]["name"] = f"{(folder / source.name).as_posix()}:{class_name}"
        for relative, text in with_neighbours(source).items():
            name = (folder / relative).as_posix()
            if name not in only_included and files.setdefault(name, text) != text:
                raise InputError(f"the task and the algorithm each have a file named {name}. Rename one.")
    return files


def make_offer(job: Job, members: Mapping[str, str] = {}, submitter: str = "") -> Offer:
    """On the master. The job names its files by absolute paths."""
    settings = binding(job.plain())
    offer = Offer(
        settings,
        _gather_files(job, settings),
        members=dict(members),
        title=job.about.title or "",
        purpose=job.about.purpose or "",
        submitter=submitter,
        requires=list(job.requires),
    )
    try:
        return Offer.read(offer.content)
    except InputError as error:
        raise InputError(f"no site would take this job: {error}") from None


def stats_offer(
    task: dict[str, Any],
    seed: int,
    secure: bool = False,
    privacy: dict[str, Any] | None = None,
    members: Mapping[str, str] = {},
    min_sites: int | None = None,
    project: Job | None = None,
    submitter: str = "",
) -> Offer:
    """The offer of `fedloom stats`. It has only what decides the data, so other training keys need no new approval.

    `project` is the job whose title, files and packages it has.
    """
    bare = {"task": task, "seed": seed, "rounds": 0, "cluster": {"transport": "grpc"}}
    if secure:
        bare["server"] = {"aggregate": {"name": "secure"}}
    if secure and min_sites:
        bare["round"] = {"min_sites": min_sites}
    if privacy:
        bare["privacy"] = privacy
    described = {key: project.plain()[key] for key in PROJECT_KEYS} if project else {}
    if ":" not in task["name"]:
        described.pop("include", None)  # those files are the algorithm's
    whole = make_offer(load_job(bare | described).job, members, submitter)
    return replace(whole, settings=bare | {"task": whole.settings["task"]}, stats=True)
