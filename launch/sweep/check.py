"""A sweep's points as programs, and all that can be known of them before the first starts."""

import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from fedloom.config.code import is_installed
from fedloom.config.components import by_worker
from fedloom.config.grid import Point
from fedloom.config.job import Job
from fedloom.config.jobfile import JobFile
from fedloom.errors import FedloomError, InputError, user_code
from fedloom.evaluation.evaluator import load_test_data
from fedloom.evaluation.stopping import check_settings
from fedloom.launch.load import program_of
from fedloom.master.store.checkpoints import Checkpoints
from fedloom.master.store.client_states import ClientStates
from fedloom.master.store.run import changes, file_checksums, open_fork, settle, warn_of_edits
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


@dataclass(frozen=True)
class Findings:
    pending: list[Pending]
    #: The GPUs at hand.
    gpus: int
    #: The installed modules that were imported by the end of the check.
    libraries: list[str]


def _needs_workers(found: JobFile) -> bool:
    """Otherwise a point has the same bits in one process, and leaves the other cores to the other points."""
    job, asked = found.job, "cluster.workers" in found.given and {"cluster", "cluster.workers"} & set(found.overridden)
    by_the_clock = (job.round.timeout or job.asynchronous) and not job.simulate
    return bool(asked or by_the_clock or by_worker(job) or job.cluster.parallel)


@contextmanager
def _naming(point: Point) -> Iterator[None]:
    try:
        yield
    except FedloomError as error:
        raise type(error)(f"the point {point.folder.name}: {error}") from error.__cause__


def load_point(point: Point, objects: Mapping[str, Any] = {}) -> Program:
    with _naming(point):
        found = point.load()
        if not _needs_workers(found):
            found = replace(found, job=found.job.replace({"cluster.workers": 0}))
        return program_of(found, objects)


def _has_finished(program: Program) -> bool:
    """Raises if the point's folder holds a run that it cannot resume."""
    job, folder = program.job, program.job.out / "checkpoints"
    stored = Checkpoints(folder, ClientStates(folder / "clients", folder), job.checkpoint).find()
    ended = (job.out / "summary.json").exists() and (job.out / "model.safetensors").exists()
    if stored is None or not (ended or (stored.round and stored.trained)):
        return False
    job, files = settle(job, stored), file_checksums(program)
    found = changes(stored, program, job, files)
    if job.rounds < stored.round:
        found.append(f"it has done {stored.round} rounds, and rounds is now {job.rounds}")
    if found:
        raise InputError(
            f"cannot resume its run: {'; '.join(found)}. Undo that, choose another 'out', or pass --overwrite."
        )
    before, now = Job.model_validate(stored.job).plain(), job.plain()
    finished = ended and all(before[key] == now[key] for key in ("rounds", "stop", "log"))
    if finished:
        warn_of_edits(stored, files)
        if before["eval"] != now["eval"]:
            log.warning("%s has finished, so its figures are those of the earlier 'eval'", job.out.name)
    return finished


def _count_clients(program: Program) -> int | None:
    """Reading the data here also fills the cache of parsed data, once for all the points."""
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


def _needs(point: Point, job: Job, gpus: int) -> Pending:
    cluster = job.cluster
    processes = max(1, cluster.workers) * ((cluster.ranks or gpus or 1) if cluster.parallel else 1)
    # A point that names its GPU by number must see them all.
    wanted = {"auto": processes, "cuda": processes, "cpu": 0, "mps": 0}.get(cluster.device, gpus)
    return Pending(point, processes * (cluster.threads + cluster.loader_workers), min(gpus, wanted))


def check_points(
    points: Sequence[Point],
    overwrite: bool,
    objects: Mapping[str, Any] = {},
    with_data: bool = True,
    gpus: int | None = None,
) -> Findings:
    """Changes no run. It calls the user's code, so the points must not be forked from the process that checks them."""
    programs = [load_point(point, objects) for point in points]
    workers = points[0].load().job.cluster.workers
    if "cluster.workers" in programs[0].given and workers != programs[0].job.cluster.workers:
        log.info("each point runs in one process, not on %d workers, unless the sweep itself sets that key", workers)
    if gpus is None:
        gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    pending, counts, folders = [], dict[str, int | None](), {point.folder for point in points}
    for point, program in zip(points, programs, strict=True):
        job = program.job
        with _naming(point):
            check_settings(job)
            build_trackers(job)
            for start in filter(None, [job.init, job.fork.run if job.fork else None]):
                if not folders.isdisjoint([start, *start.parents]):
                    raise InputError(f"it starts from {start}, one of the sweep's own runs. Choose another 'out'.")
            if not overwrite and _has_finished(program):
                continue
            if job.fork and (overwrite or not any(job.out.glob("checkpoints/round-*"))):
                open_fork(program, file_checksums(program))
            if (task := job.task.model_dump_json()) not in counts:
                counts[task] = _count_clients(program) if with_data else None
            if (count := counts[task]) and isinstance(job.clients_per_round, int) and job.clients_per_round > count:
                raise InputError(f"clients_per_round is {job.clients_per_round}, but the task has {count} clients.")
        pending.append(_needs(point, job, gpus))
    return Findings(pending, gpus, _libraries())


def _libraries() -> list[str]:
    with torch.enable_grad():  # a first step has torch import half a second's worth of modules
        torch.ones(1, requires_grad=True).backward(torch.ones(1))
    files = {name: str(getattr(module, "__dict__", {}).get("__file__")) for name, module in list(sys.modules.items())}
    return [name for name, file in files.items() if is_installed(file) and not name.endswith("__main__")]
