"""`compression`: each client's delta is packed on its own, as on a real device."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from fedloom.aggregation.part import DELTA, Need, Sender, Transform, Uploads
from fedloom.algorithm import Upload
from fedloom.config.job import Job
from fedloom.model.seeding import derive
from fedloom.model.tensors import Tensors

#: What packing has lost so far: in a client's stored state, and for downloads in the server's.
RESIDUAL = "compression-residual"


class Codec(Transform, ABC):
    """A subclass says how one flat tensor is packed. The packed tensors are named `parameters` and `parameter-*`."""

    key = "compression"
    #: For a codec that rounds each value, and so has codes that a secure sum can add up.
    bits: int | None = None

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        assert job.compression is not None
        self.settings = job.compression

    @abstractmethod
    def packed(self, flat: Upload) -> Uploads:
        """What `pack` makes of it."""

    @abstractmethod
    def pack(self, flat: Tensor, seed: int | None) -> Tensors:
        """Without a seed it loses as little as it can. With one, it may lose more in order to have no bias."""

    @abstractmethod
    def unpack(self, packed: Tensors, size: int) -> Tensor:
        """A new tensor, with the same bits on any device."""

    def pack_with_feedback(self, flat: Tensor) -> tuple[Tensors, Tensor]:
        """Gives it packed and unpacked again, and leaves in `flat` what that has lost."""
        packed = self.pack(flat, None)
        unpacked = self.unpack(packed, len(flat))
        flat -= unpacked
        return packed, unpacked

    def declare(self, uploads: Uploads) -> Uploads:
        return uploads | self.packed(uploads[DELTA])

    def encode(self, tensors: Tensors, sender: Sender) -> Tensors:
        return tensors | self.pack(tensors[DELTA], self.seed_of(sender.round, sender.id))

    def seed_of(self, round: int, client: str) -> int:
        return derive(self.job.seed, "rounding", round, client)

    def round_trips(self, deltas: Tensor, round: int, clients: Sequence[str]) -> Tensor:
        """What arrives of these clients' deltas, each in its row."""
        packed = (self.pack(delta, self.seed_of(round, client)) for delta, client in zip(deltas, clients, strict=True))
        return torch.stack([self.unpack(one, deltas.shape[1]) for one in packed])

    def decode(self, tensors: Tensors, uploads: Uploads, age: int) -> Tensors:
        rest = dict(tensors)
        packed = {name: rest.pop(name) for name in self.packed(uploads[DELTA])}
        return rest | {DELTA: self.unpack(packed, uploads[DELTA].size)}


class ErrorFeedback(Transform):
    """A codec whose losses stay in each client's state, and join its next delta (Karimireddy et al. 2019)."""

    key = "compression.error_feedback"
    needs = Need.DELTAS | Need.CLIENT_STATE

    def __init__(self, codec: Codec) -> None:
        super().__init__(codec.job)
        self._codec = codec

    def declare(self, uploads: Uploads) -> Uploads:
        return self._codec.declare(uploads)

    def encode(self, tensors: Tensors, sender: Sender) -> Tensors:
        delta = tensors[DELTA]
        lost = sender.stored.get(RESIDUAL)
        residual = delta.clone() if lost is None else lost.to(delta.device).add_(delta)
        packed, _ = self._codec.pack_with_feedback(residual)
        sender.kept[RESIDUAL] = residual
        return tensors | packed

    def decode(self, tensors: Tensors, uploads: Uploads, age: int) -> Tensors:
        return self._codec.decode(tensors, uploads, age)
