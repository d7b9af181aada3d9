"""A job together with the code that it names."""

from dataclasses import dataclass

from fedloom.algorithm import Algorithm
from fedloom.components import Component
from fedloom.job import Job
from fedloom.seeding import seed_all
from fedloom.task import Task


@dataclass(frozen=True)
class Program:
    job: Job
    task: Component[Task]
    algorithm: Component[Algorithm]

    def build_task(self, worker: int = 0) -> Task:
        seed_all(self.job.seed)  # a constructor that draws numbers draws the same ones everywhere
        return self.task.build(worker)
