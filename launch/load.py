"""From a job file to a program that has passed every check that needs no data."""

import os
from collections.abc import Mapping
from typing import Any

from fedloom import algorithms, tasks
from fedloom.algorithm import Algorithm
from fedloom.algorithms.rules import check_job
from fedloom.config.jobfile import Overrides, load_job
from fedloom.errors import InputError, user_code
from fedloom.launch import in_memory
from fedloom.model.devices import parse_device
from fedloom.program import Program
from fedloom.report.tracking import load_trackers
from fedloom.task import Task

_SERVER_SIDE = {name: name for name in ("fedadam", "fedyogi", "fedadagrad")} | {"fedavgm": "{name: sgd, momentum: 0.9}"}


def load_program(source: str | os.PathLike[str] | Mapping[str, Any], overrides: Overrides = ()) -> Program:
    source, objects = in_memory.take_objects(source)
    found = load_job(source, overrides)
    parse_device(found.job.cluster.device)
    if (name := found.job.algorithm.name.lower()) in _SERVER_SIDE:
        optimizer = _SERVER_SIDE[name]
        raise InputError(f"algorithm: {name} is FedAvg with a server optimizer. Write server.optimizer: {optimizer}")
    task = in_memory.load("task", found, Task, tasks.BUILT_IN, objects)  # type: ignore[type-abstract]
    algorithm = in_memory.load("algorithm", found, Algorithm, algorithms.BUILT_IN, objects)
    trackers = [tracker.plain() for tracker in load_trackers(found)]
    job = found.job.replace({"task": task.plain(), "algorithm": algorithm.plain(), "log.trackers": trackers})
    with user_code("the algorithm's check()"):
        check_job(job, algorithm.build())
    return Program(job, task, algorithm)
