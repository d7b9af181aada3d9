"""What a federated result is compared with: all data in one place, and each client alone."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch.utils.data import ConcatDataset, Dataset, TensorDataset

from fedloom.algorithm import Algorithm, Client, Server, Updates, Upload
from fedloom.config.holdout import Holdout
from fedloom.config.job import Job
from fedloom.errors import InputError
from fedloom.model.loader import size_of
from fedloom.model.seeding import derive, draws_kept, seed_all
from fedloom.model.tensors import Tensors
from fedloom.task import Task, overrides, with_methods

POOLED = "pooled"

log = logging.getLogger("fedloom")


def _joined(datasets: Sequence[Dataset]) -> Dataset:
    """One data set of them all. Tensors stay tensors, which load faster and which a task's sampler may expect."""
    if len(datasets) == 1:
        return datasets[0]
    tensor_sets = [data for data in datasets if type(data) is TensorDataset]
    forms = [[(tensor.shape[1:], tensor.dtype) for tensor in data.tensors] for data in tensor_sets]
    if len(tensor_sets) < len(datasets) or any(form != forms[0] for form in forms):
        return ConcatDataset(datasets)
    columns = zip(*(data.tensors for data in tensor_sets), strict=True)
    return TensorDataset(*(torch.cat(column) for column in columns))


def _clients(task: Task, job: Job) -> Mapping[Any, Dataset]:
    seed_all(job.seed)
    found = task.clients()
    if not isinstance(found, Mapping) or not found:
        raise InputError("the task's clients() must give a mapping of id to Dataset, with at least one")
    return found


def _of_each(clients: Iterable[Any], data_of: Callable[[Any], Dataset | None], job: Job) -> Iterator[Dataset]:
    """The data sets that a worker would get, in its order and under its seeds."""
    for client in sorted(clients, key=str):
        seed_all(derive(job.seed, "data", str(client)))
        data = data_of(client)
        if data is not None:
            size_of(data, f"the data of the client {client!r}")
            yield data


class Pooled(Algorithm):
    """One client holds the data of all that train. Loading its job sets `clients_per_round` to that one."""

    @classmethod
    def adapt_task(cls, task: Task, job: Job) -> Task:
        clients = cache(lambda: _clients(task, job))

        holdout = Holdout(job)

        def union(data_of: Callable[[Any], Dataset | None]) -> Dataset | None:
            training = [key for key in clients() if str(key) not in holdout]
            parts = list(_of_each(training, data_of, job))
            return _joined(parts) if parts else None

        def pooled_clients() -> dict[Any, Dataset | None]:
            held_out = sorted((key for key in clients() if str(key) in holdout), key=str)
            found = dict(zip(held_out, _of_each(held_out, clients().__getitem__, job), strict=True))
            pooled = union(clients().__getitem__)
            return dict(found) if pooled is None else {POOLED: pooled, **found}

        def validation_data(client: Any) -> Dataset | None:
            return task.validation_data(client) if str(client) in holdout else pooled_validation()

        pooled_validation = cache(lambda: union(task.validation_data))
        methods: dict[str, Any] = {"clients": pooled_clients}
        if overrides(task, "validation_data"):
            methods["validation_data"] = validation_data
        for name in ("test_data", "test_sets", "holdout_data"):  # they may ask for the task's own clients
            methods[name] = getattr(task, name)
        return with_methods(task, **methods)

    def update(self, server: Server, updates: Updates) -> None:
        if len(server.clients) > 1:
            raise InputError("pooled needs all the data in one place, but this run has several sites. Use fedavg.")
        super().update(server, updates)


class Local(Algorithm):
    """No federation, as a baseline. Loading its job sets `client.local` to every tensor."""

    @classmethod
    def adapt_task(cls, task: Task, job: Job) -> Task:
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
            sets = test_sets()
            if not sets:
                return task.validation_data(client)
            return sets[str(client)] if str(client) in sets else whole()

        return with_methods(task, validation_data=held_out) if overrides(task, "test_data") else task

    def uploads(self) -> dict[str, Upload]:
        return {}

    def upload(self, client: Client) -> Tensors:
        client.model.changes(client.message)  # it refuses changes to the model that a client's state cannot hold
        return {}

    def update(self, server: Server, updates: Updates) -> None:
        pass
