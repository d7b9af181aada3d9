"""Batches from a data set, each under its own seed, so that loader processes change nothing."""

import errno
import functools
import logging
import os
import signal
import sys
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing, nullcontext
from functools import partial
from itertools import tee
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset, get_worker_info

from fedloom.errors import InputError, UnskippableError
from fedloom.model.seeding import seed_all
from fedloom.model.streams import Streams, seeded, streams_of
from fedloom.model.tensors import tensors_in, to_device
from fedloom.model.torch_private import end_loader_processes
from fedloom.system.forks import file_positions, reopen_files
from fedloom.system.limits import ExitWatch, free_shared_memory
from fedloom.system.processes import die_with_parent
from fedloom.task import Task, overrides

#: The indices of a batch's examples, and the seed to load them under.
Draw = tuple[Tensor, int]
#: The free shared memory that each loader process needs: two batches that it loads ahead, and as much again, since
#: other workers may be measuring the same free memory.
_ROOM_IN_BATCHES = 4
_FIRST_FEW = 4
_LARGE_BATCH = 128

log = logging.getLogger("fedloom")


def size_of(dataset: Any, what: str) -> int:
    """Its length. Raises if it is no data set that can be indexed. `what` names it for the message."""
    if type(dataset) is TensorDataset:  # the tests below are slow
        return len(dataset)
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
        """`streams` are the generators that `collate` may draw from."""
        self._task = task
        self._dataset = dataset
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

    def _items(self, indices: list[int]) -> list[Any]:
        """A large batch of volumes may not fit in memory, so the first few must show that they can be stacked."""
        items = [self._dataset[index] for index in indices[:_FIRST_FEW]]
        if len(indices) >= _LARGE_BATCH and not overrides(self._task, "collate"):
            self._collate(items)
        return items + [self._dataset[index] for index in indices[_FIRST_FEW:]]

    def __getitem__(self, draw: Draw) -> Any:
        indices, seed = draw
        seed_all(seed)
        # A loader process has one thread. Loading must use one here too, since a sum over several has other bits.
        threads = torch.get_num_threads()
        if threads > 1:
            torch.set_num_threads(1)
        try:
            with seeded(self._streams, seed) if self._streams else nullcontext():
                return self._collate(self._items(indices.tolist()))
        except InputError as error:
            if get_worker_info() is None:
                raise
            return error  # raised in a loader process, it would arrive wrapped in torch's traceback
        finally:
            if threads > 1:
                torch.set_num_threads(threads)


def _unchanged(batch: Any) -> Any:
    return batch


class _NoRoom:
    """Comes in place of a batch that the shared memory may not hold."""


def _is_out_of_room(error: Exception) -> bool:
    """In a loader process, torch's default_collate stacks straight into shared memory."""
    return os.strerror(errno.ENOSPC) in str(error)


class _SharedBatches(Dataset):
    """A loader process's data set. Batches pass through /dev/shm, which has only 64 MiB in a container by default."""

    def __init__(self, batches: _Batches, processes: int) -> None:
        self._batches = batches
        self._processes = processes

    def __getitem__(self, draw: Draw) -> Any:
        try:
            batch = self._batches[draw]
        except RuntimeError as error:
            if not _is_out_of_room(error):
                raise
            return _NoRoom()
        if isinstance(batch, InputError) and _is_out_of_room(batch):
            return _NoRoom()
        size = sum(tensor.untyped_storage().nbytes() for tensor in tensors_in(batch) if tensor.layout == torch.strided)
        if free_shared_memory() <= _ROOM_IN_BATCHES * self._processes * size:
            return _NoRoom()
        return batch


@functools.cache
def _warn_of_shared_memory() -> None:
    log.warning("/dev/shm is too small for cluster.loader_workers to help. Enlarge it, as with docker's --shm-size")


def _start_loader(parent: int, positions: Mapping[int, int], _index: int) -> None:
    reopen_files(positions)  # or a data set that seeks would move every other process's place in its file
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
        self._task = task
        self._device = device
        # Loaders must be forked, since a new interpreter cannot import the task's file. Only Linux does that safely.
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
        source = _Batches(self._task, dataset, self._streams)
        draws, their_draws = tee(draws)
        loader = DataLoader(
            _SharedBatches(source, self._processes),
            batch_size=None,
            sampler=((indices.numpy(), seed) for indices, seed in their_draws),
            collate_fn=_unchanged,
            num_workers=self._processes,
            worker_init_fn=partial(_start_loader, os.getpid(), file_positions()),
            multiprocessing_context="fork",
        )
        exits = ExitWatch()
        batches = iter(loader)
        try:
            for batch, draw in zip(batches, draws, strict=True):
                if isinstance(batch, InputError):
                    raise batch
                if isinstance(batch, _NoRoom):
                    _warn_of_shared_memory()
                    batch = source[draw]
                yield batch
        except RuntimeError:
            if exits.killed_for_memory(-signal.SIGKILL):
                raise UnskippableError(
                    "a loader process was killed for lack of memory. Lower cluster.loader_workers or client.batch_size."
                ) from None
            raise
        finally:
            # A traceback could keep the processes alive until their thread ends and kills them, at which torch raises.
            end_loader_processes(batches)
