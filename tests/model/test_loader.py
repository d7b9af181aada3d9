import os
import signal
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch.utils.data import Dataset

from fedloom.model import loader
from fedloom.model.loader import Loader
from support.gate import DEVICE_TASKS
from support.jobs import PLAIN, bits
from support.processes import is_running, wait_until
from support.tasks import Plain


class Origins(Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        if index == 99:
            raise KeyError("no such picture")
        return index, os.getpid()


def load(indices):
    loaded = Loader(Plain(), torch.device("cpu"), 2).load(Origins(), ((torch.tensor([at]), at) for at in indices))
    return (part.batch for part in loaded)


def test_batches_that_the_shared_memory_cannot_hold_are_loaded_by_the_worker_itself(monkeypatch):
    monkeypatch.setattr(loader, "free_shared_memory", lambda: 100)
    assert [tuple(map(int, batch)) for batch in load(range(3))] == [(index, os.getpid()) for index in range(3)]


def test_off_linux_there_are_no_loader_processes(monkeypatch):
    monkeypatch.setattr(loader, "sys", SimpleNamespace(platform="darwin"))
    assert {int(pid) for _, pid in load(range(3))} == {os.getpid()}


def test_loader_processes_keep_the_order_and_end_with_their_client():
    batches = load(range(50))
    indices, pids = zip(*(map(int, next(batches)) for _ in range(4)), strict=True)
    assert indices == (0, 1, 2, 3)
    assert len(set(pids) - {os.getpid()}) == 2
    loaders = [psutil.Process(pid) for pid in pids]
    del batches
    assert not any(map(is_running, loaders))


def test_a_launchers_signals_to_a_loader_raise_nothing_in_its_worker():
    batches = load(range(50))
    loader = psutil.Process(int(next(batches)[1]))
    for number in (signal.SIGINT, signal.SIGUSR1):
        loader.send_signal(number)
    assert [int(next(batches)[0]) for _ in range(10)] == list(range(1, 11))
    loader.terminate()
    wait_until(lambda: not is_running(loader))  # torch's handler of SIGCHLD would raise here


def test_an_error_in_a_loader_process_shows_its_line():
    with pytest.raises(KeyError, match=r"(?s)in __getitem__.*no such picture"):
        list(load([0, 99]))


def test_loader_processes_change_no_bit_with_several_threads(train):
    task = {"name": f"{DEVICE_TASKS}:Standardized"}
    inline, apart = (train(PLAIN, task=task, cluster={"threads": 2, "loader_workers": n}) for n in (0, 1))
    assert bits(inline.out) == bits(apart.out)
