"""`compression: int8` and `int4`: each value as a small whole number, with a scale for each block of values."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from fedloom.aggregation.part import Uploads
from fedloom.aggregation.transforms.codec import Codec
from fedloom.algorithm import Upload
from fedloom.model.tensors import Tensors

BLOCK = 256
_BLOCKS_AT_ONCE = 4096
_SCALES = "parameter-scales"


def _blocks(flat: Tensor) -> Tensor:
    return (pad(flat, (0, -len(flat) % BLOCK)) if len(flat) % BLOCK else flat).reshape(-1, BLOCK)


def _stretches(size: int) -> list[tuple[slice, slice]]:
    """Matching slices of the values and of their scales, short enough for cheap temporaries."""
    starts = range(0, math.ceil(size / BLOCK), _BLOCKS_AT_ONCE)
    return [(slice(at * BLOCK, (at + _BLOCKS_AT_ONCE) * BLOCK), slice(at, at + _BLOCKS_AT_ONCE)) for at in starts]


class Int8(Codec):
    bits = 8
    #: The code of a block's largest value.
    _levels = 127

    def packed(self, flat: Upload) -> Uploads:
        scales = Upload(math.ceil(flat.size / BLOCK), dtype=flat.dtype)
        return {"parameters": Upload(flat.size, dtype=torch.int8), _SCALES: scales}

    def pack(self, flat: Tensor, seed: int | None) -> Tensors:
        generator = None if seed is None else torch.Generator(flat.device).manual_seed(seed)
        codes = torch.empty_like(flat, dtype=torch.int8)
        scales = flat.new_empty(math.ceil(len(flat) / BLOCK))
        for values, blocks in _stretches(len(flat)):
            part = _blocks(flat[values])
            levels = part.abs()
            scales[blocks] = levels.amax(1) / self._levels
            torch.div(part, scales[blocks, None], out=levels).nan_to_num_(0)
            if generator is None:
                levels.round_()
            else:
                levels.add_(torch.rand(part.shape, generator=generator, device=part.device)).floor_()
            codes[values] = levels.clamp_(-self._levels, self._levels).view(-1)[: len(codes[values])]
        return {"parameters": codes, _SCALES: scales}

    def unpack(self, packed: Tensors, size: int) -> Tensor:
        codes = packed["parameters"]
        scales = packed[_SCALES]
        flat = scales.new_empty(len(scales), BLOCK)
        for values, blocks in _stretches(size):
            flat[blocks].copy_(_blocks(codes[values])).mul_(scales[blocks, None])
        return flat.view(-1)[:size]


class Int4(Int8):
    """A byte's high four bits are a code of the tensor's first half, and its low four are one of the second half."""

    bits = 4
    _levels = 7

    def packed(self, flat: Upload) -> Uploads:
        return super().packed(flat) | {"parameters": Upload(math.ceil(flat.size / 2), dtype=torch.int8)}

    def pack(self, flat: Tensor, seed: int | None) -> Tensors:
        packed = super().pack(flat, seed)
        high, low = packed["parameters"].tensor_split(2)
        pairs = high * 16
        pairs[: len(low)] |= low & 15
        return packed | {"parameters": pairs}

    def unpack(self, packed: Tensors, size: int) -> Tensor:
        pairs = packed["parameters"]
        codes = torch.cat([pairs >> 4, (pairs << 4) >> 4])  # shifting to the right keeps the sign
        return super().unpack(packed | {"parameters": codes[:size]}, size)
