"""`compression.download`: the server's step is packed like a delta, and what unpacks from it is the step that counts.

So the global model is the very one that workers rebuild. A model is known by its checksum: a worker that holds a
recent one gets the steps since, and any other gets the whole model.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from fedloom.aggregation.formats import bytes_of, mismatch
from fedloom.aggregation.part import Part
from fedloom.aggregation.transforms.codec import RESIDUAL, Codec
from fedloom.algorithm import Server, Upload
from fedloom.errors import InputError
from fedloom.model.tensors import Recycler, Tensors, checksums, is_finite, payload, prefixed, under

#: The master keeps at most so many steps, and no more than fit in half a model.
_KEPT_STEPS = 16


class _PackedStep(NamedTuple):
    #: The checksums of the parameters before and after it.
    before: str
    after: str
    packed: Tensors


def checksum(parameters: Tensor) -> str:
    return checksums({"": parameters})[""]


class Download(Part):
    key = "compression.download"

    def __init__(self, codec: Codec) -> None:
        super().__init__(codec.job)
        self._codec = codec
        self._memory = Recycler()
        self._checksum = ""
        #: How much smaller a step is than the parameters that were last published.
        self.saving = 0
        self._unpublished: Tensors | None = None
        #: The loop replaces it whole, and sessions read it.
        self._steps: tuple[_PackedStep, ...] = ()

    def saved_bytes(self, whole: Tensor) -> int:
        """How much smaller a step is than the `whole` parameters."""
        return whole.nbytes - bytes_of(self._codec.packed(Upload(whole.numel(), dtype=whole.dtype)))

    # On the master

    @contextmanager
    def stepping(self, server: Server) -> Iterator[None]:
        """Turn what the block does to the parameters into a packed step. What that loses joins the next step."""
        before = server.state["parameters"]
        before = self._memory.empty("before", before.shape, before.dtype, before.device).copy_(before)
        yield
        server._separate()
        after = server.state["parameters"]
        if is_finite(after):  # or packing might hide that the run has diverged
            if RESIDUAL not in server.state:
                server.state[RESIDUAL] = torch.zeros_like(after)
            step = server.state[RESIDUAL].add_(torch.sub(before, after, out=after))
            self._unpublished, kept = self._codec.pack_with_feedback(step)
            torch.sub(before, kept, out=after)

    def publish(self, server: Server, broadcast: Tensors) -> str:
        """Gives the checksum of the broadcast's parameters."""
        ours = server.state.get("parameters")
        sent = broadcast.get("parameters")
        if ours is None or sent is None or not (sent is ours or checksum(sent) == checksum(ours)):
            raise InputError(
                f"{self.key} sends the steps of server.state['parameters'], and the algorithm's broadcast() does not "
                "give that tensor as 'parameters'. Drop one."
            )
        before = self._checksum
        packed = self._unpublished
        self._checksum = checksum(sent)
        self._unpublished = None
        self.saving = self.saved_bytes(sent)
        if packed is not None:
            kept = max(1, min(_KEPT_STEPS, sent.nbytes // (2 * payload(packed))))
            self._steps = (*self._steps, _PackedStep(before, self._checksum, packed))[-kept:]
        return self._checksum

    def shorten(self, broadcast: Tensors, held: str, wanted: str) -> tuple[Tensors, int | None]:
        """What to send to a worker that holds `held`, and with how many steps in the place of the parameters."""
        path: list[Tensors] = []
        for step in reversed(self._steps):
            if wanted != held and step.after == wanted:
                path.insert(0, step.packed)
                wanted = step.before
        if not held or wanted != held:
            return broadcast, None
        tensors = {name: tensor for name, tensor in broadcast.items() if name != "parameters"}
        for index, packed in enumerate(path):
            tensors |= prefixed(f"step {index}", packed)
        return tensors, len(path)

    # On a worker

    def rebuild(self, held: Tensor, tensors: Tensors, steps: int) -> Tensors | None:
        """The broadcast that `shorten` was given, or None if these are no steps. `held` stays as it is."""
        declared = self._codec.packed(Upload(len(held), dtype=held.dtype))
        rest = dict(tensors)
        for index in range(steps):
            packed = {name: rest.pop(f"step {index}/{name}") for name in under(f"step {index}", tensors)}
            if mismatch(declared, packed):
                return None
            step = self._codec.unpack(packed, len(held))
            held = torch.sub(held, step, out=step)
        return {"parameters": held} | rest
