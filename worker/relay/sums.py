"""Holding this worker's sums until the master has them, and adding them to other workers' piece by piece.

A held sum never changes, and a sum of sums is never whole in memory. So any request can be repeated.
"""

import contextlib
import itertools
import threading
from collections.abc import Collection, Iterator, Mapping

import torch
from torch import Tensor

from fedloom.aggregation.staging import Staged, Staging
from fedloom.aggregation.sums import combine
from fedloom.algorithm import Upload
from fedloom.model.tensors import Tensors, as_bytes
from fedloom.protos import control_pb2 as pb
from fedloom.system.fault_points import fault_point
from fedloom.transport import pieces
from fedloom.transport.channel import Channel
from fedloom.transport.link import Link
from fedloom.transport.wire import Spec, read_specs
from fedloom.worker.relay.network import LinkFailed, NotOffered, PeerNetwork

#: So many sums stay in the memory in which they were made. Further large ones wait in a scratch file.
_IN_MEMORY = 2


class SumRelay:
    def __init__(self, network: PeerNetwork) -> None:
        self._network = network
        #: A link's thread may still be reading a sum that the worker's own thread drops.
        self._lock = threading.Lock()
        self._held: dict[str, Staged] = {}
        self._overflow = Staging(room=0)

    def hold(self, name: str, tensors: Tensors) -> None:
        """Takes over the tensors."""
        tensors = {key: tensor.cpu() for key, tensor in tensors.items()}
        staged = Staged.borrow(tensors) if len(self._held) < _IN_MEMORY else self._overflow.copy(tensors)
        with self._lock:
            self._held[name] = staged

    def keep_only(self, names: Collection[str]) -> None:
        with self._lock:
            dropped = [self._held.pop(name) for name in self._held.keys() - set(names)]
        for staged in dropped:
            staged.release()

    def send_to_master(self, fetch: pb.Fetch, channel: Channel, link: Link) -> None:
        """With a report before the sum and one after it. The link must stay in step even if the sum breaks off."""
        report = pb.Relayed()

        def filled_up(sum: Iterator[Tensor]) -> Iterator[Tensor]:
            sizes = pieces.sizes(read_specs(fetch.tensors))
            try:
                for piece in sum:
                    next(sizes)
                    yield piece
            except LinkFailed as failure:
                report.CopyFrom(failure.report)
                yield from (torch.zeros(size, dtype=torch.uint8) for size in sizes)

        with contextlib.ExitStack() as stack:
            sum = self.serve(fetch, stack)
            try:
                first = list(itertools.islice(sum, 1))  # by now all links are open
            except LinkFailed as failure:
                channel.send(pb.Message(relayed=failure.report))
                return
            channel.send(pb.Message(relayed=pb.Relayed()))
            link.send_pieces(filled_up(itertools.chain(first, sum)))
        channel.send(pb.Message(relayed=report))

    def serve(self, fetch: pb.Fetch, stack: contextlib.ExitStack) -> Iterator[Tensor]:
        """All peers are asked now, on this thread."""
        return self._watched(self._pieces(fetch.sum, fetch, read_specs(fetch.tensors), stack), fetch.round)

    def _watched(self, sum: Iterator[Tensor], round: int) -> Iterator[Tensor]:
        try:
            for index, piece in enumerate(sum):
                fault_point("adding up", round=round, piece=index)
                yield piece
        except NotOffered:
            raise LinkFailed(self._network.address, self._network.address, "a sum is no longer held") from None

    def _pieces(
        self, sum: pb.Sum, fetch: pb.Fetch, specs: Mapping[str, Spec], stack: contextlib.ExitStack
    ) -> Iterator[Tensor]:
        if sum.HasField("peer"):
            request = pb.Fetch(round=fetch.round, tensors=fetch.tensors, reduces=fetch.reduces, sum=sum)
            request.sum.ClearField("peer")
            return self._network.fetch(sum.peer, request, pieces.sizes(specs), stack)
        if not sum.HasField("left"):
            return self._read(sum.held, specs)
        left = self._pieces(sum.left, fetch, specs, stack)
        right = self._pieces(sum.right, fetch, specs, stack)
        uploads = {
            name: Upload(spec.shape[0], reduce, spec.dtype)  # type: ignore[arg-type]
            for (name, spec), reduce in zip(specs.items(), fetch.reduces, strict=True)
        }
        return _add(left, right, sum.share, (uploads[name] for name, _ in pieces.places(specs)))

    def _read(self, held: str, specs: Mapping[str, Spec]) -> Iterator[Tensor]:
        for name, place in pieces.places(specs):
            width = specs[name].dtype.itemsize
            with self._lock:
                staged = self._held.get(held)
                if staged is None or staged.specs != specs:
                    raise NotOffered
                piece = staged.read(name, slice(place.start // width, place.stop // width))
            yield as_bytes(piece)


def _add(left: Iterator[Tensor], right: Iterator[Tensor], share: float, uploads: Iterator[Upload]) -> Iterator[Tensor]:
    for one, other, upload in zip(left, right, uploads, strict=True):
        out = torch.empty_like(one)
        combine(upload, one.view(upload.dtype), other.view(upload.dtype), share, out.view(upload.dtype))
        yield out
