"""Choosing a transport for a worker, and opening its link from either end."""

import os
import re
from datetime import timedelta

import torch

from fedloom.config.job import ClusterSettings
from fedloom.protos import control_pb2 as pb
from fedloom.transport.addresses import address_towards, interface_addresses
from fedloom.transport.channel import Channel, Disconnected, Faulty
from fedloom.transport.group_link import GroupLink
from fedloom.transport.link import Link, PinnedLink, StreamLink
from fedloom.transport.rendezvous import ChannelStore, Rendezvous

_EXTRA_SECONDS = 5
_NCCL_ADVICE = "NCCL picks its own interface, whatever these addresses: name the right one in NCCL_SOCKET_IFNAME. "

IN_THE_CLEAR = (
    "cluster.tls does not cover %s, so tensors travel in the clear. Set cluster.transport: grpc on the master"
)


def gpu_id(device: torch.device) -> str:
    """Equal for two processes that NCCL would refuse as ranks of one GPU."""
    if device.type != "cuda":
        return ""
    return str(torch.cuda.get_device_properties(device).uuid) + os.environ.get("NCCL_HOSTID", "")


def choose_transport(wanted: str, master_gpu: str, worker_gpu: str) -> tuple[str, str]:
    """The transport to use, and why, if it is not the one wanted."""
    if wanted != "nccl":
        return wanted, ""
    if not (master_gpu and worker_gpu):
        return "gloo", f"{'a worker' if master_gpu else 'the master'} has no GPU"
    return ("gloo", "a worker shares the master's GPU") if master_gpu == worker_gpu else ("nccl", "")


def _build(transport: str, rendezvous: Rendezvous) -> Link:
    if transport == "rpc":
        from fedloom.transport.rpc_link import RpcLink  # it uses pickle, so only when chosen

        return RpcLink(rendezvous)
    return GroupLink(rendezvous, rendezvous.device if transport == "nccl" else torch.device("cpu"))


def _own_address(transport: str, channel: Channel, store: ChannelStore, rank: int) -> str:
    """The master goes first. gloo needs one family at both ends, and only the master sees which one gRPC chose."""
    theirs = store.get("master's address").decode(errors="replace") if rank else ""
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0] if transport == "gloo" else ""
    ours = (interface and interface_addresses().get(interface)) or address_towards(channel.peer_host, like=theirs)
    if not rank:
        store.set("master's address", ours)
    return ours


def open_link(admit: pb.Admit, channel: Channel, rank: int, device: torch.device, cluster: ClusterSettings) -> Link:
    """Raises `Faulty` when both ends are alive but cannot connect."""
    link = StreamLink(channel) if admit.transport == "grpc" else _connect(admit, channel, rank, device, cluster)
    link = PinnedLink(link, device) if device.type == "cuda" and admit.transport != "nccl" else link
    link.encloses = channel.encloses
    return link


def _connect(admit: pb.Admit, channel: Channel, rank: int, device: torch.device, cluster: ClusterSettings) -> Link:
    # Longer than a heartbeat, so that a frozen peer counts as lost and not as unreachable.
    timeout = timedelta(seconds=1.2 * cluster.heartbeat_timeout + _EXTRA_SECONDS)
    store, link, ours = ChannelStore(channel), None, pb.Linked()
    try:
        try:
            ours.address = _own_address(admit.transport, channel, store, rank)
            rendezvous = Rendezvous(channel, store, rank, admit.session, ours.address, device, timeout)
            link = _build(admit.transport, rendezvous)
        except (Disconnected, OSError, RuntimeError) as error:
            ours.error = re.sub(r"\[\S+:\d+\] ", "", str(error))  # without gloo's source file and line
        theirs = store.conclude(ours)
        if link is None or theirs.error:
            master, worker = (ours, theirs) if rank == 0 else (theirs, ours)
            causes = "; ".join(
                f"{side}: {end.error:.300}" for side, end in (("master", master), ("worker", worker)) if end.error
            )
            raise Faulty(
                f"the {admit.transport} link between the master at {master.address:.64} and the worker at "
                f"{worker.address:.64} could not open ({causes}). It needs open ports both ways, and no NAT. "
                f"{_NCCL_ADVICE if admit.transport == 'nccl' else ''}"
                "Set cluster.transport: grpc to use the master's one port alone."
            )
    except BaseException:
        if link is not None:
            link.release()
        raise
    return link
