"""Which tensors travel for a group of clients, and how much each client counts. Both ends work it out from the job.

Most uploads travel as the group's sum, under their own names. Some travel for each client, side by side, under names
such as `0/parameters` and `1/parameters`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from fedloom.aggregation.part import DELTA, Transform, Uploads
from fedloom.aggregation.sums import Weight, total_weight, weight_of
from fedloom.algorithm import ClientResult, Upload
from fedloom.config.training import Weighting
from fedloom.model.layout import Layout
from fedloom.model.tensors import payload


def bytes_of(uploads: Mapping[str, Upload]) -> int:
    return sum(upload.size * upload.dtype.itemsize for upload in uploads.values())


class UploadFormat:
    def __init__(
        self,
        uploads: Callable[[int], Uploads],
        layout: Callable[[], Layout],
        transforms: Sequence[Transform],
        weighting: Weighting,
        single_updates: bool,
    ) -> None:
        #: What each client gives in a round, before any transform.
        self.uploads = lru_cache(2)(uploads)
        self.layout = layout
        self.transforms = transforms
        self.weighting = weighting
        #: Whether the master must get each client's own update.
        self.single_updates = single_updates
        self.wire = lru_cache(16)(self._wire)
        self.unsummed = lru_cache(16)(self._unsummed)

    def of_model(self, model: int) -> "UploadFormat":
        """For the clients that train this one of the algorithm's global models."""
        return self

    def weight(self, client: ClientResult) -> Weight:
        return weight_of(self.weighting, client.examples, client.score)

    def group_weight(self, clients: Iterable[ClientResult]) -> Weight:
        return total_weight(map(self.weight, clients))

    @property
    def encodes(self) -> bool:
        """Whether a transform acts on each client's own delta."""
        return not all(transform.linear for transform in self.transforms)

    def _encoded(self, uploads: Uploads) -> Uploads:
        if DELTA in uploads:
            for transform in self.transforms:
                uploads = transform.declare(uploads)
        return uploads

    def _unsummed(self, round: int, clients: int) -> Uploads:
        """The uploads that travel for each client, in a group in which so many count.

        Compressed deltas do, unless that would take more bytes than their decoded mean.
        """
        uploads = self.uploads(round)
        if self.single_updates:
            return uploads
        unsummed = {name: upload for name, upload in uploads.items() if upload.reduce == "each"}
        if self.encodes:
            delta = {DELTA: uploads[DELTA]}
            if clients == 1 or clients * bytes_of(self._encoded(delta)) <= bytes_of(delta):
                unsummed |= delta
        return unsummed

    def _wire(self, round: int, clients: int) -> Uploads:
        """All that travels for a group in which so many clients count."""
        if not clients:
            return {}
        unsummed = self.unsummed(round, clients)
        wire = {name: upload for name, upload in self.uploads(round).items() if name not in unsummed}
        of_one_client = self._encoded(unsummed)
        for index in range(clients if of_one_client else 0):
            wire |= {f"{index}/{name}": upload for name, upload in of_one_client.items()}
        return wire

    def wire_bytes(self, round: int, clients: int) -> int:
        return bytes_of(self.wire(round, clients))

    def client_bytes(self, round: int, clients: Sequence[ClientResult]) -> int:
        """What these clients would upload if each were a device."""
        fixed = {name: upload for name, upload in self.wire(round, 1).items() if upload.reduce != "each"}
        varying = sum(payload(client.tensors) for client in clients if client.tensors)
        return len(clients) * bytes_of(fixed) + varying

    def is_summable(self, round: int) -> bool:
        """Whether a worker may upload several groups as one sum, which then has the form of `uploads`."""
        return not self.single_updates and all(upload.reduce != "each" for upload in self.uploads(round).values())


def mismatch(declared: Mapping[str, Upload], given: Mapping[str, Any]) -> str | None:
    """How tensors, or anything else with a shape and a dtype, differ from those declared."""
    for name in given.keys() ^ declared.keys():
        return f"{name!r:.80} is {'missing' if name in declared else 'not declared'}"
    for name, upload in declared.items():
        shape = tuple(given[name].shape)
        dtype = given[name].dtype
        # With "each", the declared size is a limit.
        fits = shape == (upload.size,) or (upload.reduce == "each" and len(shape) == 1 and shape[0] < upload.size)
        if not fits or dtype != upload.dtype:
            return f"'{name}' is {dtype} {list(shape)}, not {upload.dtype} [{upload.size}]"
    return None
