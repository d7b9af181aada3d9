"""`compression: topk`: only the values of the largest size, with their places."""

import math

import torch
from torch import Tensor

from fedloom.aggregation.part import Uploads
from fedloom.aggregation.transforms.codec import Codec
from fedloom.algorithm import Upload
from fedloom.model.tensors import Tensors

_PLACES = "parameter-places"
_SAMPLE = 1 << 16
_VALUES_AT_ONCE = 1 << 20


def _places_above(flat: Tensor, floor: Tensor | float) -> Tensor:
    parts = enumerate(flat.split(_VALUES_AT_ONCE))
    return torch.cat([(part.abs() > floor).nonzero().view(-1) + at * _VALUES_AT_ONCE for at, part in parts])


def _smallest_of_largest(sizes: Tensor, count: int) -> Tensor:
    return sizes.topk(count, sorted=False).values.min()


def largest(flat: Tensor, count: int) -> Tensor:
    """The rising places of the `count` values of the largest size. Among equals, the first are taken.

    A sample gives a floor that a few more than `count` values exceed, since ranking all values takes much longer.
    """
    sample = flat[:: len(flat) // _SAMPLE | 1].abs()
    expected = count * len(sample) / len(flat)
    floor = _smallest_of_largest(sample, min(len(sample), int(expected + 4 * math.sqrt(expected)) + 8))
    places = _places_above(flat, floor)
    if len(places) < count and floor:
        places = _places_above(flat, 0)
    if len(places) < count:  # zeros fill it up
        zeros = (flat[:count] == 0).nonzero().view(-1)[: count - len(places)]
        return torch.cat([places, zeros]).sort().values
    sizes = flat[places].abs()
    least = _smallest_of_largest(sizes, count)
    taken = sizes > least
    taken[(sizes == least).nonzero().view(-1)[: count - int(taken.sum())]] = True
    return places[taken]


class TopK(Codec):
    def packed(self, flat: Upload) -> Uploads:
        count = max(1, round((self.settings.fraction or 0) * flat.size))
        places = Upload(count, dtype=torch.int32 if flat.size <= 1 << 31 else torch.int64)
        return {"parameters": Upload(count, dtype=flat.dtype), _PLACES: places}

    def pack(self, flat: Tensor, seed: int | None) -> Tensors:
        declared = self.packed(Upload(len(flat)))[_PLACES]
        places = largest(flat, declared.size)
        return {"parameters": flat[places], _PLACES: places.to(declared.dtype)}

    def unpack(self, packed: Tensors, size: int) -> Tensor:
        values = packed["parameters"]
        places = packed[_PLACES].long()
        if places[0] < 0 or places[-1] >= size or not (places[1:] > places[:-1]).all():
            return values.new_full((size,), math.nan)  # only a faulty worker sends this, and it is refused for it
        flat = values.new_zeros(size)
        flat[places] = values
        return flat
