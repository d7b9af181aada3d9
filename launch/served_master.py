"""The child process in which the coordinator runs one run's master.

A user's code will run here, so it first confines itself. Until then it must import nothing that starts a thread.
"""

import importlib.util
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from fedloom.config.job import ClusterSettings
from fedloom.config.jobfile import JobFile, load_job
from fedloom.errors import InputError
from fedloom.federation.coordinator import FederationSettings
from fedloom.federation.service.store import RunPaths, StoredRun, Terms
from fedloom.report.logs import show_messages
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


def _installed() -> Iterator[Path]:
    """The system's programs and libraries, Python's, and fedloom."""
    yield from map(Path, (*_PROGRAMS, sys.prefix, sys.base_prefix, *filter(None, sys.path)))
    yield from (Path("/etc", name) for name in _OF_ETC)
    for package in _PACKAGES:
        spec = importlib.util.find_spec(package)
        assert spec and spec.origin
        yield Path(spec.origin).parent
        yield Path(spec.origin).resolve().parent


def _move_in(paths: RunPaths) -> None:
    with paths.log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.chdir(paths.job)
    for variable, name in _HOMES.items():
        os.environ[variable] = str(paths.work / name)
    tempfile.tempdir = None


def _confine(federation: Path, data: list[Path], paths: RunPaths) -> None:
    for path in data:
        if federation.resolve().is_relative_to(path.resolve()):
            raise InputError(f"federation.yaml: data names {path}, which holds the federation's key. Name less.")
    devices = [device for pattern in _DEVICES for device in Path("/dev").glob(pattern)]
    confine([*without(_installed(), federation), *data, paths.job], [*without(devices, federation), paths.work])


def _load(run: StoredRun, paths: RunPaths, settings: FederationSettings) -> JobFile:
    """The run's folder and its connections are the coordinator's to decide."""
    fixed = {
        "out": str(paths.out),
        "cluster.transport": "grpc",
        "cluster.tls": None,
        "cluster.heartbeat_timeout": settings.heartbeat_timeout,
    }
    overrides = [*run.overrides, *(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in fixed.items())]
    return load_job(paths.job / run.file, overrides)


def main(parent: Parent, folder: Path, settings: FederationSettings, run: StoredRun, token: str) -> None:
    """`folder` is the federation's."""
    paths = RunPaths(folder, run)
    data = {name: folder / path.expanduser() for name, path in settings.data.items()}  # while HOME is the real one
    settings = settings.model_copy(update={"data": data})
    _move_in(paths)
    if settings.confine:
        _confine(folder, list(data.values()), paths)
    for name in _HOMES.values():  # only now, since an earlier master of this run may have left links in their place
        (paths.work / name).mkdir(exist_ok=True)
    show_messages()
    found = _load(run, paths, settings)
    import_torch()
    from fedloom.federation.service import master_side
    from fedloom.launch.federation import Port, coordinate, count_of_sites

    job = found.job
    coordinator = master_side.CoordinatorLink(parent)
    federation = master_side.RelayedMembership(folder, settings, run.submitter, coordinator).only(job.sites)
    terms = Terms(
        sites=list(job.sites) or None,
        to_begin=count_of_sites(job, found.given),
        to_go_on=job.round.min_sites or (1 if job.depends_on_real_time else None),
    )

    def open_port(cluster: ClusterSettings) -> Port:
        gate = master_side.RelayedGate(federation, token)
        return gate, master_side.RelayedService(cluster, gate, coordinator, terms)

    coordinate(federation, found, open_port)
