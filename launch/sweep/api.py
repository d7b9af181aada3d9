"""Running a sweep from Python."""

import json
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import PydanticSerializationError, to_jsonable_python

from fedloom.config.grid import load_plan, make_layer
from fedloom.config.jobfile import Overrides, parse_overrides
from fedloom.errors import FedloomError, InputError, StoppedError
from fedloom.evaluation.history import read_history
from fedloom.launch.api import Result
from fedloom.launch.load import Source, take_objects
from fedloom.launch.sweep.check import load_point
from fedloom.launch.sweep.run import run_sweep
from fedloom.model.devices import torch_settings_restored
from fedloom.report.comparison import Comparison
from fedloom.report.export import run_rows
from fedloom.report.logs import show_messages
from fedloom.report.run import Run
from fedloom.report.sweep_folder import failure_of
from fedloom.report.table import Table
from fedloom.system.limits import ExitWatch
from fedloom.system.processes import die_with_parent

#: Ends the messages of the sweep's process, and is followed by its error.
_ERROR_FOLLOWS = "\0error\n"

log = logging.getLogger("fedloom")


@dataclass(repr=False)
class Sweep:
    """A sweep whose points have all finished or failed."""

    out: Path
    #: The finished runs, by the name of their folder.
    runs: dict[str, Result]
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
        raise InputError("a sweep's keys hold numbers, text, lists and dicts. Name a class as file.py:Class.") from None


def _run_in_fresh_process(brief: dict[str, Any]) -> None:
    """The caller's own may have threads or CUDA, which do not survive a fork."""
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "errors": "replace"}
    exits = ExitWatch()
    with subprocess.Popen([sys.executable, "-P", "-m", __name__], **pipes) as process:
        assert process.stdin and process.stderr
        try:
            with process.stdin:
                json.dump(brief | {"path": sys.path, "parent": os.getpid()}, process.stdin)
            for line in process.stderr:  # passed on, since a notebook shows only what its own process writes
                if line == _ERROR_FOLLOWS:
                    break
                sys.stderr.write(line)
            message = process.stderr.read()
        except KeyboardInterrupt:
            process.send_signal(signal.SIGUSR1)
            sys.stderr.write(process.stderr.read().partition(_ERROR_FOLLOWS)[0])
            raise StoppedError("the sweep was stopped. Call it again, without overwrite, to resume.") from None
    if process.returncode:
        kind = {InputError.exit_code: InputError, StoppedError.exit_code: StoppedError}.get(process.returncode)
        raise (kind or FedloomError)(message or f"the sweep's process {exits.describe(process.returncode)}")


def sweep(
    job: Source,
    grid: Mapping[str, Iterable[Any]] | None = None,
    overrides: Overrides = (),
    *,
    overwrite: bool = False,
    parallel: int | None = None,
) -> Sweep:
    """Run a job, or a sweep file, for each combination of the values in `grid`. `overrides` hold for all points.

    A task or an algorithm that exists only in this process runs here, one point after another.

    Raises `InputError` before any point starts if one is wrong, and `FedloomError` when the sweep is stopped.
    """
    show_messages()
    job, objects = take_objects(job)
    if parallel is not None and (parallel < 1 or (objects and parallel > 1)):
        raise InputError("parallel must be at least 1. Above 1, it needs a task that other processes can import.")
    brief = _plain({"job": job, "fixed": parse_overrides(overrides), "grid": grid})
    plan = load_plan(brief["job"], make_layer(brief["fixed"], brief["grid"], ""))
    if objects:
        run_sweep(plan, overwrite, objects=objects)
    else:
        _run_in_fresh_process(brief | {"overwrite": overwrite, "parallel": parallel})

    runs, failed = {}, {}
    for point in plan.points:
        if (failure := failure_of(point.folder)) is not None:
            failed[point.folder.name] = failure
            continue
        with torch_settings_restored():
            program = load_point(point, objects)
        history = list(read_history(point.folder / "metrics.jsonl"))
        runs[point.folder.name] = Result(program, Run(point.folder).summary, history)
    comparison = Comparison([plan.folder])
    table = Table(comparison, plan.table)
    for sentence in table.spent:
        log.info("%s", sentence)
    return Sweep(plan.folder, runs, failed, run_rows(comparison, table))


def _serve(brief: dict[str, Any]) -> None:
    die_with_parent(brief["parent"])
    sys.path[:] = brief["path"]
    show_messages()
    try:
        plan = load_plan(brief["job"], make_layer(brief["fixed"], brief["grid"], ""))
        run_sweep(plan, brief["overwrite"], brief["parallel"])
    except FedloomError as error:
        sys.stderr.write(f"{_ERROR_FOLLOWS}{error}")
        sys.exit(error.exit_code)


if __name__ == "__main__":
    _serve(json.load(sys.stdin))
