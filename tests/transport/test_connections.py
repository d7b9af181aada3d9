"""More connections on a long link, and the shortcut on one host."""

import os
import socket
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from queue import SimpleQueue

import pytest
import torch

from fedloom.config.job import ClusterSettings
from fedloom.master.gate import Gate
from fedloom.master.service import Service
from fedloom.protos import control_pb2 as pb
from fedloom.transport import connect, pacing
from fedloom.transport.channel import Disconnected, Ending, Faulty, MemoryChannel
from fedloom.transport.control import DialedChannel
from fedloom.transport.shortcut import Shortcut, meeting

TOKEN = "a token that is long enough for these tests"
DATA = os.urandom(3_000_001)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has abstract sockets")


@pytest.fixture
def ends():
    """A master's and a worker's end of one stream."""
    service, channels = Service("127.0.0.1:0", ClusterSettings(), Gate(TOKEN)), SimpleQueue()
    service.start(channels.put, dict)
    with closing(DialedChannel(service.address, ClusterSettings(), TOKEN)) as worker:
        worker.send(pb.Message(started=pb.Started()))
        master = channels.get(timeout=60)
        master.expect("started")
        yield master, worker
        master.close()
    service.stop()


@pytest.mark.parametrize("link_broke_first", [False, True])
def test_a_lost_stream_holds_on_to_nothing_of_its_session(ends, link_broke_first):
    master, worker = ends
    master.close(Ending.FAILED)
    models = weakref.WeakSet()

    def session():
        model = torch.zeros(1)
        models.add(model)
        if link_broke_first:
            raise Disconnected
        worker.receive()

    try:
        session()
    except Disconnected:
        with suppress(Disconnected):
            worker.receive()
    assert not models


def carry(sender, receiver):
    received = bytearray()
    with ThreadPoolExecutor(1) as thread:
        sending = thread.submit(sender.send_bytes, memoryview(DATA))
        while len(received) < len(DATA):
            received += receiver.receive_bytes()
        sending.result()
    assert received == DATA


def widen(master, worker, first):
    first._window.is_long = True
    while len(master._turns) + len(worker._turns) < 2 * (1 + len(pacing.LANES)):
        carry(master, worker)
        carry(worker, master)


@pytest.mark.parametrize("first", [0, 1])
def test_either_end_of_a_long_link_has_lanes_opened_and_all_carry_pieces(ends, first):
    master, worker = ends
    widen(master, worker, ends[first])
    for sender, receiver in (ends, ends[::-1]):
        while not all(lane._window._sent for lane in sender._lanes.values()):
            carry(sender, receiver)
    master.close(Ending.FAILED, "the cause")
    for end in (worker, worker._lanes[3]):
        with pytest.raises(Disconnected, match="the cause"):
            end.receive()


def test_a_lost_lane_ends_its_stream(ends):
    master, worker = ends
    widen(master, worker, master)
    worker._lanes[2]._grpc.close()
    with pytest.raises(Disconnected):
        master.receive()


@pytest.mark.parametrize("name, number", [("another", 1), (None, 0), (None, 8)])
def test_a_lane_needs_its_streams_name_and_a_number(ends, name, number):
    master, worker = ends
    lane = DialedChannel(worker._address, ClusterSettings(), TOKEN, (name or worker._name, number))
    with closing(lane), pytest.raises(Disconnected, match="no such stream"):
        lane.receive()
    assert not master._lanes and not master.closed


def test_a_piece_on_a_lane_that_is_not_there_is_refused(ends):
    master, worker = ends
    worker._note_lane(pacing._NEXT_PIECE, 1)
    with pytest.raises(Faulty, match="a connection that it does not have"):
        master.receive()


@pytest.mark.parametrize("rate, round_trip, is_long", [(1e8, 0.1, True), (2e6, 0.1, False), (1e10, 0.001, False)])
def test_only_a_link_that_is_both_long_and_fast_wants_lanes(monkeypatch, rate, round_trip, is_long):
    now, window = 0.0, pacing.Window()
    monkeypatch.setattr(pacing.time, "perf_counter", lambda: now)
    for _ in range(30):
        size = window.size
        window.add(size)
        now += round_trip + size / rate
        window.confirm(4, 8 << 20)
    assert window.is_long == is_long


def open_links(channels, cleanup):
    admit = pb.Admit(transport="gloo", link_key=os.urandom(32))
    with ThreadPoolExecutor(2) as threads:
        arguments = torch.device("cpu"), ClusterSettings()
        opening = [threads.submit(connect.open_link, admit, channels[rank], rank, *arguments) for rank in (0, 1)]
    links = [future.result() for future in opening]
    for link in links:
        cleanup.callback(link.release)
    return links


def test_a_long_gloo_link_has_several_connections_and_one_that_is_released_wakes_its_thread(ends, monkeypatch):
    monkeypatch.setattr(connect, "_place", lambda address: os.urandom(8).hex())
    monkeypatch.setattr(connect, "_SECONDS_PER_CONNECTION", 1e-9)
    tensors = {"long": torch.randn(9_000_001), "short": torch.randn(5)}
    with ExitStack() as cleanup, ThreadPoolExecutor(1) as thread:
        links = open_links(ends, cleanup)
        assert [link._connections for link in links] == [8, 8] and not ends[0]._shortcut
        for sender, receiver in (links, links[::-1], links):
            received = {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}
            sending = thread.submit(sender.send, tensors)
            for name in received:  # the ends need not make the same calls
                receiver.receive({name: received[name]})
            sending.result()
            torch.testing.assert_close(received, tensors, rtol=0, atol=0)
        waiting = thread.submit(links[0].receive, received)
        ends[0].close()
        with pytest.raises(Disconnected):
            waiting.result()
    links[0]._thread.join(60)
    assert not links[0]._thread.is_alive()


@on_linux
def test_on_one_host_messages_pass_the_stream_by_and_it_still_says_why_it_ends(ends):
    master, worker = ends
    with ExitStack() as cleanup, ThreadPoolExecutor(1) as thread:
        open_links(ends, cleanup)
        on_the_stream = master._window._sent, worker._window._sent
        thread.submit(worker.send, pb.Message(store_entry=pb.StoreEntry(value=DATA)))
        assert master.expect("store_entry").value == DATA
        carry(master, worker)
        assert (master._window._sent, worker._window._sent) == on_the_stream
        master.close(Ending.FINISHED)
        with pytest.raises(Disconnected) as end:
            worker.receive()
    assert end.value.ending is Ending.FINISHED


@on_linux
@pytest.mark.parametrize("impostor", [0, 1])
def test_the_shortcut_takes_only_an_end_that_has_the_key(monkeypatch, impostor):
    key, send = os.urandom(32), Shortcut.send

    def spoil_on_other_threads(shortcut, proof):
        send(shortcut, proof if threading.current_thread() is threading.main_thread() else proof[::-1])

    monkeypatch.setattr(Shortcut, "send", spoil_on_other_threads)
    with ExitStack() as stack, ThreadPoolExecutor(1) as thread:
        connects = [stack.enter_context(meeting(MemoryChannel(), rank, key, 60)) for rank in (0, 1)]
        thread.submit(connects[impostor])
        with pytest.raises(Disconnected, match="something else"):
            connects[1 - impostor]()


@on_linux
def test_the_shortcut_refuses_a_huge_frame():
    ours, theirs = socket.socketpair()
    with theirs, pytest.raises(Faulty, match="a frame of"):
        theirs.sendall(b"\xff" * 4)
        Shortcut(ours).receive()
