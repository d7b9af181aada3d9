"""`fedloom slurm`: a batch script for a job. It needs no torch, which a login node may be slow to load."""

import math
import os
import re
import shlex
import sys
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING

from fedloom.errors import InputError

if TYPE_CHECKING:
    from fedloom.config.job import ClusterSettings

_DEFAULT_WARNING_SECONDS = 120


def batch_script(
    job: Path, overrides: list[str], nodes: int, gpus: int, time: str | None, partition: str | None
) -> str:
    from fedloom.config.jobfile import load_job

    cluster = load_job(job, overrides).job.cluster
    if partition is not None and not re.fullmatch(r"[\w.,+-]+", partition, re.ASCII):
        raise InputError(f"--partition: {partition!r} is not a partition's name. `sinfo` lists them.")
    ranks = (cluster.ranks or gpus or 1) if cluster.parallel else 1
    tasks = 1 + _workers(cluster, nodes, gpus, ranks)
    cpus = ranks * (cluster.threads + cluster.loader_workers)
    asked = {
        "job-name": re.sub(r"[^\w.-]", "_", job.stem, flags=re.ASCII),
        "nodes": nodes,
        "ntasks-per-node": math.ceil(tasks / nodes),
        "cpus-per-task": cpus,
        "gpus-per-node": gpus,
        "time": time,
        "partition": partition,
    }
    # One pass over the commented script, so that no text of the user's is ever searched.
    command = shlex.join([sys.executable, "-P", "-m", "fedloom", "run", str(job.absolute()), *overrides])
    filled = {
        r"#SBATCH --job-name.*--cpus-per-task=1\n(?=#SBATCH)": "".join(
            f"#SBATCH --{key}={value}\n" for key, value in asked.items() if value
        ),
        r"USR1@120": f"USR1@{_warning_seconds(time)}",
        r"FEDLOOM_NOTES=(?=\$\(mktemp)": f"cd {shlex.quote(os.getcwd())} || exit\nFEDLOOM_NOTES=",
        r"--ntasks=4 --cpus-per-task=1": f"--ntasks={tasks} --cpus-per-task={cpus}",
        r"fedloom run job\.yaml": command,
    }
    template = re.sub(r"(?m)^# .*\n", "", resources.files("fedloom.launch").joinpath("job.sbatch").read_text())
    values, pattern = list(filled.values()), "|".join(f"({part})" for part in filled)
    return re.sub(pattern, lambda match: values[(match.lastindex or 1) - 1], template, flags=re.DOTALL)


def _workers(cluster: "ClusterSettings", nodes: int, gpus: int, ranks: int) -> int:
    if not gpus:
        return max(nodes, cluster.workers)
    if gpus % ranks:
        raise InputError(f"each worker needs cluster.ranks={ranks} GPUs. Make --gpus-per-node a multiple of that.")
    return nodes * gpus // ranks


def _warning_seconds(time: str | None) -> int:
    """A tenth of the limit, within reason: a job that is warned as soon as it starts would never finish."""
    if time is None or time.lower() in ("infinite", "unlimited"):
        return _DEFAULT_WARNING_SECONDS
    if not re.fullmatch(r"(\d{1,6}-)?\d{1,6}(:\d{1,6}){0,2}", time, re.ASCII):
        raise InputError(f"--time: {time!r} is not a time. Write minutes, HH:MM:SS or DAYS-HH, as in 4:00:00.")
    parts = [int(part) for part in re.split("[-:]", time)]
    units = (86400, 3600, 60, 1) if "-" in time else (3600, 60, 1) if len(parts) == 3 else (60, 1)
    seconds = sum(part * unit for part, unit in zip(parts, units, strict=False))
    return min(600, max(10, seconds // 10)) if seconds else _DEFAULT_WARNING_SECONDS
