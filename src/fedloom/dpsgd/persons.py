"""A person as the unit of privacy: a client's examples, in a group for each person."""

from collections.abc import Collection, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from fedloom.config.job import Job
from fedloom.config.protections import counts_persons
from fedloom.datasets.persons import numbered, person_id, person_ids
from fedloom.datasets.table import column_key
from fedloom.errors import InputError
from fedloom.task import Task, overrides

_KEY = "privacy.unit: person"
_BY_CODE = "person"


class Persons(Dataset):
    """Its length counts persons, and an item is a person's first example.

    So code that takes it for a plain data set counts persons, and takes no more from one of them than from an example.
    """

    def __init__(self, rows: Any, owners: Tensor) -> None:
        #: The data set with all examples.
        self.rows = rows
        #: Each example's person, from 0.
        self.owners = owners
        #: How many examples each person has.
        self.counts = owners.bincount()
        self._by_person = owners.argsort(stable=True)
        self._starts = self.counts.cumsum(0) - self.counts

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, person: int) -> Any:
        return self.rows[int(self._by_person[self._starts[person]])]

    def first_rows(self) -> Tensor:
        return self._by_person[self._starts]

    def rows_of(self, persons: Tensor) -> Tensor:
        """The indices of these persons' examples, one person after another."""
        counts = self.counts[persons]
        shifts = self._starts[persons] - (counts.cumsum(0) - counts)
        return self._by_person[torch.arange(int(counts.sum())) + shifts.repeat_interleave(counts)]


def all_rows(data: Any) -> Any:
    """Every example of a client's data, whatever the unit."""
    return data.rows if isinstance(data, Persons) else data


def row_weights(data: Any) -> Tensor:
    """A weight for each of `all_rows`, such that each unit has the weight 1."""
    if isinstance(data, Persons):
        return data.counts.double().reciprocal()[data.owners]
    return torch.ones(len(data), dtype=torch.float64)


def unit_of(job: Job) -> str:
    """What a ledger calls the job's unit. Empty for examples."""
    if not counts_persons(job):
        return ""
    column = job.task.options.get("person")
    return f"person by the column {column_key(column)!r}" if isinstance(column, str) else _BY_CODE


def other_unit(units: Collection[str], unit: str) -> str | None:
    """Names one of `units` whose ε cannot be added to that of `unit`. A task's own code is trusted to find persons."""
    for other in sorted(units):
        if other != unit and not (other and unit and _BY_CODE in (other, unit)):
            return other or "example"
    return None


def _ids_in(task: Task, data: Any) -> np.ndarray:
    if not len(data):
        return np.empty(0, str)
    if overrides(task, "person") and callable(task.person):
        return np.array([_id_of(task.person(data[index])) for index in range(len(data))])
    ids = person_ids(data)
    if ids is None:
        raise InputError(
            f"with {_KEY}, the task must say whose each example is. For csv, sft, dpo or text, set task.person to the "
            "column with the person's id. In a task of your own, define person(example)."
        )
    return np.asarray(ids)


def _id_of(value: Any) -> str:
    if isinstance(value, Tensor | np.ndarray | np.generic):
        value = value.reshape(-1).tolist()
        value = value[0] if len(value) == 1 else tuple(value)
    if isinstance(value, tuple):
        return repr([_id_of(part) for part in value])
    if not isinstance(value, Hashable) or (type(value).__hash__ is object.__hash__ and value is not None):
        raise InputError(f"the task's person() gave a {type(value).__name__}. Give a number or a string.")
    try:
        return person_id(value)
    except ValueError:
        raise InputError(f"the task's person() gave {value!r}, which names nobody. Give each example's id.") from None


class Register:
    """Finds the persons in a site's data sets, each of which is paid for on its own. So no two may share a person."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._homes: dict[Any, tuple[str, str]] = {}

    def owners(self, data: Any, client: str, use: str) -> Tensor:
        """Each example's person, from 0. `use` is "training" or "validation"."""
        ids = _ids_in(self._task, data)
        owners, firsts = numbered(ids)
        home = client, use
        for id in ids[firsts].tolist():
            other = self._homes.setdefault(id, home)
            if other != home:
                raise _shared(other, home)
        return torch.from_numpy(owners)


def _shared(first: tuple[str, str], second: tuple[str, str]) -> InputError:
    if first[0] == second[0]:
        return InputError(
            f"with {_KEY}, a person has examples in both the training and the validation data of the client "
            f"{first[0]!r}. Hold out whole persons."
        )
    return InputError(
        f"with {_KEY}, a person has examples in the clients {first[0]!r} and {second[0]!r}, and would spend a budget "
        "in each. Deal out whole persons, as task.partition and Partition.split(data, persons=...) do. If these are "
        "two persons with one id, give them different ones."
    )
