"""Hosts and ports."""

import contextlib
import fcntl
import ipaddress
import socket
import struct
import sys
from collections.abc import Sequence
from urllib.parse import unquote

from fedloom.errors import InputError

_SIOCGIFADDR = 0x8915
_PROBE_SECONDS = 3.0


def split_address(address: str) -> tuple[str, int]:
    host, colon, port = address.rpartition(":")
    if not (colon and port.isascii() and port.isdigit() and int(port) < 65536) or "/" in host:
        raise InputError(f"'{address}' is not an address. Write HOST:PORT, as in 127.0.0.1:50051")
    return host.strip("[]") or "0.0.0.0", int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def host_of_peer(peer: str) -> str:
    """The host in gRPC's name for a peer, such as ipv4:10.0.0.1:4711."""
    return unquote(peer).partition(":")[2].rpartition(":")[0].strip("[]")


def resolve(host: str) -> list[str]:
    """The host's addresses, IPv4 first."""
    found = sorted(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM), key=lambda entry: entry[0])
    return [str(entry[4][0]) for entry in found]


def is_loopback(host: str) -> bool:
    try:
        return all(ipaddress.ip_address(address).is_loopback for address in resolve(host))
    except (OSError, ValueError):
        return False


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def address_towards(host: str, like: str = "") -> str:
    """The local address that reaches `host`. A host's own name may well resolve to 127.0.1.1.

    If `host` has both IPv4 and IPv6, the answer is of the same family as the address `like`.
    """
    addresses = resolve(host)
    of_same_family = [address for address in addresses if _family(address) == _family(like)]
    address = (of_same_family or addresses)[0]
    with socket.socket(_family(address), socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))  # picks a route, and sends nothing
        return str(probe.getsockname()[0])


def is_this_host(host: str) -> bool:
    return is_loopback(host) or address_towards(host) in resolve(host)


def interface_addresses() -> dict[str, str]:
    """The IPv4 address of each of this host's interfaces. Empty outside Linux."""
    found: dict[str, str] = {}
    if sys.platform != "linux":
        return found
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # the interface has no IPv4 address
                request = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", name.encode()))
                found[name] = socket.inet_ntoa(request[20:24])
    return found


def interface_with(address: str) -> str:
    """The name of the interface that has this local address. Empty if none is found, as outside Linux."""
    wanted = ipaddress.ip_address(address)
    if wanted.version == 4:
        found = "127.0.0.1" if wanted.is_loopback else address
        return next((name for name, own in interface_addresses().items() if own == found), "")
    with contextlib.suppress(OSError), open("/proc/net/if_inet6") as table:
        for row in table:
            own, *_, name = row.split()
            if own == wanted.packed.hex():
                return name
    return ""


def _accepts(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), _PROBE_SECONDS).close()
    except OSError:
        return False
    return True


def first_reachable(hosts: Sequence[str], port: int) -> str:
    """HOST:PORT for the first of one server's `hosts` that takes a connection, or else for the first of all."""
    if len(hosts) > 1:
        for host in hosts:
            if _accepts(host, port):
                return join_address(host, port)
    return join_address(hosts[0], port)
