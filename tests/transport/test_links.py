import contextlib
import io
import multiprocessing
import os
import queue
import signal
import threading
from pathlib import Path

import pytest
import torch

from fedloom.config.job import ClusterSettings
from fedloom.master.gate import Gate
from fedloom.master.service import Service
from fedloom.protos import control_pb2 as pb
from fedloom.transport.channel import Disconnected, Faulty, MemoryChannel
from fedloom.transport.connect import open_link
from fedloom.transport.link import CHUNK_BYTES, StreamLink
from fedloom.transport.wire import read_specs, read_totals
from support import peer
from support.processes import wait_until

TRANSPORTS = ["gloo", "grpc", "rpc"]


@contextlib.contextmanager
def linked(transport, size, sends, receives, heartbeat=30):
    """The master's end of a link to a real process, and that process's id."""
    cluster, channels = ClusterSettings(heartbeat_timeout=heartbeat), queue.SimpleQueue()
    service = Service("127.0.0.1:0", cluster, Gate(""))
    service.start(channels.put, dict)
    arguments = (service.address, size, sends, receives)
    process = multiprocessing.get_context("forkserver").Process(target=peer.serve, args=arguments)
    with contextlib.ExitStack() as cleanup:
        process.start()
        for step in (service.stop, process.join, process.kill):
            cleanup.callback(step)
        channel, admit = channels.get(timeout=180), pb.Admit(transport=transport, session=1)
        channel.send(pb.Message(admit=admit))
        link = open_link(admit, channel, 0, torch.device("cpu"), cluster)
        cleanup.callback(link.release)
        yield link, process.pid


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_bytes_come_back_the_same_from_memory_and_from_a_file(transport):
    size = 5 * CHUNK_BYTES + 3
    sent = torch.randint(256, (size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    file, back = io.BytesIO(), torch.empty_like(sent)
    with linked(transport, size, sends=True, receives=True) as (link, _):
        link.send({"all": sent})
        link.receive_file(file, size)
        file.seek(0)
        link.send_file(file, size)
        link.receive({"all": back})
    assert torch.equal(back, sent)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@pytest.mark.parametrize("sending", [True, False], ids=["sending", "receiving"])
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_peer_lost_in_mid_message_leaves_no_thread_behind(transport, sending, number):
    tensors = {"all": torch.zeros(8 * CHUNK_BYTES, dtype=torch.uint8)}
    heartbeat = 1 if number == signal.SIGSTOP else 30
    with linked(transport, 8 * CHUNK_BYTES, not sending, sending, heartbeat) as (link, pid):
        move = link.send if sending else link.receive
        move(tensors)  # from now on, a message is nearly always under way
        threading.Timer(0.1, os.kill, (pid, number)).start()
        with pytest.raises(Disconnected):
            while True:
                move(tensors)
    # Sooner than the transfer's own timeout would end it.
    wait_until(lambda: "fedloom-link" not in [thread.name for thread in threading.enumerate()], patience=60)


@pytest.mark.skipif(not hasattr(os, "SCHED_BATCH"), reason="needs Linux's scheduler")
def test_gloos_own_thread_alone_gives_way_when_it_wakes():
    with linked("gloo", 1, sends=True, receives=True):
        patient = set()
        for thread in Path("/proc/self/task").iterdir():
            with contextlib.suppress(OSError):  # it has ended
                if os.sched_getscheduler(int(thread.name)) == os.SCHED_BATCH:
                    patient.add((thread / "comm").read_text().strip())
    assert patient == {"gloo_tcp_loop"}


def test_a_chunk_of_the_wrong_size_is_refused():
    ours, theirs = MemoryChannel.pair()
    theirs.send(pb.Message(chunk=bytes(9)))
    with pytest.raises(Faulty, match="9 bytes of a tensor where 8 were due"):
        StreamLink(ours).receive({"all": torch.empty(2)})


@pytest.mark.parametrize(
    "dtype, shape", [("F32", [-1]), ("F32", [-2, -2]), ("F32", [0, 2**40, 2**40]), ("F32", [1] * 33), ("pickle", [1])]
)
def test_a_description_that_makes_no_sense_is_refused(dtype, shape):
    with pytest.raises(Faulty, match="makes no sense"):
        read_specs([pb.TensorSpec(name="x", dtype=dtype, shape=shape)])


@pytest.mark.parametrize("count", [-1, float("nan"), float("inf")])
def test_metrics_over_an_impossible_count_are_refused(count):
    with pytest.raises(Faulty, match="count"):
        read_totals(pb.Totals(count=count), None)
