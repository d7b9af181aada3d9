"""Checks a job before there is a model or any data."""

import copy

from fedloom.algorithm import Algorithm
from fedloom.config.job import Job
from fedloom.errors import InputError, require, user_code
from fedloom.model import optimizers
from fedloom.model.layout import Layout
from fedloom.plan import Plan
from fedloom.refusals.features import Setup
from fedloom.refusals.table import TABLE, Refusal
from fedloom.task import Task


def _no_model_yet() -> Layout:
    raise InputError("the algorithm's check() runs before there is a model. Use self.layout in start() instead.")


def setup_of(job: Job, algorithm: Algorithm, task: type[Task] | Task, federated: bool = False) -> Setup:
    algorithm = copy.copy(algorithm)  # it is about to be bound to a layout that raises
    return Setup(job, algorithm, task, Plan(job, algorithm, _no_model_yet), federated)


def _filled(text: str, row: Refusal, setup: Setup) -> str | None:
    """None unless the job has the row's feature together with one of the row's others."""
    feature = row.feature.find(setup)
    if feature is None:
        return None
    for candidate in row.others:
        other = candidate.find(setup)
        if other is not None:
            algorithm = setup.job.algorithm.name.rpartition(":")[2]
            return text.format(feature=feature, other=other, job=setup.job, algorithm=algorithm)
    return None


def first_refusal(setup: Setup) -> str | None:
    """The message of the first row that fits the job, or None if its features combine."""
    for row in TABLE:
        if message := _filled(f"{row.opening}{row.reason} {row.fix}", row, setup):
            return message
    return None


def first_reason(setup: Setup) -> str | None:
    """As `first_refusal`, but only the reason."""
    return next(filter(None, (_filled(row.reason, row, setup) for row in TABLE)), None)


def check_job(job: Job, algorithm: Algorithm, task: type[Task] | Task, federated: bool = False) -> None:
    """Raise `InputError` for whatever the job's keys, its algorithm and its task's methods rule out."""
    for key, optimizer in job.client.optimizers().items():
        optimizers.check(optimizer, key)
    optimizers.check(job.server.optimizer, "server.optimizer")
    with user_code("the algorithm's check()"):
        setup = setup_of(job, algorithm, task, federated)
        if setup.plan.dp_sgd:  # a worker's own job may have no privacy, and then has not asked for the accountant
            require("dp_accounting", "dp")
        if message := first_refusal(setup):
            raise InputError(message)
        setup.algorithm.check(job)
