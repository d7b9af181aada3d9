"""Slow links, and how far a sender may be ahead."""

import contextlib
import multiprocessing
import os
import queue
import signal
import socket
import threading
import time

import pytest

from fedloom.config.job import ClusterSettings
from fedloom.master.gate import Gate
from fedloom.master.service import Service
from fedloom.protos import control_pb2 as pb
from fedloom.transport.addresses import split_address
from fedloom.transport.channel import Disconnected, Faulty
from fedloom.transport.control import DialedChannel, open_grpc
from fedloom.transport.pacing import Window
from support.peer import echo

TIMEOUT, RATE = 2, 200_000  # seconds, and bytes a second
#: Takes longer than the timeout in each direction.
DATA = os.urandom(600_000)


class ThinLink:
    """Relays one connection at `RATE`, until it is cut."""

    def __init__(self, target):
        self.cut, self.carried = False, 0
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, args=(target,), daemon=True).start()

    def _accept(self, target):
        with self._listener, self._listener.accept()[0] as near, socket.create_connection(split_address(target)) as far:
            threading.Thread(target=self._carry, args=(near, far), daemon=True).start()
            self._carry(far, near)

    def _carry(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(8000):
                time.sleep(len(data) / RATE)
                self.carried += len(data)
                sink.sendall(b"" if self.cut else data)


@contextlib.contextmanager
def serving(timeout=30):
    service, channels = (
        Service("127.0.0.1:0", ClusterSettings(heartbeat_timeout=timeout), Gate("")),
        queue.SimpleQueue(),
    )
    service.start(channels.put, dict)
    try:
        yield service.address, channels
    finally:
        service.stop()


@pytest.fixture
def thin():
    """The master's channel to a process that echoes, the link between them, and the process."""
    with serving(TIMEOUT) as (address, channels):
        link = ThinLink(address)
        process = multiprocessing.get_context("forkserver").Process(target=echo, args=(link.address, TIMEOUT))
        process.start()
        try:
            yield channels.get(timeout=180), link, process
        finally:
            process.kill()
            process.join()


def test_a_tensor_that_takes_longer_than_the_timeout_goes_down_and_a_message_comes_up(thin):
    channel, _, _ = thin
    channel.send_bytes(memoryview(DATA))
    channel.send(pb.Message(started=pb.Started()))
    assert channel.expect("store_entry").value == DATA


def test_a_peer_that_holds_the_interpreter_lock_in_mid_transfer_stays(thin):
    channel, _, _ = thin
    channel.send(pb.Message(begin=pb.Begin()))
    channel.send_bytes(memoryview(DATA)[:100_000])
    channel.send(pb.Message(started=pb.Started()))
    assert channel.expect("store_entry").value == DATA[:100_000]


@pytest.mark.parametrize("fault", ["frozen", "cut"])
def test_a_peer_that_is_lost_in_mid_transfer_is_found(thin, fault):
    channel, link, process = thin
    channel.send_bytes(memoryview(DATA)[:100_000])
    if fault == "frozen":
        os.kill(process.pid, signal.SIGSTOP)
    link.cut = fault == "cut"
    with pytest.raises(Disconnected):
        channel.send_bytes(memoryview(DATA))
    assert link.carried < 100_000 + TIMEOUT * RATE / 2  # so no long queue stood before the ping


def test_what_the_other_end_says_in_mid_transfer_is_kept():
    with serving() as (address, channels):
        worker = DialedChannel(address, ClusterSettings(), "")
        worker.send(pb.Message(failure=pb.Failure(text="no memory")))
        master, got = channels.get(timeout=180), bytearray()
        sender = threading.Thread(target=master.send_bytes, args=(memoryview(DATA),))
        sender.start()
        while len(got) < len(DATA):
            got += worker.expect("chunk")
        sender.join()
        assert got == DATA and master.expect("failure").text == "no memory"
        worker.close()


@pytest.mark.parametrize(
    "frames, complaint",
    [([b"\x03" + bytes(12)], "not sent"), ([b"\x03"], "no message"), ([b"\x01\x0a", b"\x02\x7f"], "no message")],
)
def test_frames_that_make_no_sense_are_refused(frames, complaint):
    with serving() as (address, channels), open_grpc(address, ClusterSettings()) as worker:
        call = worker.stream_stream("/fedloom.Master/Join")(iter(frames))
        with pytest.raises(Faulty, match=complaint):
            channels.get(timeout=180).receive()
        call.cancel()


def test_a_hello_is_plain_protobuf_so_that_any_version_can_refuse_it():
    hello = pb.Message(hello=pb.Hello(protocol=7, name="old"))
    with serving() as (address, channels):
        worker = DialedChannel(address, ClusterSettings(), "")
        worker.send(hello)
        assert channels.get(timeout=180)._read() == hello.SerializeToString()
        worker.close()


@pytest.mark.parametrize(
    "rate, round_trip, share, low, high",
    [
        (32e3, 0.05, 8 << 20, 32e3, 4 * 32e3),  # the four seconds that a ping can spare
        (1e9, 1e-4, 1 << 20, 1 << 20, 1 << 20),  # its share of the master's memory
        (1e9, 0.1, 1 << 20, 4 << 20, 4 << 20),  # more, to fill a long link
    ],
)
def test_the_window_fits_the_link(monkeypatch, rate, round_trip, share, low, high):
    now, free_at, receipts, window = 0.0, 0.0, [], Window()
    monkeypatch.setattr(time, "perf_counter", lambda: now)
    for _ in range(200):
        while not window.has_room(size := window.size // 2):
            now = receipts.pop(0)
            window.confirm(4, share)
        free_at = max(now, free_at) + size / rate
        receipts += [free_at + round_trip] * window.add(size)
    assert low <= window.size <= high
    now += 60
    window.forget_if_stale()
    assert window.size == 32 << 10
