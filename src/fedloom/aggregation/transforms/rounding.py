"""`compression: int8` and `int4`: each value as a small whole number, with a scale for each block of values."""

import math
from collections.abc import Sequence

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
            draws = None if generator is None else torch.rand(part.shape, generator=generator, device=part.device)
            levels, scales[blocks] = self._rounded(part, draws)
            codes[values] = levels.view(-1)[: len(codes[values])]
        return {"parameters": codes, _SCALES: scales}

    def _rounded(self, blocks: Tensor, draws: Tensor | None) -> tuple[Tensor, Tensor]:
        """The blocks' codes, still as floats, and their scales. With uniform `draws`, the rounding has no bias."""
        levels = blocks.abs()
        scales = levels.amax(1) / self._levels
        torch.div(blocks, scales[:, None], out=levels).nan_to_num_(0)
        if draws is None:
            levels.round_()
        else:
            levels.add_(draws).floor_()
        return levels.clamp_(-self._levels, self._levels), scales

    def round_trips(self, deltas: Tensor, round: int, clients: Sequence[str]) -> Tensor:
        """The same values as from packing each, in one pass over all."""
        size = deltas.shape[1]
        if size > BLOCK * _BLOCKS_AT_ONCE:  # `pack` draws for each stretch by itself
            return super().round_trips(deltas, round, clients)
        padded = pad(deltas, (0, -size % BLOCK))
        draws = torch.empty(padded.shape, device=deltas.device)
        generator = torch.Generator(deltas.device)
        for row, client in zip(draws.unbind(), clients, strict=True):
            row.uniform_(generator=generator.manual_seed(self.seed_of(round, client)))
        levels, scales = self._rounded(padded.reshape(-1, BLOCK), draws.view(-1, BLOCK))
        return levels.mul_(scales[:, None]).view(padded.shape)[:, :size]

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
