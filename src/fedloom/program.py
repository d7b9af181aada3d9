"""A job together with the code that it names."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fedloom.algorithm import Algorithm
from fedloom.config.components import Component
from fedloom.config.job import Job
from fedloom.model.seeding import seed_job
from fedloom.task import Task


@dataclass(frozen=True)
class Program:
    job: Job
    task: Component[Task]
    algorithm: Component[Algorithm]

    def build_task(self, worker: int = 0) -> Task:
        seed_job(self.job.seed)  # a constructor that draws numbers draws the same ones everywhere
        return self.task.build(worker)


def differing_keys(master: Mapping[str, Any], worker: Mapping[str, Any]) -> str:
    """How a worker's portable task settings differ from the master's, in words. Empty if they agree."""
    return "; ".join(
        f"task.{key} is {worker.get(key)!r} on the worker and {master.get(key)!r} on the master"
        for key in {**master, **worker}
        if master.get(key) != worker.get(key)
    )
