"""Choosing a transport for a worker, and opening its link from either end."""

import hmac
import logging
import math
import os
import re
import sys
import time
from datetime import timedelta

import torch

from fedloom.config.job import ClusterSettings
from fedloom.model.tensors import memory_of
from fedloom.protos import control_pb2 as pb
from fedloom.transport.addresses import address_towards, interface_addresses, is_loopback, is_this_host
from fedloom.transport.channel import Channel, Disconnected, Faulty
from fedloom.transport.group_link import GroupLink
from fedloom.transport.link import Link, PinnedLink, StreamLink
from fedloom.transport.pacing import PacedChannel
from fedloom.transport.rendezvous import ChannelStore, Rendezvous
from fedloom.transport.sealed_link import SealedLink
from fedloom.transport.shortcut import meeting

_EXTRA_SECONDS = 5
#: A gloo link gets a connection for each such part of its round trip. At 1 Gbit/s, that is 2 MB on the way in each.
_SECONDS_PER_CONNECTION = 0.016
_MAX_CONNECTIONS = 8
_NCCL_ADVICE = "NCCL picks its own interface, whatever these addresses: name the right one in NCCL_SOCKET_IFNAME. "

log = logging.getLogger("fedloom")


def gpu_id(device: torch.device) -> str:
    """Equal for two processes that NCCL would refuse as ranks of one GPU."""
    if device.type != "cuda":
        return ""
    return str(torch.cuda.get_device_properties(device).uuid) + os.environ.get("NCCL_HOSTID", "")


def choose_transport(wanted: str, master_gpu: str, worker_gpu: str) -> tuple[str, str]:
    """The transport to use, and why, if it is not the one wanted."""
    if wanted != "nccl":
        return wanted, ""
    if not master_gpu:
        return "gloo", "the master has no GPU"
    if not worker_gpu:
        return "gloo", "a worker has no GPU"
    if master_gpu == worker_gpu:
        return "gloo", "a worker shares the master's GPU"
    return "nccl", ""


def _build(admit: pb.Admit, rendezvous: Rendezvous, one_host: bool) -> Link:
    if admit.transport == "rpc":
        from fedloom.transport.rpc_link import RpcLink  # it uses pickle, so only when chosen

        return RpcLink(rendezvous)
    if admit.transport == "nccl":
        return GroupLink(rendezvous, rendezvous.device)
    if one_host or admit.in_the_clear:
        return GroupLink(rendezvous, torch.device("cpu"))
    return SealedLink(rendezvous, admit.link_key)


def _exchange_addresses(transport: str, channel: Channel, store: ChannelStore, rank: int) -> tuple[str, bool]:
    """This end's address, and whether the link stays on one host.

    The master goes first. gloo needs one family at both ends, and only the master sees which one gRPC chose. The
    control stream's own addresses do not tell where the link runs, since that stream may pass through a tunnel.
    """
    is_master = rank == 0
    masters_address = "" if is_master else store.get("master's address").decode(errors="replace")
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0] if transport == "gloo" else ""
    named = interface_addresses().get(interface)
    ours = named or address_towards(channel.peer_host, like=masters_address)
    if is_master:
        store.set("master's address", ours)
    # Each end first asks its own routes, so that the other end cannot make it skip the encryption.
    may_be_one_host = is_this_host(channel.peer_host) and bool(named or not interface)
    own_place = _place(ours).encode() if may_be_one_host else b""
    store.set(f"place {rank}", own_place)
    their_place = store.get(f"place {1 - rank}")
    return ours, may_be_one_host and their_place == own_place


