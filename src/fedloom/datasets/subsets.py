"""Clients as rows of one data set."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

import numpy as np
import torch
from torch.utils.data import Dataset, Subset, TensorDataset

from fedloom.datasets.persons import numbered, person_ids, with_person_ids
from fedloom.model.seeding import derive, permutation


class OnDemand(Mapping[str, Dataset]):
    """Calls `make` for a client's data set when it is asked for."""

    def __init__(self, clients: Iterable[str], make: Callable[[str], Dataset]):
        self._clients = clients if isinstance(clients, dict) else dict.fromkeys(clients)
        self._make = make

    def __getitem__(self, client: str) -> Dataset:
        if client not in self._clients:
            raise KeyError(client)
        return self._make(client)

    def __contains__(self, client: object) -> bool:
        return client in self._clients

    def __iter__(self) -> Iterator[str]:
        return iter(self._clients)

    def __len__(self) -> int:
        return len(self._clients)


class Subsets(OnDemand):
    """Makes a client's part of one data set when it is asked for, so that nothing is copied up front."""

    def __init__(self, dataset: Dataset, rows: Mapping[str, np.ndarray | range]):
        super().__init__(rows, partial(_part, dataset, rows))


def _part(dataset: Dataset, by_client: Mapping[str, np.ndarray | range], client: str) -> Dataset:
    rows = by_client[client]
    # A subclass may augment in its own __getitem__, so it is not taken apart.
    if type(dataset) is not TensorDataset:
        return Subset(dataset, rows if isinstance(rows, range) else rows.tolist())
    index = slice(rows.start, rows.stop) if isinstance(rows, range) else torch.from_numpy(rows)
    part = TensorDataset(*(tensor[index] for tensor in dataset.tensors))
    ids = person_ids(dataset)
    return with_person_ids(part, None if ids is None else ids[rows])


def consecutive(clients: Iterable[str], ends: np.ndarray) -> dict[str, range]:
    """The rows of clients that lie one after another."""
    stops = ends.tolist()
    return dict(zip(clients, map(range, [0, *stops], stops), strict=False))


def holdout(dataset: Dataset, rows: Mapping[str, np.ndarray | range], share: float) -> tuple[Subsets, Subsets]:
    """Training data, and `share` of each client's rows apart from it, chosen by the client's id alone.

    If the data set has `person_ids`, it is a share of the persons, each with all their rows.
    """
    kept = dict(rows)
    held = {}
    ids = person_ids(dataset)
    for client, own in rows.items() if share else ():
        owners = np.arange(len(own)) if ids is None else numbered(ids[own])[0]
        size = int(owners.max(initial=-1)) + 1
        count = min(round(share * size), size - 1)
        if count > 0:
            is_held = np.isin(owners, permutation(size, derive("holdout", client))[:count].numpy())
            held[client] = np.sort(np.asarray(own)[is_held])
            kept[client] = np.sort(np.asarray(own)[~is_held])
    return Subsets(dataset, kept), Subsets(dataset, held)
