"""Hosts and ports."""

import ipaddress
import socket
from urllib.parse import unquote

from fedloom.errors import InputError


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


def address_towards(host: str) -> str:
    """The local address that reaches `host`. A host's own name may well resolve to 127.0.1.1."""
    address = resolve(host)[0]
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))  # picks a route, and sends nothing
        return str(probe.getsockname()[0])
