"""No process shares with another what a task has opened before it was forked."""

import os

import pytest
import torch
from torch.utils.data import Dataset

from fedloom.model.loader import Loader
from fedloom.system import forks
from support.jobs import PLAIN, TASKS, bits, write_job
from support.tasks import Plain

#: Each process reads the file's one byte. If two shared the position, one would find nothing, whatever their timing.
READS = """
ONCE = open(__file__ + ".data", "rb", buffering=0)
import functools, os

@functools.cache
def read_in(process):
    assert ONCE.read() == b"x"

class Reading(Plain):
    def forward(self, model, batch):
        read_in(os.getpid())
        return super().forward(model, batch)
"""


@pytest.fixture
def reading(tmp_path):
    (tmp_path / "reading.py").write_text(TASKS.read_text() + READS)
    (tmp_path / "reading.py.data").write_bytes(b"x")
    return write_job(tmp_path, PLAIN, task={"name": "reading.py:Reading"})


def test_each_point_of_a_sweep_has_the_file_to_itself(cli, train, reading, tmp_path):
    cli("sweep", reading, "seed=0,1")
    assert bits(tmp_path / "run" / "seed=1") == bits(train(PLAIN, seed=1).out)


def test_a_local_worker_and_its_master_have_the_file_to_themselves(cli, train, reading, tmp_path):
    cli("run", reading, "cluster.workers=1")
    assert bits(tmp_path / "run") == bits(train(PLAIN).out)


@pytest.mark.parametrize(
    ("code", "fit"),
    [
        ("open(os.devnull).close()", True),
        ("kept = open(os.devnull)", False),
        ("import sqlite3; kept = sqlite3.connect(path); kept.execute('create table t (a)')", False),
        ("import socket; kept = socket.socket(socket.AF_UNIX)", False),
        ("from multiprocessing.pool import ThreadPool; kept = ThreadPool(1)", False),
    ],
)
def test_an_import_that_leaves_something_open_forbids_a_fork(monkeypatch, tmp_path, code, fit):
    monkeypatch.setattr(forks, "_imports_left_something_open", False)
    names = {"os": os, "path": tmp_path / "data.db"}
    with forks.watching_imports():
        exec(code, names)
    if "kept" in names:
        names["kept"].close()
    assert forks.may_fork() == fit


class Seeking(Dataset):
    """It seeks only where it must, and so relies on the position that it left."""

    def __init__(self, file):
        self.file, self.position = file, 0

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.file.seek(index - self.position, os.SEEK_CUR)
        self.position = index + 1
        return self.file.read(1)[0]


def test_loader_processes_each_have_their_own_position_in_a_file(tmp_path):
    (tmp_path / "rows").write_bytes(bytes(range(100)))
    with (tmp_path / "rows").open("rb", buffering=0) as file:
        data = Seeking(file)
        assert data[5] == 5
        draws = [(torch.tensor([index]), 0) for index in range(8)]
        batches = Loader(Plain(), torch.device("cpu"), 2).load(data, draws)
        assert [int(loaded.batch) for loaded in batches] == list(range(8))
        assert data[6] == 6
