"""From a job file to a program that has passed every check that needs no data."""

import os
from collections.abc import Mapping
from typing import Any

from fedloom import algorithms, tasks
from fedloom.algorithm import Algorithm
from fedloom.algorithms.rules import check_job
from fedloom.components import load_component
from fedloom.devices import parse_device
from fedloom.errors import user_code
from fedloom.jobfile import Overrides, load_job
from fedloom.program import Program
from fedloom.task import Task


def load_program(source: str | os.PathLike[str] | Mapping[str, Any], overrides: Overrides = ()) -> Program:
    found = load_job(source, overrides)
    parse_device(found.job.cluster.device)
    task = load_component("task", found.job.task, Task, tasks.BUILT_IN, found.base)  # type: ignore[type-abstract]
    algorithm = load_component("algorithm", found.job.algorithm, Algorithm, algorithms.BUILT_IN, found.base)
    job = found.job.replace({"task": task.plain(), "algorithm": algorithm.plain()})
    with user_code("the algorithm's check()"):
        check_job(job, algorithm.build())
    return Program(job, task, algorithm)
