"""What a federated result is compared with: all data in one place, and each client alone."""

import copy
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch.utils.data import ConcatDataset, Dataset, TensorDataset

from fedloom.algorithm import Algorithm, Client, Server, Updates, Upload
from fedloom.config.components import by_worker
from fedloom.config.job import Job, ServerSettings
from fedloom.errors import InputError
from fedloom.model.loader import size_of
from fedloom.model.seeding import derive, draws_kept, seed_all
from fedloom.model.tensors import Tensors
from fedloom.task import Task, overrides

POOLED = "pooled"

log = logging.getLogger("fedloom")


def _joined(datasets: Sequence[Dataset]) -> Dataset:
    """Tensors stay tensors, which load faster and which a task's sampler may expect."""
    if len(datasets) == 1:
        return datasets[0]
    rows = [[(part.shape[1:], part.dtype) for part in data.tensors] for data in datasets if type(data) is TensorDataset]
    if len(rows) == len(datasets) and all(row == rows[0] for row in rows):
        return TensorDataset(*map(torch.cat, zip(*(vars(data)["tensors"] for data in datasets), strict=True)))
    return ConcatDataset(datasets)


def _clients(task: Task, job: Job) -> Mapping[Any, Dataset]:
    seed_all(job.seed)
    if not isinstance(found := task.clients(), Mapping) or not found:
        raise InputError("the task's clients() must give a mapping of id to Dataset, with at least one")
    return found


def _of_each(clients: Mapping[Any, Dataset], data_of: Callable[[Any], Dataset | None], job: Job) -> Iterator[Dataset]:
    """The data sets that a worker would get, in its order and under its seeds."""
    for client in sorted(clients, key=str):
        seed_all(derive(job.seed, "data", str(client)))
        if (data := data_of(client)) is not None:
            size_of(data, f"the data of the client {client!r}")
            yield data


def _with_methods(task: Task, **methods: Callable[..., Any]) -> Task:
    """A copy, so that the task's own methods still see its own clients."""
    twin = copy.copy(task)
    vars(twin).update(methods)
    return twin


class Pooled(Algorithm):
    """One client holds the data of all. Loading its job sets `clients_per_round` to that one."""

    @classmethod
    def _adapt(cls, task: Task, job: Job) -> Task:
        clients = cache(lambda: _clients(task, job))

        def union(data_of: Callable[[Any], Dataset | None]) -> Dataset | None:
            return _joined(parts) if (parts := list(_of_each(clients(), data_of, job))) else None

        methods: dict[str, Any] = {"clients": lambda: {POOLED: union(clients().__getitem__)}}
        if overrides(task, "validation_data"):
            methods["validation_data"] = cache(lambda _: union(task.validation_data))
        return _with_methods(task, **methods)

    def check(self, job: Job) -> None:
        if by_worker(job):
            raise InputError("pooled needs all the data in one place, but the task has {worker}. Name all its files.")

    def update(self, server: Server, updates: Updates) -> None:
        if len(server.clients) > 1:
            raise InputError("pooled needs all the data in one place, but this run has several sites. Use fedavg.")
        super().update(server, updates)


class Local(Algorithm):
    """No federation, as a baseline. Loading its job sets `client.local` to every tensor."""

    @classmethod
    def _adapt(cls, task: Task, job: Job) -> Task:
        """Clients' own models are scored on validation data. If there is none, the test data stands in."""

        @cache
        def test_sets() -> dict[str, Dataset]:
            with draws_kept():
                if overrides(task, "validation_data"):
                    found = _of_each(_clients(task, job), task.validation_data, job)
                    if next(found, None) is not None:
                        return {}
                seed_all(job.seed)
                data = task.test_data()
                if data is None:
                    return {}
                sets = {str(key): data[key] for key in data} if isinstance(data, Mapping) else {"": data}
            log.info("the task has no validation data, so `personal` scores each client's model on test data")
            return sets

        whole = cache(lambda: _joined(list(test_sets().values())))

        def held_out(client: Any) -> Dataset | None:
            if not (sets := test_sets()):
                return task.validation_data(client)
            return sets[str(client)] if str(client) in sets else whole()

        return _with_methods(task, validation_data=held_out) if overrides(task, "test_data") else task

    def check(self, job: Job) -> None:
        if job.client.local != ("*",):
            raise InputError("with the algorithm local, each client keeps every tensor. Remove client.local.")
        if job.server != ServerSettings() or job.privacy or job.compression:
            raise InputError("with the algorithm local, nothing is uploaded. Remove server, privacy and compression.")

    def uploads(self) -> dict[str, Upload]:
        return {}

    def upload(self, client: Client) -> Tensors:
        client.model.changes(client.message)  # which refuses what no client could keep
        return {}

    def update(self, server: Server, updates: Updates) -> None:
        pass
