"""`compression: int8`: a delta as one byte a value and a scale a block, rounded without bias."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from fedloom.aggregation.pipeline import Stage, Uploads
from fedloom.algorithm import Upload
from fedloom.model.tensors import Tensors

BLOCK = 256
_BLOCKS_AT_ONCE = 4096
_LEVELS = 127
_SCALES = "parameter-scales"


def _blocks(flat: Tensor) -> Tensor:
    return pad(flat, (0, -len(flat) % BLOCK)).view(-1, BLOCK)


def _stretches(size: int) -> list[tuple[slice, slice]]:
    """Matching slices of the values and of their scales, short enough for cheap temporaries."""
    starts = range(0, math.ceil(size / BLOCK), _BLOCKS_AT_ONCE)
    return [(slice(at * BLOCK, (at + _BLOCKS_AT_ONCE) * BLOCK), slice(at, at + _BLOCKS_AT_ONCE)) for at in starts]


class Int8(Stage):
    def declare(self, uploads: Uploads) -> Uploads:
        delta = uploads["parameters"]
        scales = Upload(math.ceil(delta.size / BLOCK), dtype=delta.dtype)
        return uploads | {"parameters": Upload(delta.size, dtype=torch.int8), _SCALES: scales}

    def encode(self, tensors: Tensors, seed: int) -> Tensors:
        delta = tensors["parameters"]
        generator = torch.Generator(delta.device).manual_seed(seed)
        codes = torch.empty_like(delta, dtype=torch.int8)
        scales = delta.new_empty(math.ceil(len(delta) / BLOCK))
        for values, blocks in _stretches(len(delta)):
            part = _blocks(delta[values])
            scales[blocks] = part.abs().amax(1) / _LEVELS
            levels = (part / scales[blocks, None]).nan_to_num_(0)
            levels += torch.rand(part.shape, generator=generator, device=part.device)
            codes[values] = levels.floor_().clamp_(-_LEVELS, _LEVELS).view(-1)[: len(codes[values])]
        return tensors | {"parameters": codes, _SCALES: scales}

    def decode(self, tensors: Tensors) -> Tensors:
        codes, scales = tensors["parameters"], tensors.pop(_SCALES)
        delta = tensors["parameters"] = scales.new_empty(len(codes))
        for values, blocks in _stretches(len(codes)):
            delta[values] = (_blocks(codes[values]) * scales[blocks, None]).view(-1)[: len(delta[values])]
        return tensors
