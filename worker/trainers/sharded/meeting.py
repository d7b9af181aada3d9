"""How the ranks of a torchrun find each other, through a store that outlives their restarts.

Nothing that torchrun tells them names an attempt: its count of restarts differs from node to node. So rank 0 leaves an
invitation with a new key, and the others read it again until it lets them in. That key then names the attempt.
"""

import contextlib
import ipaddress
import json
import secrets
import socket
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch.distributed as dist

from fedloom.errors import FedloomError
from fedloom.transport.addresses import address_towards, is_loopback, join_address

_INVITATION = "fedloom/invitation"
_TRY_SECONDS = 3.0
_PAUSE_SECONDS = 0.1
_LOOPBACK = "127.0.0.1"
_MESSAGE_BYTES = 256


@dataclass(frozen=True)
class Meeting:
    #: Rank 0 has a connection to each other rank, in order. The others have the one to rank 0.
    lines: list[Connection]
    #: Holds no key of an earlier attempt.
    store: dist.Store
    #: The address at which the other ranks reach this one.
    address: str


def _send(line: socket.socket, *words: str | int) -> None:
    line.sendall(json.dumps(words).encode().ljust(_MESSAGE_BYTES))


def _receive(line: socket.socket, seconds: float) -> list[Any]:
    """Read one message of fixed size and no further, since rank 0's orders follow it."""
    line.settimeout(seconds)
    message = b""
    while len(message) < _MESSAGE_BYTES:
        more = line.recv(_MESSAGE_BYTES - len(message))
        if not more:
            break
        message += more
    return json.loads(message)


def _as_connection(line: socket.socket) -> Connection:
    line.setblocking(True)
    line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Connection(line.detach())


def _local_address(line: socket.socket) -> str:
    address = ipaddress.ip_address(line.getsockname()[0])
    return str(getattr(address, "ipv4_mapped", None) or address)


def _listen(store_host: str, one_host: bool) -> tuple[socket.socket, str]:
    """A listening socket, and the host at which the other ranks can dial it."""
    own = _LOOPBACK if one_host else address_towards(store_host)
    if one_host or not is_loopback(own):
        return socket.create_server((own, 0), family=socket.AF_INET6 if ":" in own else socket.AF_INET), own
    # The store is on this host, under a name that is loopback here alone. The others reach us as they reach it.
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(("", 0), family=family, dualstack_ipv6=both), store_host


def invite(store: dist.Store, store_host: str, count: int, one_host: bool, seconds: float) -> Meeting:
    """On rank 0: leave an invitation in the store, and wait until all other ranks have connected."""
    key = secrets.token_hex(16)
    deadline = time.monotonic() + seconds
    listener, host = _listen(store_host, one_host)
    lines: dict[int, socket.socket] = {}
    with listener, contextlib.ExitStack() as accepted:
        port = listener.getsockname()[1]
        store.set(_INVITATION, json.dumps([host, port, key]))
        listener.settimeout(_PAUSE_SECONDS)
        while absent := [rank for rank in range(1, count) if rank not in lines]:
            if time.monotonic() > deadline:
                raise FedloomError(
                    f"after {seconds:g} s, these ranks have not reached rank 0 at {join_address(host, port)}: "
                    f"{', '.join(map(str, absent))}. Look for their errors, and let the nodes reach each other's ports."
                )
            with contextlib.suppress(OSError, ValueError, TypeError):  # nobody came, or it was no rank
                line = accepted.enter_context(listener.accept()[0])
                offered, rank = _receive(line, _TRY_SECONDS)
                if secrets.compare_digest(offered, key) and rank in absent:
                    lines[rank] = line
                else:
                    line.close()
        address = min(map(_local_address, lines.values()), key=is_loopback, default=_LOOPBACK)
        for line in lines.values():
            with contextlib.suppress(OSError):  # the leader finds it gone
                _send(line, address)
        connections = [_as_connection(lines[rank]) for rank in sorted(lines)]
    return Meeting(connections, dist.PrefixStore(f"fedloom/{key}", store), address)


def answer(store: dist.Store, rank: int, seconds: float) -> Meeting:
    """On any other rank: follow the newest invitation until rank 0 lets this rank in."""
    deadline = time.monotonic() + seconds
    problem = "it has left no invitation"
    while time.monotonic() < deadline:
        left = max(deadline - time.monotonic(), _PAUSE_SECONDS)
        if store.check([_INVITATION]):
            host, port, key = json.loads(store.get(_INVITATION))
            try:
                with socket.create_connection((host, port), _TRY_SECONDS) as line:
                    _send(line, key, rank)
                    (address,) = _receive(line, left)  # comes when all are there
                    own = address_towards(address)
                    return Meeting([_as_connection(line)], dist.PrefixStore(f"fedloom/{key}", store), own)
            except (OSError, ValueError) as error:  # it may be an earlier attempt's
                problem = f"at {join_address(host, port)}: {error}"
        time.sleep(_PAUSE_SECONDS)
    raise FedloomError(
        f"after {seconds:g} s, rank {rank} has not met rank 0 ({problem}). "
        "Look for its error, and let the nodes reach each other's ports."
    )
