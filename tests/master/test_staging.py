import psutil
import torch

from fedloom.master import staging
from fedloom.transport.channel import MemoryChannel
from fedloom.transport.link import StreamLink
from fedloom.transport.wire import Spec


def test_uploads_that_wait_on_disk_hold_no_file_open_and_leave_none_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "_SMALL_BYTES", 0)
    worker, master = map(StreamLink, MemoryChannel.pair())
    place, waiting = staging.Staging(tmp_path), []
    for value in range(5):
        worker.send({"delta": torch.full((3,), value)})
        waiting.append(staging.Staged(place, {"delta": Spec(torch.int64, (3,))}, master, due=False))
    assert len(list(tmp_path.iterdir())) == 4
    assert not [file for file in psutil.Process().open_files() if file.path.startswith(str(tmp_path))]
    for value, upload in enumerate(waiting):
        assert upload.tensors()["delta"].tolist() == [value] * 3
        upload.release()
    assert not list(tmp_path.iterdir())
