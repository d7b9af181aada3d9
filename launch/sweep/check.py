"""A sweep's points as programs, and all that can be known of them before the first starts."""

import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from fedloom.config.code import edited_files, is_installed
from fedloom.config.components import by_worker
from fedloom.config.grid import Point
from fedloom.config.job import Job
from fedloom.config.jobfile import JobFile
from fedloom.errors import FedloomError, InputError, user_code
from fedloom.evaluation.further_tests import load_test_data
from fedloom.launch.load import needs_workers, program_of
from fedloom.launch.sweep.data import DataChecksums
from fedloom.launch.sweep.earlier import find_earlier_run, refuse_mixing
from fedloom.master.schedules.clock import check_seconds_file
from fedloom.master.store.fork import check_fork
from fedloom.master.store.settling import file_checksums
from fedloom.model.build import check_init
from fedloom.model.devices import count_devices
from fedloom.model.seeding import seed_all
from fedloom.program import Program
from fedloom.report.tracking import build_trackers

log = logging.getLogger("fedloom")


@dataclass(frozen=True)
class Pending:
    """A point that has yet to finish, and what it needs."""

    point: Point
    cores: int
    gpus: int
    #: Its job, and the checksums of its code and of its data, as they were at the check.
    job_file: JobFile
    checksums: dict[str, int]
    data: dict[str, int]


@dataclass(frozen=True)
class CheckedPoints:
    pending: list[Pending]
    #: The GPUs at hand.
    gpus: int
    #: The installed modules that were imported by the end of the check.
    libraries: list[str]
    #: The environment variables that the check's tasks and trackers set. Libraries read some only as they are imported.
    variables: dict[str, str]


@contextmanager
def _naming(point: Point) -> Iterator[None]:
    try:
        yield
    except FedloomError as error:
        raise type(error)(f"the point {point.folder.name}: {error}") from error.__cause__


def _job_file(point: Point) -> JobFile:
    with _naming(point):
        found = point.load()
        return found if needs_workers(found) else replace(found, job=found.job.replace({"cluster.workers": 0}))


def load_point(point: Point, objects: Mapping[str, Any] = {}) -> Program:
    found = _job_file(point)
    with _naming(point):
        return program_of(found, objects)


def load_pending(pending: Pending, objects: Mapping[str, Any] = {}) -> Program:
    """The point as it was checked. People edit their files while a sweep runs."""
    program = program_of(pending.job_file, objects)
    if edits := edited_files(pending.checksums, file_checksums(program)):
        raise InputError(
            f"{' and '.join(edits)} changed while the sweep ran. Undo that and run it again, or pass --overwrite."
        )
    return program


def _count_clients(program: Program) -> int | None:
    """None if it cannot be known. Reading the data also fills the cache of parsed data, once for all the points."""
    try:
        task = program.build_task()
        with user_code("the task's clients()"):
            seed_all(program.job.seed)
            count = len(task.clients())
        with user_code("the task's test_data()"):
            load_test_data(program.job, task)
    except InputError:
        raise
    except FedloomError:
        return None  # the user's code has raised, which fails this point alone
    return None if by_worker(program.job) else count


def _cores_and_gpus(job: Job, gpus: int) -> tuple[int, int]:
    cluster = job.cluster
    workers = max(1, cluster.workers)
    if cluster.device in ("auto", "cuda"):
        wanted = workers * cluster.ranks_per_worker(gpus)
    elif cluster.device in ("cpu", "mps"):
        wanted = 0
    else:
        wanted = gpus  # a point that names its GPU by number must see them all
    return workers * cluster.cores_per_worker(gpus), min(gpus, wanted)


def _check_settings(job: Job, folders: set[Path]) -> None:
    build_trackers(job)
    for start in filter(None, [job.init, job.fork.run if job.fork else None]):
        if not folders.isdisjoint([start, *start.parents]):
            raise InputError(f"it starts from {start}, one of the sweep's own runs. Choose another 'out'.")


def _check_start(program: Program, clients: int | None) -> None:
    """Check what a point starts from, if it has no run to resume."""
    job = program.job
    check_seconds_file(job)
    if job.fork:
        check_fork(program)
        return
    if job.init:
        check_init(job.init)
    if clients:
        job.check_delta(clients)


def check_points(
    points: Sequence[Point],
    overwrite: bool,
    objects: Mapping[str, Any] = {},
    with_data: bool = True,
    gpus: int | None = None,
    sibling: Point | None = None,
) -> CheckedPoints:
    """Check without changing any run. This calls the user's code, so no point may be forked from this process.

    `sibling` is a finished point of the same sweep, which is not to run, but whose code and job must be the same.
    """
    environment = dict(os.environ)
    job_files = [_job_file(point) for point in points]
    workers = points[0].load().job.cluster.workers
    if "cluster.workers" in job_files[0].given and workers != job_files[0].job.cluster.workers:
        log.info("each point runs in one process, not on %d workers, unless the sweep itself sets that key", workers)
    if gpus is None:
        gpus = count_devices("cuda")
    folders = {point.folder for point in points}
    data_checksums = DataChecksums(points[0].folder.parent)
    pending: list[Pending] = []
    counts: dict[str, int | None] = {}
    outdated: dict[str, list[str]] = {}
    for point, found in zip(points, job_files, strict=True):
        with _naming(point):
            program = program_of(found, objects)
            job = program.job
            checksums = file_checksums(program)
            _check_settings(job, folders)
            data = data_checksums.of(program) if with_data else {}
            earlier = None if overwrite else find_earlier_run(program, checksums, data)
            if earlier and earlier.edits:
                outdated[point.folder.name] = earlier.edits
            if earlier and earlier.finished:
                continue
            task = job.task.model_dump_json()
            if task not in counts:
                counts[task] = _count_clients(program) if with_data else None
            count = counts[task]
            if earlier is None:
                _check_start(program, count)
            if count and isinstance(job.clients_per_round, int) and job.clients_per_round > count:
                raise InputError(f"clients_per_round is {job.clients_per_round}, but the task has {count} clients.")
        pending.append(Pending(point, *_cores_and_gpus(job, gpus), found, checksums, data))
    if sibling and pending and not overwrite:
        program = load_point(sibling, objects)
        with _naming(sibling):
            earlier = find_earlier_run(program, file_checksums(program), data_checksums.of(program))
        if earlier and earlier.edits:
            outdated[sibling.folder.name] = earlier.edits
    refuse_mixing(outdated, trains=bool(pending))
    variables = {name: value for name, value in os.environ.items() if environment.get(name) != value}
    return CheckedPoints(pending, gpus, _libraries(), variables)


def _libraries() -> list[str]:
    with torch.enable_grad():  # a first step has torch import half a second's worth of modules
        torch.ones(1, requires_grad=True).backward(torch.ones(1))
    files = {name: str(getattr(module, "__dict__", {}).get("__file__")) for name, module in list(sys.modules.items())}
    return [name for name, file in files.items() if is_installed(file) and not name.endswith("__main__")]