def _agree_on_connections(store: ChannelStore, rank: int) -> int:
    """One TCP connection cannot fill a long link. The master times two round trips, since an end may be busy."""
    seconds = math.inf
    for turn in range(2):
        began = time.monotonic()
        if rank == 0:
            store.set(f"ping {turn}", "")
            store.get(f"pong {turn}")
        else:
            store.get(f"ping {turn}")
            store.set(f"pong {turn}", "")
        seconds = min(seconds, time.monotonic() - began)
    if rank == 0:
        store.set("connections", bytes([min(math.ceil(seconds / _SECONDS_PER_CONNECTION), _MAX_CONNECTIONS)]))
    return max(1, min(int.from_bytes(store.get("connections")), _MAX_CONNECTIONS))


def _place(address: str) -> str:
    """Equal for two ends only if they are on one host."""
    return "loopback" if is_loopback(address) else address


def _prove(link: Link, key: bytes, rank: int, peer_host: str) -> None:
    """Anyone can connect to a link's port, but only the two ends of the control stream know its key."""
    for sender in (0, 1):
        proof = hmac.digest(key, f"proof of rank {sender}".encode(), "sha256")
        tensor = torch.zeros(len(proof), dtype=torch.uint8)
        if sender == rank:
            memory_of(tensor)[:] = proof
            link.send({"proof": tensor})
            continue
        link.receive({"proof": tensor})
        if not hmac.compare_digest(bytes(memory_of(tensor)), proof):
            problem = f"something else answered on the link to {peer_host}"
            log.warning("%s, so the link is closed", problem)
            raise Disconnected(problem)


def open_link(admit: pb.Admit, channel: Channel, rank: int, device: torch.device, cluster: ClusterSettings) -> Link:
    """Raises `Faulty` when both ends are alive but cannot connect."""
    link = StreamLink(channel) if admit.transport == "grpc" else _connect(admit, channel, rank, device, cluster)
    if device.type == "cuda" and admit.transport != "nccl":
        link = PinnedLink(link, device)
    link.encloses = channel.encloses
    return link


def _why_not_open(transport: str, master: pb.Linked, worker: pb.Linked) -> str:
    causes = [f"{side}: {end.error:.300}" for side, end in (("master", master), ("worker", worker)) if end.error]
    return (
        f"the {transport} link between the master at {master.address:.64} and the worker at "
        f"{worker.address:.64} could not open ({'; '.join(causes)}). It needs open ports both ways, and no NAT. "
        f"{_NCCL_ADVICE if transport == 'nccl' else ''}"
        "Set cluster.transport: grpc to use the master's one port alone."
    )


def _connect(admit: pb.Admit, channel: Channel, rank: int, device: torch.device, cluster: ClusterSettings) -> Link:
    # Longer than a heartbeat, so that a frozen peer counts as lost and not as unreachable.
    timeout = timedelta(seconds=1.2 * cluster.heartbeat_timeout + _EXTRA_SECONDS)
    store = ChannelStore(channel)
    link = None
    ours = pb.Linked()
    try:
        try:
            ours.address, one_host = _exchange_addresses(admit.transport, channel, store, rank)
            connections = _agree_on_connections(store, rank) if admit.transport == "gloo" and not one_host else 1
            rendezvous = Rendezvous(channel, store, rank, admit.session, ours.address, device, timeout, connections)
            link = _build(admit, rendezvous, one_host)
        except (Disconnected, OSError, RuntimeError) as error:
            ours.error = re.sub(r"\[\S+:\d+\] ", "", str(error))  # without gloo's source file and line
        theirs = store.conclude(ours)
        if link is None or theirs.error:
            master, worker = (ours, theirs) if rank == 0 else (theirs, ours)
            raise Faulty(_why_not_open(admit.transport, master, worker))
        if one_host and admit.transport == "gloo" and sys.platform == "linux" and isinstance(channel, PacedChannel):
            with meeting(channel, rank, admit.link_key, timeout.total_seconds()) as connect:
                _prove(link, admit.link_key, rank, channel.peer_host)
                channel.take_shortcut(connect())
        else:
            _prove(link, admit.link_key, rank, channel.peer_host)
    except BaseException:
        if link is not None:
            link.release()
        raise
    return link
