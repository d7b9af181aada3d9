"""A sweep from top to bottom: check every point, run those that have not finished, and write the tables."""

import errno
import importlib
import logging
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import Any

import torch

from fedloom.config.grid import Point, SweepPlan
from fedloom.errors import FedloomError, InputError, StoppedError
from fedloom.launch.local import has_gpu_driver
from fedloom.launch.master import run_in_process
from fedloom.launch.sweep.check import CheckedPoints, check_points, load_pending, load_point
from fedloom.launch.sweep.pool import PointPool, check_apart, note_failure, prepare
from fedloom.launch.sweep.progress import SweepProgress
from fedloom.master.store.folder import RunFolder
from fedloom.model.devices import torch_settings_restored
from fedloom.report.export import as_markdown
from fedloom.report.page import write_sweep_results
from fedloom.report.sweep_folder import DATA, ERROR, LOG, failure_of, write_manifest
from fedloom.report.table import Table
from fedloom.system.files import writing
from fedloom.system.forks import may_fork, watching_imports
from fedloom.system.locks import locked
from fedloom.system.text import counted, printable

log = logging.getLogger("fedloom")


def _import_libraries(checked: CheckedPoints) -> None:
    """Import what the points need, under the variables that they would have. Each point sets those again."""
    before = {name: os.environ.get(name) for name in checked.variables}
    os.environ.update(checked.variables)
    with warnings.catch_warnings(action="ignore"), watching_imports():
        for name in checked.libraries:
            with suppress(Exception):  # a point that needs it imports it itself
                importlib.import_module(name)
    for name, value in before.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def check_in_child(points: Sequence[Point], overwrite: bool, sibling: Point | None = None) -> CheckedPoints:
    """Check the points in a child, and import here what they would import, so that their forks share it.

    With a GPU, an import might start CUDA, which does not survive a fork. There they share only torch and fedloom.
    """
    torch.set_num_threads(1)
    check = partial(check_points, points, overwrite, sibling=sibling)
    if has_gpu_driver():
        return check_apart(check)
    for point in points:
        load_point(point)
    checked = check_apart(check)
    if len(checked.pending) > 1 and may_fork():
        _import_libraries(checked)
    return checked


@contextmanager
def _holding(plan: SweepPlan, shared: bool) -> Iterator[None]:
    """Lock the sweep's folder. The tasks of a job array share the lock."""
    if (plan.folder / "metrics.jsonl").exists():
        raise InputError(f"{plan.folder} holds a single run. Give the sweep a folder of its own, with out=DIR.")
    with ExitStack() as lock:
        try:
            plan.folder.mkdir(parents=True, exist_ok=True)
            lock.enter_context(locked(plan.folder / ".sweep.lock", shared, wait=False))
        except BlockingIOError:
            raise InputError(f"another sweep is running in {plan.folder}. Stop it, or choose another 'out'.") from None
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise FedloomError(f"cannot write {plan.folder}: {error.strerror}. Make room.") from None
            raise InputError(f"out: cannot use {plan.folder} as a sweep's folder: {error.strerror}") from None
        yield


def _erase(point: Point) -> None:
    """All points are erased before any starts, so that a sweep which is stopped and resumed keeps no old run."""
    if point.folder.exists():
        with closing(RunFolder(point.folder, overwrite=True)) as folder, writing(point.folder):
            folder.clear(keep_privacy=False, name=folder.run_name())
            for name in (LOG, ERROR, DATA):
                (point.folder / name).unlink(missing_ok=True)


def _run_side_by_side(checked: CheckedPoints, parallel: int | None, progress: SweepProgress) -> None:
    pool = PointPool(checked.pending, checked.gpus, parallel)
    for point in pool.run():
        if point:
            progress.ended(point)
        progress.break_silence(pool.running)


def _run_here(checked: CheckedPoints, objects: Mapping[str, Any], progress: SweepProgress) -> None:
    """Run the points one after another, for a task or an algorithm that exists only in this process."""
    for pending in checked.pending:
        point = pending.point
        prepare(pending)
        try:
            with torch_settings_restored():
                run_in_process(load_pending(pending, objects), False, may_exit=False)
        except StoppedError:
            return
        except FedloomError as error:
            note_failure(point, str(error))
        progress.ended(point)


def _has_ended(point: Point) -> bool:
    return (point.folder / "summary.json").exists() or (point.folder / ERROR).exists()


def _finished_sibling(plan: SweepPlan, index: int) -> Point | None:
    """The tasks of a job array may start days apart. Each is checked against one that has finished."""
    others = (point for at, point in enumerate(plan.points) if at != index)
    return next((point for point in others if (point.folder / "summary.json").exists()), None)


def run_sweep(
    plan: SweepPlan,
    overwrite: bool = False,
    parallel: int | None = None,
    only: int | None = None,
    objects: Mapping[str, Any] = {},
) -> Table | None:
    """Without `objects`, this process must be fresh, since it is forked. `only` is the index of one point to run.

    Gives the table, unless other tasks of a job array have yet to end. A point's failure raises nothing.
    """
    if only is not None and only >= len(plan.points):
        raise InputError(f"--point is {only}, but the sweep's points are numbered from 0 to {len(plan.points) - 1}")
    points = plan.points if only is None else [plan.points[only]]
    if objects:
        with torch_settings_restored():
            checked = check_points(points, overwrite, objects)
    else:
        checked = check_in_child(points, overwrite, None if only is None else _finished_sibling(plan, only))
    pending = [one.point for one in checked.pending]
    files_lock = plan.folder / ".files.lock"

    with _holding(plan, shared=only is not None):
        if overwrite:
            for point in points:
                _erase(point)
        with writing(plan.folder), locked(files_lock):
            write_manifest(plan)
            for point in points:
                (point.folder / ERROR).unlink(missing_ok=True)
            for point in pending:  # it may have finished under another `rounds` or `stop`
                (point.folder / "summary.json").unlink(missing_ok=True)
        done = f", of which {len(points) - len(pending)} had finished" if len(pending) < len(points) else ""
        log.info("sweeping %s in %s%s", counted(len(points), "point"), plan.folder, done)
        progress = SweepProgress(pending, len(points))
        if objects:
            _run_here(checked, objects, progress)
        else:
            _run_side_by_side(checked, parallel, progress)
        with writing(plan.folder), locked(files_lock):
            table = None
            if only is None or all(map(_has_ended, plan.points)):
                table = write_sweep_results(plan.folder)
    if not all(map(_has_ended, points)):
        raise StoppedError("the sweep was stopped. Run it again, without any --overwrite, to resume.")
    return table


def sweep_command(plan: SweepPlan, overwrite: bool, parallel: int | None, only: int | None, check: bool) -> None:
    if check:
        pending = {one.point.folder for one in check_in_child(plan.points, overwrite).pending}
        for index, point in enumerate(plan.points):
            print(printable(f"{index} {point.folder}{'' if point.folder in pending else ' (finished)'}"))
        return
    if table := run_sweep(plan, overwrite, parallel, only):
        print(as_markdown(table), end="", flush=True)
        log.info("Results are in %s and %s", plan.folder / "results.csv", plan.folder / "report.html")
    points = plan.points if only is None else [plan.points[only]]
    if failed := [point.folder for point in points if failure_of(point.folder) is not None]:
        raise FedloomError(
            f"{len(failed)} of {counted(len(points), 'point')} failed; see {failed[0] / LOG}. "
            "Run the sweep again to retry them."
        )
