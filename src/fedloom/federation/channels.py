"""A channel that stands before another, and the account of uploads that both ends keep in the same way."""

import hashlib
from typing import Any

from fedloom.federation.audit import Audit
from fedloom.protos import control_pb2 as pb
from fedloom.system.state_files import RECEIPT
from fedloom.transport.channel import Channel, Ending
from fedloom.transport.wire import read_specs


class UploadAudit:
    """Sees a worker's stream, and writes down the round, size and hash of each result or state with its tensors."""

    def __init__(self, audit: Audit) -> None:
        self._audit, self._work = audit, pb.Work()
        self._entry: dict[str, Any] = {}
        self._hash, self._due = hashlib.sha256(), 0

    def asked(self, message: pb.Message) -> None:
        if message.HasField("work"):
            self._work = message.work

    def begin(self, message: pb.Message) -> None:
        if message.HasField("result"):
            kind, results = pb.Work.Kind.Name(self._work.kind).lower(), [message.result, *message.result.more]
            lists = [specs for result in results for specs in (result.tensors, result.totals.stats)]
            if not (any(lists) or any(one.clients or one.counts or one.totals.ByteSize() for one in results)):
                return  # it says nothing
        elif message.HasField("client_state") and [spec.name for spec in message.client_state.tensors] != [RECEIPT]:
            kind, lists = "state", [message.client_state.tensors]
        else:
            return
        head = message.SerializeToString(deterministic=True)
        self._due = len(head) + sum(spec.nbytes for specs in lists for spec in read_specs(specs).values())
        self._hash, self._entry = hashlib.sha256(), {"round": self._work.round, "kind": kind, "bytes": self._due}
        self.add(head)

    def add(self, piece: bytes | memoryview) -> None:
        if self._due > 0:
            self._hash.update(piece)
            self._due -= len(piece)
            if self._due <= 0:
                self._audit.note("upload", **self._entry, sha256=self._hash.hexdigest())

    def break_off(self) -> None:
        if self._due > 0:
            self._due = 0
            self._audit.note("upload", **self._entry, sha256=None)


class ChannelWrapper(Channel):
    """As it stands, it passes everything on."""

    def __init__(self, inner: Channel) -> None:
        super().__init__()
        self._inner, self.peer_host = inner, inner.peer_host
        inner.on_close(self._follow)

    def _follow(self) -> None:
        self.left |= self._inner.left
        self._mark_closed()

    def send(self, message: pb.Message) -> None:
        self._inner.send(message)

    def receive(self) -> pb.Message:
        return self._inner.receive()

    def send_bytes(self, memory: memoryview) -> None:
        self._inner.send_bytes(memory)

    def receive_bytes(self) -> bytes | memoryview:
        return self._inner.receive_bytes()

    def close(self, ending: Ending = Ending.LOST, text: str = "") -> None:
        self._inner.close(ending, text)

    def leave(self) -> None:
        self._inner.leave()
