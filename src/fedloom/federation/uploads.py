"""The audit's line for each upload. Both ends see the same stream, and so record the same size and hash."""

import hashlib
from collections.abc import Sequence
from typing import Any

from fedloom.federation.audit import Audit
from fedloom.federation.channels import results_in
from fedloom.protos import control_pb2 as pb
from fedloom.system.state_files import RECEIPT
from fedloom.transport.wire import read_specs


class UploadAudit:
    """An upload is a message with a result or a client's state, and the bytes of the tensors that it announces."""

    def __init__(self, audit: Audit) -> None:
        self._audit = audit
        self._work = pb.Work()
        self._line: dict[str, Any] = {}
        self._hash = hashlib.sha256()
        self._bytes_to_come = 0

    def note_from_master(self, message: pb.Message) -> None:
        if message.HasField("work"):
            self._work = message.work

    def note_from_site(self, message: pb.Message) -> None:
        results = results_in(message)
        if any(map(_says_anything, results)):
            kind = pb.Work.Kind.Name(self._work.kind).lower()
            announced = [specs for result in results for specs in (result.tensors, result.totals.stats)]
            self._begin(_serialized(message), kind, announced)
        elif message.result.figures:  # the hash is then also that of the copy which the site keeps
            self._begin(message.result.figures, "stats", [])
        elif message.HasField("client_state"):
            specs = message.client_state.tensors
            stays_at_site = [spec.name for spec in specs] == [RECEIPT]
            if not stays_at_site:
                self._begin(_serialized(message), "state", [specs])

    def _begin(self, head: bytes, kind: str, announced: Sequence[Any]) -> None:
        size = len(head)
        for specs in announced:
            size += sum(spec.nbytes for spec in read_specs(specs).values())
        self._line = {"round": self._work.round, "kind": kind, "bytes": size}
        self._hash = hashlib.sha256()
        self._bytes_to_come = size
        self.note_bytes(head)

    def note_bytes(self, piece: bytes | memoryview) -> None:
        if self._bytes_to_come <= 0:
            return
        self._hash.update(piece)
        self._bytes_to_come -= len(piece)
        if self._bytes_to_come <= 0:
            self._audit.note("upload", **self._line, sha256=self._hash.hexdigest())

    def note_end_of_stream(self) -> None:
        """An upload that has broken off gets a line with no hash."""
        if self._bytes_to_come > 0:
            self._bytes_to_come = 0
            self._audit.note("upload", **self._line, sha256=None)


def _serialized(message: pb.Message) -> bytes:
    return message.SerializeToString(deterministic=True)


def _says_anything(result: pb.Result) -> bool:
    return bool(result.tensors or result.clients or result.counts or result.totals.ByteSize())
