"""The start of a run's master: it confines itself before any of a user's code runs.

A thread that had begun earlier would stay free. So this module imports little, since even numpy starts some.
"""

import importlib.util
import os
import pkgutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fedloom.errors import InputError
from fedloom.system.child import Parent
from fedloom.system.confinement import confine, without
from fedloom.system.start import import_torch

_PROGRAMS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/proc", "/sys")
_OF_ETC = ("ld.so.cache", "passwd", "group", "nsswitch.conf", "hosts", "localtime", "mime.types", "alternatives")
_DEVICES = ("null", "zero", "random", "urandom", "shm", "nvidia*", "dri", "kfd")
#: An editable install has these in several places.
_PACKAGES = ("fedloom", "fedloom.launch", "fedloom.master", "fedloom.protos", "fedloom.worker")
#: Where libraries keep their files. Each becomes a folder of the run's own.
_HOMES = {
    "HOME": "home",
    "XDG_CACHE_HOME": "cache",
    "FEDLOOM_CACHE": "cache",
    "FEDLOOM_STATE": "state",
    "TMPDIR": "tmp",
}


class Places(NamedTuple):
    federation: Path
    #: The process may read these,
    job: Path
    data: list[Path]
    #: and write these.
    work: Path
    log: Path


def _installed() -> Iterator[Path]:
    """The system's programs and libraries, Python's, and fedloom."""
    yield from map(Path, (*_PROGRAMS, sys.prefix, sys.base_prefix, *filter(None, sys.path)))
    yield from (Path("/etc", name) for name in _OF_ETC)
    for package in _PACKAGES:
        spec = importlib.util.find_spec(package)
        assert spec and spec.origin
        yield Path(spec.origin).parent
        yield Path(spec.origin).resolve().parent


def _move_in(places: Places) -> None:
    with places.log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.chdir(places.job)
    for variable, name in _HOMES.items():
        os.environ[variable] = str(places.work / name)
    tempfile.tempdir = None


def _confine(places: Places) -> None:
    federation = places.federation
    for path in places.data:
        if federation.resolve().is_relative_to(path.resolve()):
            raise InputError(f"federation.yaml: data names {path}, which holds the federation's key. Name less.")
    devices = [device for pattern in _DEVICES for device in Path("/dev").glob(pattern)]
    readable = [*without(_installed(), federation), *places.data, places.job]
    own_threads = Path("/proc/self/task")  # a driver may name its threads there
    confine(readable, [*without(devices, federation), own_threads, places.work])


def enter(parent: Parent, places: Places, is_confined: bool, function: str, *arguments: str | Path) -> None:
    """Then call `function`, which is given as "module:name"."""
    _move_in(places)
    if is_confined:
        _confine(places)
    for name in _HOMES.values():  # only now, since an earlier master of this run may have left links in their place
        (places.work / name).mkdir(exist_ok=True)
    import_torch()
    pkgutil.resolve_name(function)(parent, *arguments)
