"""Batches from a data set, each under its own seed, so that loader processes change nothing."""

import os
import signal
import sys
from collections.abc import Generator, Iterable
from contextlib import closing, nullcontext
from functools import partial
from itertools import tee
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset, get_worker_info

from fedloom.errors import InputError
from fedloom.model.seeding import seed_all
from fedloom.model.streams import Streams, seeded, streams_of
from fedloom.model.tensors import to_device
from fedloom.model.torch_private import end_loader_processes
from fedloom.system.processes import die_with_parent
from fedloom.task import Task, overrides

#: The indices of a batch's examples, and the seed to load them under.
Draw = tuple[Tensor, int]


def size_of(dataset: Any, what: str) -> int:
    inner = dataset
    while isinstance(inner, Subset):
        inner = inner.dataset
    if isinstance(inner, IterableDataset) and type(inner).__getitem__ is Dataset.__getitem__:
        raise InputError(
            f"{what} is an IterableDataset ({type(inner).__name__}), and fedloom takes examples by index. "
            "Give it __len__ and __getitem__, or give list(dataset) if that fits in memory."
        )
    if isinstance(dataset, DataLoader):
        raise InputError(f"{what} is a DataLoader. Give its Dataset, and set client.batch_size in the job.")
    indexed = getattr(type(dataset), "__getitem__", Dataset.__getitem__) is not Dataset.__getitem__
    if not (indexed and hasattr(dataset, "__len__")):
        raise InputError(f"{what} is a {type(dataset).__name__}. Give a Dataset with __len__ and __getitem__.")
    return len(dataset)


class _Batches(Dataset):
    def __init__(self, task: Task, dataset: Dataset, streams: Streams) -> None:
        """`streams` are those of `collate`."""
        self._task, self._dataset = task, dataset
        own = streams_of({"data": dataset})
        self._streams = own | {path: stream for path, stream in streams.items() if stream not in own.values()}

    def _collate(self, items: list[Any]) -> Any:
        try:
            return self._task.collate(items)
        except (TypeError, RuntimeError, KeyError) as error:
            if overrides(self._task, "collate"):
                raise
            cause = str(error).partition("\n")[0]
            raise InputError(
                f"the examples of {type(self._dataset).__name__} cannot be stacked into a batch ({cause:.300}). "
                "Define collate(items) on the task, to pad or join them."
            ) from None

    def __getitem__(self, draw: Draw) -> Any:
        indices, seed = draw
        seed_all(seed)
        # A loader process has one thread, and a sum over several has other bits.
        if (threads := torch.get_num_threads()) > 1:
            torch.set_num_threads(1)
        try:
            with seeded(self._streams, seed) if self._streams else nullcontext():
                return self._collate([self._dataset[index] for index in indices.tolist()])
        except InputError as error:
            if get_worker_info() is None:
                raise
            return error  # raised in a loader process, it would arrive wrapped in torch's traceback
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


class Loader:
    def __init__(self, task: Task, device: torch.device, processes: int = 0) -> None:
        self._task, self._device = task, device
        # They must be forked, since a new interpreter cannot import the task's file. Only Linux does that safely.
        self._processes = processes if sys.platform == "linux" else 0
        self._may_slice = not overrides(task, "collate")
        self._streams = {} if self._may_slice else streams_of({"task": task})

    def slices(self, dataset: Dataset) -> bool:
        """Whether a batch is just some rows of each of the data set's `tensors`."""
        return self._may_slice and type(dataset) is TensorDataset

    def load(self, dataset: Dataset, draws: Iterable[Draw]) -> Generator[Any, None, None]:
        """A `Loaded` for each draw. Closing it ends its processes."""
        if self.slices(dataset):
            return self._sliced(dataset.tensors, draws)  # type: ignore[attr-defined]
        return self._collated(dataset, draws)

    def _sliced(self, tensors: Iterable[Tensor], draws: Iterable[Draw]) -> Generator[Any, None, None]:
        for indices, _ in draws:
            batch = [one.index_select(0, indices if one.is_cpu else indices.to(one.device)) for one in tensors]
            yield Loaded(to_device(batch, self._device), indices.numel())

    def _collated(self, dataset: Dataset, draws: Iterable[Draw]) -> Generator[Any, None, None]:
        draws, sizes = tee(draws)
        if self._processes:
            batches = self._from_processes(dataset, draws)
        else:
            source = _Batches(self._task, dataset, self._streams)
            batches = (source[draw] for draw in draws)
        with closing(batches):
            for batch, (indices, _) in zip(batches, sizes, strict=True):
                yield Loaded(to_device(batch, self._device), indices.numel())

    def _from_processes(self, dataset: Dataset, draws: Iterable[Draw]) -> Generator[Any, None, None]:
        loader = DataLoader(
            _Batches(self._task, dataset, self._streams),
            batch_size=None,
            sampler=((indices.numpy(), seed) for indices, seed in draws),
            collate_fn=_unchanged,
            num_workers=self._processes,
            worker_init_fn=partial(_start_loader, os.getpid()),
            multiprocessing_context="fork",
        )
        batches = iter(loader)
        try:
            for batch in batches:
                if isinstance(batch, InputError):
                    raise batch
                yield batch
        finally:
            # A traceback would keep them until their thread ends and kills them, and torch raises at that.
            end_loader_processes(batches)
