"""`fedloom slurm`: a batch script for a job or a sweep.

A job's script is written without importing torch, which is slow on a login node.
"""

import math
import os
import re
import shlex
import sys
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedloom.errors import InputError

if TYPE_CHECKING:
    from fedloom.config.job import ClusterSettings

_DEFAULT_WARNING_SECONDS = 120
#: Slurm's MaxArraySize refuses a higher index by default, so in a larger sweep a task has several points.
_MAX_TASKS = 1000
#: In these keys a comma may be part of one value.
_TEXT_KEYS = ("task.", "algorithm.", "out.", "init.", "cluster.", "log.", "client.local.", "stop.metric.")


def _directives(job: Path, asked: dict[str, Any], gpus: int, time: str | None, partition: str | None) -> str:
    if partition is not None and not re.fullmatch(r"[\w.,+-]+", partition, re.ASCII):
        raise InputError(f"--partition: {partition!r} is not a partition's name. `sinfo` lists them.")
    name = re.sub(r"[^\w.-]", "_", job.stem, flags=re.ASCII)
    asked = {"job-name": name, **asked, "gpus-per-node": gpus, "time": time, "partition": partition}
    return "".join(f"#SBATCH --{key}={value}\n" for key, value in asked.items() if value)


def _command(name: str, job: Path, overrides: list[str]) -> str:
    return shlex.join([sys.executable, "-P", "-m", "fedloom", name, str(job.absolute()), *overrides])


def is_sweep(job: Path, overrides: list[str]) -> bool:
    """Whether the arguments can only be those of a sweep."""
    from fedloom.config import grid, yamlfile

    for override in overrides:
        key, _, text = override.partition("=")
        may_hold_commas = key not in ("task", "algorithm") and f"{key}.".startswith(_TEXT_KEYS)
        if len(grid.split_values(text)) > 1 and not may_hold_commas:
            return True
    return grid.is_sweep_file(yamlfile.read(job))


def _as_ranges(indices: list[int]) -> str:
    """Sorted numbers as Slurm writes them, such as 0-3,7."""
    ranges: list[list[int]] = []
    for index in indices:
        if ranges and ranges[-1][-1] == index - 1:
            ranges[-1].append(index)
        else:
            ranges.append([index])
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in ranges)


def array_script(
    job: Path, overrides: list[str], at_once: int | None, gpus: int, time: str | None, partition: str | None
) -> str:
    """A task for each point that has not finished, on one node each. The data need not be on this host."""
    from fedloom.config.grid import command_line_layer, load_plan
    from fedloom.launch.sweep.check import check_points

    warning = _warning_seconds(time)
    plan = load_plan(job, command_line_layer(overrides))
    pending = check_points(plan.points, overwrite=False, with_data=False, gpus=gpus).pending
    if not pending:
        raise InputError(f"every point in {plan.folder} has finished. `fedloom sweep` prints the table.")
    left = {one.point.folder for one in pending}
    indices = sorted({index % _MAX_TASKS for index, point in enumerate(plan.points) if point.folder in left})
    array = _as_ranges(indices)
    if at_once:
        array += f"%{at_once}"
    asked = {
        "array": array,
        "nodes": 1,
        "ntasks": 1,
        "cpus-per-task": max(one.cores for one in pending),
        "signal": f"B:USR1@{warning}",
        "open-mode": "append",
    }
    body = resources.files("fedloom.launch").joinpath("sweep.sbatch").read_text()
    body = body.replace("POINTS", str(len(plan.points))).replace("TASKS", str(_MAX_TASKS))
    return (
        f"#!/bin/bash\n{_directives(job, asked, gpus, time, partition)}#SBATCH --requeue\n\n"
        f"cd {shlex.quote(os.getcwd())} || exit\n{body.replace('COMMAND', _command('sweep', job, overrides))}"
    )


def batch_script(
    job: Path, overrides: list[str], nodes: int, gpus: int, time: str | None, partition: str | None
) -> str:
    from fedloom.config.jobfile import load_job

    cluster = load_job(job, overrides).job.cluster
    ranks = cluster.ranks_per_worker(gpus)
    tasks = 1 + _workers(cluster, nodes, gpus, ranks)
    cpus = cluster.cores_per_worker(gpus)
    asked = {"nodes": nodes, "ntasks-per-node": math.ceil(tasks / nodes), "cpus-per-task": cpus}
    # Patterns in job.sbatch, and what replaces each. All are replaced in one pass, so the user's text is not searched.
    filled = {
        r"#SBATCH --job-name.*--cpus-per-task=1\n(?=#SBATCH)": _directives(job, asked, gpus, time, partition),
        r"USR1@120": f"USR1@{_warning_seconds(time)}",
        r"FEDLOOM_NOTES=(?=\$\(mktemp)": f"cd {shlex.quote(os.getcwd())} || exit\nFEDLOOM_NOTES=",
        r"--ntasks=4 --cpus-per-task=1": f"--ntasks={tasks} --cpus-per-task={cpus}",
        r"fedloom run job\.yaml": _command("run", job, overrides),
    }
    template = re.sub(r"(?m)^# .*\n", "", resources.files("fedloom.launch").joinpath("job.sbatch").read_text())
    values = list(filled.values())
    pattern = "|".join(f"({part})" for part in filled)
    return re.sub(pattern, lambda match: values[(match.lastindex or 1) - 1], template, flags=re.DOTALL)


def _workers(cluster: "ClusterSettings", nodes: int, gpus: int, ranks: int) -> int:
    if not gpus:
        return max(nodes, cluster.workers)
    if gpus % ranks:
        raise InputError(f"each worker needs cluster.ranks={ranks} GPUs. Make --gpus-per-node a multiple of that.")
    return nodes * gpus // ranks


def _warning_seconds(time: str | None) -> int:
    """How long before its time limit a job is told to stop: a tenth of the limit, from 10 s to 10 minutes.

    A fixed margin would stop a short job as soon as it starts.
    """
    if time is None or time.lower() in ("infinite", "unlimited"):
        return _DEFAULT_WARNING_SECONDS
    if not re.fullmatch(r"(\d{1,6}-)?\d{1,6}(:\d{1,6}){0,2}", time, re.ASCII):
        raise InputError(f"--time: {time!r} is not a time. Write minutes, HH:MM:SS or DAYS-HH, as in 4:00:00.")
    parts = [int(part) for part in re.split("[-:]", time)]
    if "-" in time:
        units = [86400, 3600, 60, 1]
    elif len(parts) == 3:
        units = [3600, 60, 1]
    else:
        units = [60, 1]
    seconds = sum(part * unit for part, unit in zip(parts, units, strict=False))
    return min(600, max(10, seconds // 10)) if seconds else _DEFAULT_WARNING_SECONDS
