"""Buffers that add something up, such as the count of rows behind a column's mean.

Their mean with weights nᵢ would hold Σnᵢ². With Σnᵢ, that tells the sizes of three sites. So in a secure sum they grow
by all that the clients have added.
"""

from collections.abc import Mapping

from fedloom.algorithm import Upload
from fedloom.model.layout import Layout
from fedloom.model.tensors import Tensors


def tally_places(uploads: Mapping[str, Upload], layout: Layout, broadcast: Tensors) -> list[slice]:
    """Where they lie in the upload `buffers`. Nowhere, if the algorithm treats buffers in a way of its own."""
    upload = uploads.get("buffers")
    if (
        upload is None
        or "buffers" not in broadcast
        or (upload.reduce, upload.size) != ("mean", layout.sizes["buffers"])
    ):
        return []
    return [slice(entry.offset, entry.offset + entry.size) for entry in layout.tallies]


class Tallies:
    """What a site's clients add to them in a round."""

    def __init__(self, uploads: Mapping[str, Upload], layout: Layout, broadcast: Tensors) -> None:
        self._broadcast = broadcast
        self._places = tally_places(uploads, layout, broadcast)
        self._totals = [broadcast["buffers"][place].clone() for place in self._places]

    def __bool__(self) -> bool:
        return bool(self._places)

    def add(self, upload: Tensors) -> None:
        """It must be one client's upload, since a group's is a weighted mean."""
        for place, total in zip(self._places, self._totals, strict=True):
            total += upload["buffers"][place] - self._broadcast["buffers"][place]

    def write(self, mean: Tensors) -> None:
        """Put the totals into the mean of the site's uploads."""
        for place, total in zip(self._places, self._totals, strict=True):
            mean["buffers"][place] = total
