import psutil
import pytest
import torch

from fedloom.aggregation import staging
from fedloom.transport.channel import MemoryChannel
from fedloom.transport.link import StreamLink
from fedloom.transport.wire import Spec

SPECS = {"codes": Spec(torch.int8, (3,)), "delta": Spec(torch.int64, (50,))}


def upload(value):
    return {"codes": torch.full((3,), value, dtype=torch.int8), "delta": torch.arange(50) + value}


def open_files(folder):
    return [file for file in psutil.Process().open_files() if file.path.startswith(str(folder))]


@pytest.fixture
def place(tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "_SMALL_BYTES", 0)
    monkeypatch.setattr(staging, "CHUNK_BYTES", 104)
    return staging.Staging(tmp_path)


def test_two_uploads_wait_in_memory_and_the_rest_in_one_file_that_has_no_name(place, tmp_path):
    worker, master = map(StreamLink, MemoryChannel.pair())
    waiting = []
    for value in range(6):
        worker.send(upload(value))
        waiting.append(place.receive(SPECS, master) if value % 2 else place.copy(upload(value)))
        if not value % 2:
            master.receive(upload(0))
    assert [staged.in_memory for staged in waiting] == [True] * 2 + [False] * 4
    assert not list(tmp_path.iterdir()) and len(open_files(tmp_path)) <= 1
    for value, staged in enumerate(waiting):
        torch.testing.assert_close(staged.tensors(), upload(value))
        staged.release()
    assert place._file is None and place.copy(upload(0)).in_memory


def test_tensors_that_somebody_keeps_are_not_given_out_again(place):
    first = place.copy({"delta": torch.ones(100_000)})
    kept = first.tensors()["delta"]
    first.release()
    place.copy({"delta": torch.zeros(100_000)})
    assert kept.min() == 1


def test_a_small_upload_between_large_ones_does_not_cost_them_their_memory(place):
    def held(size):
        staged = place.copy({"delta": torch.zeros(size)})
        memory = staged._memory
        staged.release()
        return memory

    first = held(100_000)
    held(10)
    assert held(100_000) is first
