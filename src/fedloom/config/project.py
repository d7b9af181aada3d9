"""The keys that make a project of a job: what it is for, which sites it goes to, and what its code needs there."""

import glob
import zlib
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Annotated

from packaging.requirements import InvalidRequirement, Requirement
from pydantic import AfterValidator, BeforeValidator, Field

from fedloom.config.section import Section, listed
from fedloom.system.files import crc_of

#: The job's keys of this file. They change no result, and a master sends none of them to its workers.
PROJECT_KEYS = ("about", "sites", "include", "requires")
MAX_TITLE = 200
MAX_PURPOSE = 2000
_MAX_ENTRIES = 64
#: Once a job is loaded, this stands in each pattern of `include` after the folder that it starts from, as for rsync.
_START = "/./"


class About(Section):
    title: Annotated[str, Field(max_length=MAX_TITLE, coerce_numbers_to_str=True)] | None = None
    """A short name, by which people tell the job from others."""
    purpose: Annotated[str, Field(max_length=MAX_PURPOSE, coerce_numbers_to_str=True)] | None = None
    """Why it is run, such as a study's protocol."""


def check_requirement(text: str) -> str:
    try:
        is_plain = Requirement(text).url is None
    except InvalidRequirement:
        is_plain = False
    if not is_plain:
        raise ValueError(f"{text!r:.80} is no package with optional versions, such as monai>=1.4")
    return text


def rooted(pattern: str, folder: Path) -> str:
    """A pattern of `include` that holds wherever the job is loaded again."""
    if pattern.startswith("/"):
        return pattern
    return f"{folder.resolve()}{'/' if _START in pattern else _START}{pattern}"


def split_pattern(pattern: str) -> tuple[Path, str]:
    """The folder that a rooted pattern starts from, and the rest. One that was written as an absolute path has `/`."""
    folder, marker, rest = pattern.partition(_START)
    return (Path(folder or "/"), rest) if marker else (Path("/"), pattern.lstrip("/"))


def matches(root: Path, pattern: str) -> Iterator[str]:
    """A folder stands for all that is in it, apart from hidden files and Python's caches."""
    if (root / pattern).is_dir():
        pattern = f"{glob.escape(pattern)}/**"
    for match in glob.iglob(pattern, root_dir=root, recursive=True):
        path = Path(match)
        if (root / path).is_file() and "__pycache__" not in path.parts:
            yield path.as_posix()


def included_checksum(patterns: Sequence[str]) -> dict[str, int]:
    """Among a run's checksums of files, so that a resume notices an edit. Empty without `include`."""
    checksums = []
    for root, pattern in map(split_pattern, patterns):
        names = sorted(islice(matches(root, pattern), _MAX_ENTRIES))
        checksums += [(name, crc_of(root / name)) for name in names]
    return {"included": zlib.crc32(repr(checksums).encode())} if patterns else {}


_Text = Annotated[str, Field(min_length=1, max_length=4096, coerce_numbers_to_str=True)]
_Requirement = Annotated[str, Field(max_length=200), AfterValidator(check_requirement)]
SiteNames = Annotated[tuple[_Text, ...], BeforeValidator(listed)]
Patterns = Annotated[tuple[_Text, ...], Field(max_length=_MAX_ENTRIES), BeforeValidator(listed)]
Requirements = Annotated[tuple[_Requirement, ...], Field(max_length=_MAX_ENTRIES), BeforeValidator(listed)]
