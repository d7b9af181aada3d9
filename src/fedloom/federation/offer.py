"""A job as the sites see it: the settings that decide what leaves them, and its code. Its hash is its id."""

import ast
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib.util import decode_source
from pathlib import Path
from typing import Any

from fedloom import algorithms, tasks
from fedloom.config import yamlfile
from fedloom.config.job import WORKER_KEYS, Job
from fedloom.config.jobfile import load_job
from fedloom.errors import InputError

MAX_BYTES, MAX_FILES = 1 << 20, 64
ID = re.compile("[0-9a-f]{32}")
CODE = {"task": tasks.BUILT_IN, "algorithm": algorithms.BUILT_IN}
_FILE_NAME = re.compile(r"(\w[\w-]{0,63}/){0,4}\w[\w.-]{0,63}\.py", re.ASCII)
_ENCODING, _UTF8 = re.compile(r"coding[:=][ \t]*([-\w.]+)"), ("utf-8", "utf8", "utf_8", "ascii")
#: Keys that may change under an approval. Any other needs a new one, and so does a key that is added later.
_FREE = (
    *("out", "init", "stop", "checkpoint", "log", "round.timeout", "round.min_clients", "cluster.workers"),
    *("simulate", "asynchronous.replay", "fork"),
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

    @cached_property
    def content(self) -> bytes:
        kind = {"stats": True} if self.stats else {}
        return json.dumps({"settings": self.settings, "files": self.files} | kind, sort_keys=True).encode()

    @property
    def id(self) -> str:
        return id_of(self.content)

    @cached_property
    def job(self) -> Job:
        """Reading it imports nothing."""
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
            sound = texts and shallow and offer.content == content and binding(offer.settings) == offer.settings
        except (ValueError, TypeError, AttributeError, RecursionError):
            sound = False
        if not sound:
            raise InputError("the offer is malformed")
        offer._check_code()
        return offer

    def _check_code(self) -> None:
        if len(self.files) > MAX_FILES:
            raise InputError(f"the offer has over {MAX_FILES} files")
        for name, text in self.files.items():
            if not _FILE_NAME.fullmatch(name):
                raise InputError(f"the offer has a file named {name!r:.80}. Use plain, relative names that end in .py.")
            # In another encoding, such as UTF-7, what a reader takes for a comment could be code.
            if any(found.lower() not in _UTF8 for found in _ENCODING.findall("\n".join(text.split("\n", 2)[:2]))):
                raise InputError(f"the offer's {name} declares another encoding than UTF-8. Remove that comment.")
        own = {section: name for section in CODE if (name := getattr(self.job, section).name) not in CODE[section]}
        for section, name in own.items():
            if name.rpartition(":")[0] not in self.files:
                raise InputError(
                    f"{section}: {name!r:.80} is neither built into the site's fedloom nor among the offer's files. "
                    "Name it as file.py:Class or, if it is new in the master's fedloom, upgrade the site."
                )
        if self.files and not own:
            raise InputError("the offer has files that its job does not name")


def _depth(value: Any) -> int:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + max(map(_depth, inner), default=0)


def make_offer(job: Job) -> Offer:
    """On the master. The job names its files by absolute paths."""
    settings, files = binding(job.plain()), dict[str, str]()
    for section in CODE:
        place, _, class_name = settings[section]["name"].rpartition(":")
        if place.endswith(".py"):
            source = Path(place)
            settings[section]["name"] = f"{source.name}:{class_name}"
            for name, text in with_neighbours(source).items():
                if files.setdefault(name, text) != text:
                    raise InputError(f"the task and the algorithm each have a file named {name}. Rename one.")
    try:
        return Offer.read(Offer(settings, files).content)
    except InputError as error:
        raise InputError(f"no site would take this job: {error}") from None


def stats_offer(task: dict[str, Any], seed: int, secure: bool = False) -> Offer:
    """It has only what decides the data, so a change to the training needs no new approval."""
    bare = {"task": task, "seed": seed, "rounds": 0, "cluster": {"transport": "grpc"}}
    bare |= {"server": {"aggregate": {"name": "secure"}}} if secure else {}
    whole = make_offer(load_job(bare).job)
    return Offer(bare | {"task": whole.settings["task"]}, whole.files, stats=True)


def with_neighbours(source: Path) -> dict[str, str]:
    """The file, and those beside or below it that its import statements reach."""
    root, waiting, found = source.parent, [source], {}
    while waiting:
        path = waiting.pop()
        if (name := path.relative_to(root).as_posix()) not in found and path.is_file():
            try:
                found[name] = decode_source(path.read_bytes())
                modules = list(_imports(ast.parse(found[name]), name.split("/")[:-1]))
            except (OSError, SyntaxError, ValueError) as error:
                raise InputError(f"{path} cannot be read as Python: {error}") from None
            for module in (root.joinpath(*parts[: end + 1]) for parts in modules for end in range(len(parts))):
                waiting += [module.with_suffix(".py"), module / "__init__.py"]
    return found


def _imports(tree: ast.AST, package: list[str]) -> Iterator[list[str]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if node.level else []
            yield from ([*start, *filter(None, (node.module or "").split(".")), alias.name] for alias in node.names)
