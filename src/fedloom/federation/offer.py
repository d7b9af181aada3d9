"""A job as the sites see it: the settings that decide what leaves them, and its code. Its hash is its id."""

import ast
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from importlib.util import decode_source
from pathlib import Path
from typing import Any

from fedloom import algorithms, tasks
from fedloom.config import yamlfile
from fedloom.config.job import WORKER_KEYS, Job
from fedloom.config.jobfile import load_job
from fedloom.config.protections import Protections
from fedloom.errors import InputError
from fedloom.federation.identity import NAME
from fedloom.secure.messages import MIN_SITES

#: An offer can have 1 MiB in all, and 64 files of code, in UTF-8.
MAX_BYTES = 1 << 20
MAX_FILES = 64
ID = re.compile("[0-9a-f]{32}")
#: The sections of a job that name code, each with what is built in.
CODE = {"task": tasks.BUILT_IN, "algorithm": algorithms.BUILT_IN}
_FILE_NAME = re.compile(r"(\w[\w-]{0,63}/){0,4}\w[\w.-]{0,63}\.py", re.ASCII)
_FINGERPRINT = re.compile("sha256:[0-9a-f]{64}")
_ENCODING = re.compile(r"coding[:=][ \t]*([-\w.]+)")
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
    *(f"cluster.{key}" for key in WORKER_KEYS),
)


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

    @cached_property
    def content(self) -> bytes:
        parts: dict[str, Any] = {"settings": self.settings, "files": self.files}
        if self.stats:
            parts["stats"] = True
        if self.members:
            parts["members"] = self.members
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

    @classmethod
    def read(cls, content: bytes) -> "Offer":
        """Raises `InputError` for anything but a sound offer."""
        if len(content) > MAX_BYTES:
            raise InputError(f"the offer has over {MAX_BYTES >> 20} MiB")
        try:
            offer = cls(**json.loads(content))
            json.dumps([offer.settings, offer.files], ensure_ascii=False).encode()  # raises unless all is Unicode
            texts = all(isinstance(text, str) for text in offer.files.values())
            shallow = _depth(offer.settings) <= yamlfile.MAX_DEPTH
            # One spelling for each offer, so that what is shown is all that was hashed.
            named = all(NAME.fullmatch(name) and _FINGERPRINT.fullmatch(key) for name, key in offer.members.items())
            sound = texts and shallow and named and offer.content == content
            sound = sound and binding(offer.settings) == offer.settings
        except (ValueError, TypeError, AttributeError, RecursionError):
            sound = False
        if not sound:
            raise InputError("the offer is malformed")
        offer._check_code()
        offer._check_members()
        return offer

    @property
    def fewest_members(self) -> int:
        """How many of its members each secure sum must have."""
        return self.job.round.min_sites or len(self.members)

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
                raise InputError(f"the offer has a file named {name!r:.80}. Use plain, relative names that end in .py.")
            # In another encoding, such as UTF-7, what a reader takes for a comment could be code.
            first_two_lines = "\n".join(text.split("\n", 2)[:2])
            if any(found.lower() not in _UTF8 for found in _ENCODING.findall(first_two_lines)):
                raise InputError(f"the offer's {name} declares another encoding than UTF-8. Remove that comment.")
        names = {section: getattr(self.job, section).name for section in CODE}
        own = {section: name for section, name in names.items() if name not in CODE[section]}
        for section, name in own.items():
            if name.rpartition(":")[0] not in self.files:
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


def make_offer(job: Job, members: Mapping[str, str] = {}) -> Offer:
    """On the master. The job names its files by absolute paths."""
    settings = binding(job.plain())
    files: dict[str, str] = {}
    for section in CODE:
        place, _, class_name = settings[section]["name"].rpartition(":")
        if place.endswith(".py"):
            source = Path(place)
            settings[section]["name"] = f"{source.name}:{class_name}"
            for name, text in with_neighbours(source).items():
                if files.setdefault(name, text) != text:
                    raise InputError(f"the task and the algorithm each have a file named {name}. Rename one.")
    try:
        return Offer.read(Offer(settings, files, members=dict(members)).content)
    except InputError as error:
        raise InputError(f"no site would take this job: {error}") from None


def stats_offer(
    task: dict[str, Any],
    seed: int,
    secure: bool = False,
    privacy: dict[str, Any] | None = None,
    members: Mapping[str, str] = {},
    min_sites: int | None = None,
) -> Offer:
    """The offer of `fedloom stats`. It has only what decides the data, so other training keys need no new approval."""
    bare = {"task": task, "seed": seed, "rounds": 0, "cluster": {"transport": "grpc"}}
    if secure:
        bare["server"] = {"aggregate": {"name": "secure"}}
    if secure and min_sites:
        bare["round"] = {"min_sites": min_sites}
    if privacy:
        bare["privacy"] = privacy
    whole = make_offer(load_job(bare).job, members)
    return Offer(bare | {"task": whole.settings["task"]}, whole.files, stats=True, members=whole.members)


def with_neighbours(source: Path) -> dict[str, str]:
    """The text of the file, and of those beside or below it that its import statements reach, by relative name."""
    root = source.parent
    waiting = [source]
    found: dict[str, str] = {}
    while waiting:
        path = waiting.pop()
        name = path.relative_to(root).as_posix()
        if name in found or not path.is_file():
            continue
        try:
            found[name] = decode_source(path.read_bytes())
            tree = ast.parse(found[name])
        except (OSError, SyntaxError, ValueError) as error:
            raise InputError(f"{path} cannot be read as Python: {error}") from None
        for parts in _imports(tree, package=name.split("/")[:-1]):
            module = root
            for part in parts:  # importing a.b also imports a
                module = module / part
                waiting += [module.with_suffix(".py"), module / "__init__.py"]
    return found


def _imports(tree: ast.AST, package: list[str]) -> Iterator[list[str]]:
    """The dotted names that may be modules, each as its parts. `from a import b` gives a.b."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield alias.name.split(".")
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if node.level else []
            module = node.module.split(".") if node.module else []
            for alias in node.names:
                yield [*start, *module, alias.name]
