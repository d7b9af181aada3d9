"""Batches from a data set, each under its own seed, so that loader processes change nothing."""

import os
import signal
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import tee
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, TensorDataset

from fedloom.errors import InputError
from fedloom.model.seeding import seed_all
from fedloom.model.tensors import to_device
from fedloom.system.processes import die_with_parent
from fedloom.task import Task, overrides

#: The indices of a batch's examples, and the seed to load them under.
Draw = tuple[Tensor, int]


def size_of(dataset: Any, what: str) -> int:
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise InputError(f"{what} is a {type(dataset).__name__}. Give a Dataset with __len__ and __getitem__.")
    return len(dataset)


class _Batches(Dataset):
    def __init__(self, task: Task, dataset: Dataset) -> None:
        self._task, self._dataset = task, dataset

    def __getitem__(self, draw: Draw) -> Any:
        indices, seed = draw
        seed_all(seed)
        # A loader process has one thread, and a sum over several has other bits.
        if (threads := torch.get_num_threads()) > 1:
            torch.set_num_threads(1)
        try:
            return self._task.collate([self._dataset[index] for index in indices.tolist()])
        finally:
            if threads > 1:
                torch.set_num_threads(threads)


def _unchanged(batch: Any) -> Any:
    return batch


def _start_loader(parent: int, _index: int) -> None:
    # A loader that outlived its worker would keep the worker's sockets open, and hide its death.
    die_with_parent(parent)
    # Launchers signal every process. torch would report a loader that died of it as the client's error.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))


class Loaded(NamedTuple):
    batch: Any
    examples: int

    def weight(self, task: Task, target: Any) -> int | Tensor:
        """What the batch's loss is a mean over. No target's shape can be trusted to show its examples."""
        return task.count(target) if overrides(task, "count") else self.examples


class Loader:
    def __init__(self, task: Task, device: torch.device, processes: int = 0) -> None:
        self._task, self._device, self._processes = task, device, processes
        self._may_slice = not overrides(task, "collate")

    def load(self, dataset: Dataset, draws: Iterable[Draw]) -> Iterator[Any]:
        """A `Loaded` for each draw."""
        draws, sizes = tee(draws)
        batches: Iterable[Any]
        if self._may_slice and type(dataset) is TensorDataset:
            batches = (
                [tensor.index_select(0, indices.to(tensor.device)) for tensor in dataset.tensors]
                for indices, _ in draws
            )
        elif self._processes:
            batches = DataLoader(
                _Batches(self._task, dataset),
                batch_size=None,
                sampler=((indices.numpy(), seed) for indices, seed in draws),
                collate_fn=_unchanged,
                num_workers=self._processes,
                worker_init_fn=partial(_start_loader, os.getpid()),
                multiprocessing_context="fork" if sys.platform == "linux" else None,
            )
        else:
            batches = map(_Batches(self._task, dataset).__getitem__, draws)
        pairs = zip(batches, sizes, strict=True)
        return (Loaded(to_device(batch, self._device), len(indices)) for batch, (indices, _) in pairs)
