"""Receiving the model from another worker or from the master, and passing each piece on as soon as it is here."""

import contextlib
import hashlib
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from fedloom.model.tensors import Tensors, memory_of
from fedloom.protos import control_pb2 as pb
from fedloom.system.fault_points import fault_point
from fedloom.transport import pieces
from fedloom.transport.channel import Channel
from fedloom.transport.link import Link
from fedloom.worker.relay.network import LinkFailed, NotOffered, PeerNetwork

#: A peer may ask before this worker has heard of the model. It is kept waiting for so long.
_EARLY_SECONDS = 60.0
_REMEMBERED = 256


@dataclass
class _Offer:
    """The newest model. It shares its memory with the one that the worker trains on, and never changes."""

    name: str
    round: int
    specs: list[pb.TensorSpec]
    pieces: list[Tensor]
    arrived: int = 0


class ModelRelay:
    def __init__(self, network: PeerNetwork) -> None:
        self._network = network
        self._changed = threading.Condition()
        self._offer: _Offer | None = None
        self._withdrawn: deque[str] = deque(maxlen=_REMEMBERED)

    def withdraw(self) -> None:
        """Offer the model no longer. Its memory is free once those who are fetching it have finished."""
        with self._changed:
            if self._offer:
                self._withdrawn.append(self._offer.name)
            self._offer = None
            self._changed.notify_all()

    def receive(self, work: pb.Work, tensors: Tensors, channel: Channel, link: Link) -> None:
        """Fill tensors in host memory. The master sends whatever the source does not, and then the others go on."""
        broadcast = work.broadcast
        offer = _Offer(broadcast.offer_as, work.round, list(broadcast.tensors), pieces.cut(tensors))
        with self._changed:
            self._offer = offer
            self._changed.notify_all()
        if broadcast.HasField("source"):
            report = self._fetch(work, offer)
            report.pieces = offer.arrived
            channel.send(pb.Message(relayed=report))
        if rest := offer.pieces[offer.arrived :]:
            link.receive_pieces(rest, lambda piece: self._note_arrival(offer, offer.arrived + 1))

    def _note_arrival(self, offer: _Offer, count: int) -> None:
        with self._changed:
            offer.arrived = count
            self._changed.notify_all()
        fault_point("taking over", round=offer.round, piece=count)

    def _fetch(self, work: pb.Work, offer: _Offer) -> pb.Relayed:
        broadcast = work.broadcast
        request = pb.Fetch(round=work.round, tensors=broadcast.tensors, model=broadcast.source_name)
        digest = hashlib.sha256()
        report = pb.Relayed()
        began = 0.0
        try:
            with contextlib.ExitStack() as stack:
                arrivals = self._network.fetch(broadcast.source, request, map(len, offer.pieces), stack)
                # Copied, so that no link which has been given up can still write to the model.
                for index, piece in enumerate(arrivals):
                    began = began or time.monotonic()
                    memory_of(offer.pieces[index])[:] = memory_of(piece)
                    self._note_arrival(offer, index + 1)
                    if broadcast.digest:
                        digest.update(memory_of(piece))
            report.seconds = time.monotonic() - began if began else 0.0
        except LinkFailed as failure:
            report = failure.report
        except NotOffered:
            pass
        if broadcast.digest and offer.arrived and digest.digest() != broadcast.digest:
            if offer.arrived == len(offer.pieces):
                report.error = "the model that came over it is not the master's"
            self._note_arrival(offer, 0)  # a part of a model cannot be checked
        return report

    def serve(self, fetch: pb.Fetch) -> Iterator[Tensor]:
        with self._changed:
            self._changed.wait_for(lambda: self._knows(fetch.model), _EARLY_SECONDS)
            offer = self._offer
        if offer is None or offer.name != fetch.model or offer.specs != list(fetch.tensors):
            raise NotOffered
        for index in range(len(offer.pieces)):
            self._wait_for_piece(offer, index)
            fault_point("passing on", round=fetch.round, piece=index)
            yield offer.pieces[index]

    def _knows(self, name: str) -> bool:
        return name in self._withdrawn or (self._offer is not None and self._offer.name == name)

    def _wait_for_piece(self, offer: _Offer, index: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: offer.arrived > index or self._offer is not offer)
            if offer.arrived <= index:
                raise NotOffered
