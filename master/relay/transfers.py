"""A session's part in the relay: say where the model comes from, step in if that fails, and receive a gathered sum."""

import hashlib
import itertools
import threading
import time
from collections.abc import Callable, Hashable

from fedloom.aggregation.staging import Staged
from fedloom.aggregation.work import Version
from fedloom.master.membership import RemoteWorker
from fedloom.master.relay.planner import Gather
from fedloom.master.relay.routes import BrokenLink, RelayedDownload
from fedloom.master.relay.sum_tree import Addition, HeldSum
from fedloom.model.tensors import Tensors, memory_of
from fedloom.plan import Plan
from fedloom.protos import control_pb2 as pb
from fedloom.system.text import printable
from fedloom.transport import pieces
from fedloom.transport.channel import Channel, Faulty
from fedloom.transport.link import Link
from fedloom.transport.wire import Spec, describe

OnDownload = Callable[[RelayedDownload, float | BrokenLink], None]


class _Digests:
    """The first session that needs a model's digest computes it, and the others wait for that."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._newest: tuple[Hashable, bytes] = (None, b"")

    def of(self, key: Hashable, tensors: Tensors) -> bytes:
        with self._lock:
            if self._newest[0] != key:
                digest = hashlib.sha256()
                for piece in pieces.cut(tensors):
                    digest.update(memory_of(piece))
                self._newest = key, digest.digest()
            return self._newest[1]


_digests = _Digests()


def _peer(worker: RemoteWorker) -> pb.Peer:
    return pb.Peer(address=worker.contact.address, token=worker.contact.token)


def _broken_link(report: pb.Relayed) -> BrokenLink:
    return BrokenLink(report.receiver, report.sender, printable(report.error[:300]).replace("\n", " "))


def send_model(
    channel: Channel,
    link: Link,
    work: pb.Work,
    version: Version,
    tensors: Tensors,
    download: RelayedDownload,
    note: OnDownload,
) -> int:
    """Send the work, and whatever of its model the worker does not get from another. Gives the bytes that were sent."""
    broadcast = work.broadcast
    broadcast.offer_as = download.name
    source = download.source
    if source:
        broadcast.source.CopyFrom(_peer(source.worker))
        broadcast.source_name = source.name
    if download.needs_digest:
        broadcast.digest = _digests.of((version.number, broadcast.HasField("steps"), broadcast.steps), tensors)
    channel.send(pb.Message(work=work))

    sizes = list(pieces.sizes(tensors))
    arrived = 0
    if source:
        report = channel.expect("relayed")
        arrived = report.pieces
        if report.error:
            note(download, _broken_link(report))
        elif arrived >= len(sizes):
            note(download, report.seconds)
    began = time.monotonic()
    if arrived < len(sizes):
        final = pieces.cut_parts(version.parts(tensors), pieces.piece_bytes(tensors))
        link.send_pieces(piece.cpu() for piece in itertools.islice(final, arrived, None))
    if not source:
        note(download, time.monotonic() - began)
    return sum(sizes[arrived:])


def _expression(node: Addition | HeldSum, asker: RemoteWorker) -> pb.Sum:
    message = pb.Sum(peer=None if node.worker is asker else _peer(node.worker))
    if isinstance(node, HeldSum):
        message.held = node.name
    else:
        message.left.CopyFrom(_expression(node.left, node.worker))
        message.right.CopyFrom(_expression(node.right, node.worker))
        message.share = node.right.weight / node.weight
    return message


def receive_sum(channel: Channel, link: Link, gather: Gather, plan: Plan) -> Staged | BrokenLink:
    """The worker reports before the sum and after it. If a link breaks between the two, it fills up with zeros."""
    root = gather.branch.root
    assert root is not None
    round = gather.request.work[0].round
    uploads = plan.uploads(round)
    specs = {name: Spec(upload.dtype, (upload.size,)) for name, upload in uploads.items()}
    fetch = pb.Fetch(
        round=round,
        tensors=describe(specs),
        reduces=[upload.reduce for upload in uploads.values()],
        sum=_expression(root, gather.worker),
    )
    channel.send(pb.Message(work=pb.Work(round=round, gather=fetch)))
    report = channel.expect("relayed")
    if not report.error:
        owner = gather.branch.held[0].results[0].work
        upload = plan.reducer.staging.receive(specs, pieces.PieceLink(link, specs), owner)
        try:
            report = channel.expect("relayed")
        except BaseException:
            upload.release()
            raise
        if not report.error:
            return upload
        upload.release()
    if all(one.worker is gather.worker for one in gather.branch.held if one.weight.size):
        raise Faulty(f"it cannot give the sum that it holds: {_broken_link(report).cause}")
    return _broken_link(report)
