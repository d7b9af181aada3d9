"""How the two ends of a link find each other: over the control stream, since a TCPStore admits anyone."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from fedloom.protos import control_pb2 as pb
from fedloom.transport.channel import Channel, Faulty

_MAX_ENTRIES = 64


class ChannelStore(dist.Store):
    """A store that uses the channel until `conclude`. torch's threads may call it later, and then get no further."""

    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel
        self._lock = threading.Lock()
        self._entries: dict[str, bytes] = {}
        self._their_outcome: pb.Linked | None = None

    def set(self, key: str, value: Any) -> None:
        with self._lock:
            if self._their_outcome is None:
                self._entries[key] = value.encode() if isinstance(value, str) else bytes(value)
                self._channel.send(pb.Message(store_entry=pb.StoreEntry(key=key, value=self._entries[key])))

    def get(self, key: str) -> bytes:
        with self._lock:
            while key not in self._entries:
                if self._their_outcome is not None:
                    raise RuntimeError("the other end gave up")
                self._read()
            return self._entries[key]

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def check(self, keys: Sequence[str]) -> bool:
        return all(key in self._entries for key in keys)

    def conclude(self, ours: pb.Linked) -> pb.Linked:
        """Tell the other end whether our attempt succeeded, and hear of its own."""
        with self._lock:
            self._channel.send(pb.Message(linked=ours))
            while self._their_outcome is None:
                self._read()
            return self._their_outcome

    def _read(self) -> None:
        message = self._channel.receive()
        if message.HasField("linked"):
            self._their_outcome = message.linked
        elif message.HasField("store_entry") and len(self._entries) < _MAX_ENTRIES:
            self._entries[message.store_entry.key] = message.store_entry.value
        else:
            raise Faulty(f"it sent '{message.WhichOneof('kind')}' while the link was opening")


@dataclass(frozen=True)
class Rendezvous:
    channel: Channel
    store: ChannelStore
    #: 0 on the master, 1 on the worker.
    rank: int
    #: Differs for each connection that one master accepts.
    session: int
    #: The local address that reaches the other end.
    address: str
    device: torch.device
    timeout: timedelta
    #: How many TCP connections a gloo link has.
    connections: int = 1
