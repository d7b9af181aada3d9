"""What every compression does alike: it packs the delta, and with `error_feedback` what earlier packing has lost."""

from abc import ABC, abstractmethod

from torch import Tensor

from fedloom.aggregation.packed_deltas import Packing
from fedloom.aggregation.pipeline import Need, Stage, Uploads
from fedloom.algorithm import Upload
from fedloom.config.job import Job
from fedloom.model.tensors import Tensors

#: What packing has lost so far: in a client's stored state, and for downloads in the server's.
RESIDUAL = "compression-residual"


class Codec(Stage, ABC):
    """A subclass says how one flat tensor is packed. The packed tensors are named `parameters` and `parameter-*`."""

    #: With error feedback, on a worker: the residual of the client at work. `pack_delta` replaces it.
    residual: Tensor | None = None

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        assert job.compression is not None
        self.settings = job.compression
        if self.settings.error_feedback:
            self.key, self.needs = "compression.error_feedback", Need.DELTAS | Need.GROUPS_OF_ONE | Need.CLIENT_STATE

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
        flat -= (kept := self.unpack(packed, len(flat)))
        return packed, kept

    def packing(self) -> Packing:
        return self

    def pack_delta(self, delta: Tensor, seed: int) -> Tensors:
        """Of one client. The seed follows from the job, the round and the client."""
        if not self.settings.error_feedback:
            return self.pack(delta, seed)
        self.residual = delta.clone() if self.residual is None else self.residual.to(delta.device).add_(delta)
        return self.pack_with_feedback(self.residual)[0]
