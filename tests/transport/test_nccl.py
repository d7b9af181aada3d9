"""What keeps NCCL from hanging or ending a process. Without a GPU, a stand-in blocks where NCCL does."""

import multiprocessing
import os
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from fedloom.config.job import ClusterSettings
from fedloom.protos import control_pb2 as pb
from fedloom.transport import connect, group_link
from fedloom.transport.channel import Faulty, MemoryChannel
from fedloom.transport.rendezvous import ChannelStore
from fedloom.worker.trainers.sharded import team
from support.jobs import FRAGILE, write_job
from support.lab import Command
from support.processes import free_address

FATAL = [
    "TORCH_NCCL_ASYNC_ERROR_HANDLING",
    "TORCH_NCCL_DUMP_ON_TIMEOUT",
    "TORCH_NCCL_ENABLE_MONITORING",
    "TORCH_NCCL_BLOCKING_WAIT",
]


@pytest.fixture(autouse=True)
def fatal_settings(monkeypatch):
    for name in FATAL:
        monkeypatch.setenv(name, "1")


def test_a_link_that_cannot_connect_fails_at_both_ends_and_leaves_the_channel_alone(monkeypatch):
    made, over = [], threading.Event()

    class Stuck:
        Options = SimpleNamespace

        def __init__(self, store, rank, size, options):
            self.store, self.variables = store, [os.environ[name] for name in FATAL]
            made.append(self)

        def send(self, *_):
            self.store.set("0:1", b"id")
            self.abort()

        def recv(self, *_):
            self.store.get("0:1")
            self.abort()

        def abort(self):
            over.wait()
            raise RuntimeError("aborted")

    monkeypatch.setattr(dist, "ProcessGroupNCCL", Stuck, raising=False)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(connect, "_EXTRA_SECONDS", 0)
    monkeypatch.setattr(group_link, "_ABORT_SECONDS", 0)
    ends, cluster = MemoryChannel.pair(), ClusterSettings(heartbeat_timeout=0.5)

    def open_end(rank):
        ends[rank].peer_host = "127.0.0.1"
        with pytest.raises(Faulty, match=r"master: no connection after.*worker: no connection.*NCCL_SOCKET_IFNAME"):
            connect.open_link(pb.Admit(transport="nccl"), ends[rank], rank, torch.device("meta"), cluster)

    try:
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(open_end, (0, 1)))
    finally:
        over.set()
    assert [group.variables for group in made] == [["0"] * 4] * 2
    for group in made:
        group.store.set("exception_dump", b"0")  # as the watchdog does on any error
    for end, other in (ends, ends[::-1]):
        end.send(pb.Message(started=pb.Started()))
        assert other.receive().HasField("started")


def test_the_ranks_own_group_does_not_answer_for_a_links_error_but_keeps_its_timeout(monkeypatch):
    monkeypatch.setattr(team, "Ranks", lambda *_: [os.environ[name] for name in FATAL])
    assert team.Place(ClusterSettings(device="cpu"), 0, 2, 0).take(dist.HashStore(), "lo") == ["1", "0", "1", "1"]


def test_torch_still_reads_these_variables():
    headers = (Path(torch.__file__).parent / "include/torch/csrc/distributed/c10d").glob("*NCCL*.hpp")
    text = "".join(header.read_text() for header in headers)
    assert [name for name in FATAL if f'"{name}"' not in text] == []


def _make_a_group(report):
    store = dist.HashStore()
    group = group_link.nccl_group(store, 1, torch.device("cuda:5"), timedelta(seconds=5))
    report.send((group.bound_device_id, store.num_keys()))
    os._exit(0)  # with no driver, the group's destructor would abort


@pytest.mark.skipif(not hasattr(dist, "ProcessGroupNCCL2"), reason="needs a torch with the new ProcessGroupNCCL")
def test_the_real_group_takes_the_links_gpu_and_does_not_connect_in_its_constructor():
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("forkserver").Process(target=_make_a_group, args=(theirs,))
    process.start()
    theirs.close()
    assert ours.recv() == (torch.device("cuda:5"), 0)
    process.join()


def test_the_links_store_answers_the_calls_with_which_nccl_shares_its_id():
    stores = [ChannelStore(end) for end in MemoryChannel.pair()]
    master, worker = (dist.PrefixStore("nccl2", store) for store in stores)
    master.set("id", b"\0\xff")
    for store in (master, worker):
        store.wait(["id"], timedelta(seconds=5))
        assert store.multi_get(["id"]) == [b"\0\xff"]


def start(cli, host, *arguments, **variables):
    """Under different host ids NCCL takes one GPU for several, and joins them by sockets."""
    nccl = {"NCCL_HOSTID": host, "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    first_gpu = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]}
    return cli.start(*arguments, env=first_gpu | nccl | variables)


@pytest.mark.gpu
def test_a_worker_whose_nccl_cannot_connect_is_refused_and_the_master_goes_on(cli, tmp_path):
    address, cluster = free_address(), {"device": "cuda", "transport": "nccl", "workers": 1, "heartbeat_timeout": 10}
    job = write_job(tmp_path, FRAGILE, cluster=cluster)
    master = start(cli, "master", "master", job, "--listen", address)
    # It fails at once, while the master waits for it inside its first send().
    astray = start(cli, "one", "worker", job, "--master", address, NCCL_SOCKET_IFNAME="absent")
    assert "NCCL_SOCKET_IFNAME" in astray.wait(2)
    start(cli, "two", "worker", job, "--master", address).wait()
    assert "master: no connection after" in master.wait()


_LINKED = """
import sys, time, torch, torch.distributed as dist
from datetime import timedelta
from fedloom.transport.group_link import nccl_group
rank, store = int(sys.argv[1]), dist.FileStore("store", 2)
group = nccl_group(store, rank, torch.device("cuda:0"), timedelta(seconds=5))
byte = [torch.zeros(1, device="cuda")]
(group.recv if rank else group.send)(byte, 1 - rank, 0).wait(timedelta(seconds=60))
if rank:
    time.sleep(600)
group.recv(byte, 1, 0)
time.sleep(20)
print("still here", flush=True)
time.sleep(600)
"""


@pytest.mark.gpu
def test_an_error_that_the_watchdog_sees_does_not_end_the_process(tmp_path):
    """torch's eight minutes are cut to two seconds."""
    env = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": "2"}
    ranks = [
        Command([sys.executable, "-c", _LINKED, rank], tmp_path, tmp_path / f"{rank}.log", env | {"NCCL_HOSTID": rank})
        for rank in "01"
    ]
    try:
        ranks[0].until("still here")
        assert re.search("timeout|timed out", ranks[0].output.lower())
    finally:
        for rank in ranks:
            rank.kill()
