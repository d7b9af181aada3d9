"""What a link's two ends put on gloo, and what they make of anything else that arrives."""

import contextlib
import hmac
import itertools
import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from fedloom.config.job import ClusterSettings
from fedloom.protos import control_pb2 as pb
from fedloom.transport import connect
from fedloom.transport.channel import Disconnected, MemoryChannel
from fedloom.transport.group_link import GroupLink
from fedloom.transport.link import CHUNK_BYTES

KEY = secrets.token_bytes(32)
PIECE = 1 << 20


@pytest.fixture
def two_hosts(monkeypatch):
    hosts = itertools.count()
    monkeypatch.setattr(connect, "_place", lambda address: f"host {next(hosts)}")


class Wire:
    """Records what each rank hands to gloo. `change` may put other bytes in its place."""

    def __init__(self):
        self.sent, self.change = {0: [], 1: []}, lambda data: data

    def carry(self, rank, chunk):
        self.sent[rank].append(chunk.numpy().tobytes())
        return torch.frombuffer(bytearray(self.change(self.sent[rank][-1])), dtype=torch.uint8)


@pytest.fixture
def wire(monkeypatch):
    wire, post = Wire(), GroupLink._post

    def tapped(link, chunk, sending):
        return post(link, wire.carry(1 - link._peer, chunk) if sending else chunk, sending)

    monkeypatch.setattr(GroupLink, "_post", tapped)
    return wire


@contextlib.contextmanager
def linked(keys=(KEY, KEY), **admit):
    channels = MemoryChannel.pair()

    def open_end(rank):
        channels[rank].peer_host = "127.0.0.1"
        message = pb.Admit(transport="gloo", link_key=keys[rank], **admit)
        try:
            link = connect.open_link(message, channels[rank], rank, torch.device("cpu"), ClusterSettings())
        except Disconnected:
            channels[rank].close()
            raise
        cleanup.callback(link.release)
        return link

    with contextlib.ExitStack() as cleanup:
        with ThreadPoolExecutor(2) as threads:
            master, worker = threads.submit(open_end, 0), threads.submit(open_end, 1)
        if worker.exception():
            raise worker.exception()
        yield master.result(), worker.result()


def move(sender, receiver, tensors):
    received = {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}
    with ThreadPoolExecutor(1) as thread:
        sending = thread.submit(sender.send, tensors)
        try:
            receiver.receive(received)
        except Disconnected:
            receiver._channel.close()
            raise
        sending.result()
    return received


def random_bytes(size):
    return torch.randint(256, (size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(size))


def test_each_direction_is_aes_gcm_under_its_own_key_with_a_count_for_nonce(two_hosts, wire):
    tensors = {"long": random_bytes(CHUNK_BYTES + 2 * PIECE + 3), "none": torch.ones(0), "short": random_bytes(5)}
    with linked() as ends:
        for sender, receiver in (ends, ends[::-1], ends):
            received = move(sender, receiver, tensors)
            assert all(torch.equal(received[name], tensors[name]) for name in tensors)
    plain = b"".join(tensor.numpy().tobytes() for tensor in tensors.values())
    for rank, times in ((0, 2), (1, 1)):
        cipher = AESGCM(hmac.digest(KEY, f"chunks from rank {rank}".encode(), "sha256"))
        opened = [cipher.decrypt(count.to_bytes(12), piece, None) for count, piece in enumerate(wire.sent[rank])]
        assert b"".join(opened).endswith(plain * times)
        assert plain[:16] not in b"".join(wire.sent[rank])


def flipped(data, at):
    changed = bytearray(data)
    changed[at] ^= 1
    return changed


CHANGES = {
    "first byte": lambda wire, data: flipped(data, 0),
    "tag": lambda wire, data: flipped(data, -1),
    "replayed": lambda wire, data: wire.sent[0][-2],
    "reflected": lambda wire, data: wire.sent[1][-1],
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("size", [9, PIECE])
def test_a_piece_that_was_not_sent_so_is_noticed(two_hosts, wire, caplog, size, change):
    tensors = {"all": random_bytes(size)}
    with linked() as (master, worker):
        move(master, worker, tensors)
        move(worker, master, tensors)
        wire.change = lambda data: CHANGES[change](wire, data)
        with pytest.raises(Disconnected, match="changed on its way"):
            move(master, worker, tensors)
    assert "a tensor from 127.0.0.1 was changed on its way" in caplog.text


@pytest.mark.parametrize("why", ["one host", "encrypt: false"])
def test_what_is_not_sealed_travels_as_it_is(request, wire, why):
    if why != "one host":
        request.getfixturevalue("two_hosts")
    sent = random_bytes(2 * PIECE)
    with linked(in_the_clear=why != "one host") as ends:
        move(*ends, {"all": sent})
    assert wire.sent[0][-1] == sent.numpy().tobytes()


def test_a_link_on_a_named_interface_is_sealed_although_the_control_stream_is_on_loopback(wire, monkeypatch):
    """As behind a tunnel, with an interface whose address is not known."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(connect, "interface_addresses", dict)
    sent = random_bytes(100)
    with linked() as ends:
        assert torch.equal(move(*ends, {"all": sent})["all"], sent)
    assert sent.numpy().tobytes() not in b"".join(wire.sent[0])


def test_an_end_without_the_links_key_is_found_on_loopback_too(caplog):
    with pytest.raises(Disconnected, match="something else answered"), linked(keys=(KEY, bytes(32))):
        pass
    assert "something else answered on the link to 127.0.0.1" in caplog.text


def test_a_master_elsewhere_cannot_say_that_it_is_on_the_workers_host(monkeypatch):
    class Echo(dict):
        set = dict.__setitem__

        def get(self, key):
            return self["place 1"] if key == "place 0" else b"127.0.0.1"

    channel = MemoryChannel.pair()[1]
    channel.peer_host = "127.0.0.1"
    assert connect._exchange_addresses("gloo", channel, Echo(), 1) == ("127.0.0.1", True)
    monkeypatch.setattr(connect, "is_this_host", lambda host: False)
    assert connect._exchange_addresses("gloo", channel, Echo(), 1) == ("127.0.0.1", False)
