"""Running a sweep from Python."""

import codecs
import locale
import logging
import os
import signal
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from pydantic_core import PydanticSerializationError, to_jsonable_python

from fedloom.config.grid import SweepPlan, load_plan, make_layer
from fedloom.config.jobfile import Overrides, parse_overrides
from fedloom.errors import FedloomError, InputError, StoppedError
from fedloom.evaluation.history import read_history
from fedloom.launch.api import FinishedRun
from fedloom.launch.objects import Source, take_objects
from fedloom.launch.sweep.check import load_point
from fedloom.launch.sweep.run import run_sweep
from fedloom.model.devices import torch_settings_restored
from fedloom.report.comparison import Comparison
from fedloom.report.export import run_rows
from fedloom.report.logs import show_messages
from fedloom.report.run import RunReader
from fedloom.report.sweep_folder import failure_of
from fedloom.report.table import Table
from fedloom.system.child import Child, Parent, wait_for_any
from fedloom.system.limits import ExitWatch

log = logging.getLogger("fedloom")


@dataclass(repr=False)
class Sweep:
    """A sweep whose points have all finished or failed."""

    out: Path
    #: The finished runs, by the name of their folder.
    runs: dict[str, FinishedRun]
    #: The others, each with its error.
    failed: dict[str, str]
    #: What `results.csv` holds: a dict for each point.
    rows: list[dict[str, Any]]

    def __repr__(self) -> str:
        return f"<the sweep in {self.out}, with {len(self.runs)} in .runs and {len(self.failed)} in .failed; see .rows>"


def _plain(value: Any) -> Any:
    try:
        return to_jsonable_python(value, fallback=lambda odd: list(odd) if isinstance(odd, range) else odd.tolist())
    except (PydanticSerializationError, AttributeError):
        raise InputError("a sweep's keys hold numbers, text, lists, dicts, and classes such as a Task.") from None


def _be_sweep_process(_caller: Parent, plan: SweepPlan, overwrite: bool, parallel: int | None) -> None:
    show_messages()
    run_sweep(plan, overwrite, parallel)


def _copy_to_stderr(child: Child, output: BinaryIO) -> None:
    """Until the child closes `output`. A notebook shows only what its own process writes."""
    decoder = codecs.getincrementaldecoder(locale.getpreferredencoding(False))(errors="replace")
    while True:
        child.poll()  # or a child that sends a long error would wait forever
        if wait_for_any([child], [output]):
            written = output.read(1 << 16)
            if not written:
                return
            sys.stderr.write(decoder.decode(written))


def _run_in_fresh_process(plan: SweepPlan, overwrite: bool, parallel: int | None) -> None:
    """A sweep forks its points, and the caller's process may have threads or CUDA, which do not survive a fork."""
    exits = ExitWatch()
    read_end, write_end = os.pipe()
    with open(read_end, "rb", buffering=0) as output:
        try:
            child = Child(_be_sweep_process, plan, overwrite, parallel, stderr=write_end)
        finally:
            os.close(write_end)
        with child:
            try:
                _copy_to_stderr(child, output)
                code = child.wait()
            except KeyboardInterrupt:
                child.send_signal(signal.SIGUSR1)
                _copy_to_stderr(child, output)
                raise StoppedError("the sweep was stopped. Call it again, without overwrite, to resume.") from None
    if child.error:
        raise child.error
    if code:
        raise FedloomError(f"the sweep's process {exits.describe(code)}")


def sweep(
    job: Source,
    grid: Mapping[str, Iterable[Any]] | None = None,
    overrides: Overrides = (),
    *,
    overwrite: bool = False,
    parallel: int | None = None,
) -> Sweep:
    """Run a job, or a sweep file, for each combination of the values in `grid`. `overrides` hold for all points.

    A class may stand wherever its name would. If one exists only in this process, the points run here, one by one.

    Raises `InputError` before any point starts if one is wrong, and `FedloomError` when the sweep is stopped.
    """
    show_messages()
    job, changes, objects = take_objects(job, {"fixed": parse_overrides(overrides), "grid": grid})
    if parallel is not None and (parallel < 1 or (objects and parallel > 1)):
        raise InputError("parallel must be at least 1. Above 1, it needs a task that other processes can import.")
    plain = _plain({"job": job} | changes)
    plan = load_plan(plain["job"], make_layer(plain["fixed"], plain["grid"], ""))
    if objects:
        run_sweep(plan, overwrite, objects=objects)
    else:
        _run_in_fresh_process(plan, overwrite, parallel)

    runs = {}
    failed = {}
    for point in plan.points:
        if (failure := failure_of(point.folder)) is not None:
            failed[point.folder.name] = failure
            continue
        with torch_settings_restored():
            program = load_point(point, objects)
        history = list(read_history(point.folder / "metrics.jsonl"))
        runs[point.folder.name] = FinishedRun(program, RunReader(point.folder).summary, history)
    comparison = Comparison([plan.folder])
    table = Table(comparison, plan.table)
    for sentence in table.spent:
        log.info("%s", sentence)
    return Sweep(plan.folder, runs, failed, run_rows(comparison, table))
