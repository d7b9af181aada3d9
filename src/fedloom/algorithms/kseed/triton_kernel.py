"""The kernel for GPUs. Import it only where Triton is installed."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fedloom.algorithms.kseed.directions import Combination, dropped_bits, signed

BLOCK = 1024


def add(out: Tensor, source: Tensor, combination: Combination, start: int, rows: Tensor | None) -> None:
    size = source.numel()
    with torch.cuda.device_of(source):
        _add[(-(-size // BLOCK),)](
            out,
            source,
            size,
            start,
            rows,
            size // (1 if rows is None else len(rows)),
            combination.keys,
            combination.tables,
            len(combination.keys),
            combination.unit,
            signed(combination.dither or 0),
            combination.bit or 0,
            combination.bit is not None,
            dropped_bits(combination, out.dtype),
            BLOCK,
        )


# Triton reads annotations as the arguments' types on the device.
@triton.jit
def _mix(x):  # type: ignore[no-untyped-def]
    x = (x ^ x >> 16) * 0x7FEB352D
    x = (x ^ x >> 15) * 0x846CA68B
    return x ^ x >> 16


@triton.jit(do_not_specialize=["start", "words", "dither", "bit"])
def _add(  # type: ignore[no-untyped-def]
    out, source, size, start, rows, width, keys, tables, words, unit, dither, bit,
    single: tl.constexpr, dropped: tl.constexpr, block: tl.constexpr,
):  # fmt: skip
    at = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    inside = at < size
    index = at + start
    if rows is not None:
        index = tl.load(rows + at // width, inside) * width + at % width + start
    points = index.to(tl.uint32) * 0x9E3779B1
    odd = (index >> 32).to(tl.uint32) * 2 + 1

    if single:  # one ±1 direction needs no look-up
        plus = tl.load(tables + bit // 4 * 16 + 15)
        signs = _mix(points ^ tl.load(keys).to(tl.uint32) * odd) >> bit.to(tl.uint32) & 1
        total = tl.where(signs != 0, plus, -plus)
    else:
        total = tl.full([block], 0, tl.int32)
        for w in range(words):
            word = _mix(points ^ tl.load(keys + w).to(tl.uint32) * odd)
            for n in tl.static_range(8):
                total += tl.load(tables + (w * 8 + n) * 16 + (word >> 4 * n & 15).to(tl.int32))

    result = tl.load(source + at, inside).to(tl.float32) + total.to(tl.float32) * unit
    if dropped:
        noise = _mix(points ^ dither.to(tl.uint32) * odd)
        bits = result.to(tl.uint32, bitcast=True) + (noise & dropped)
        result = (bits - (bits & dropped)).to(tl.float32, bitcast=True)
    tl.store(out + at, result.to(out.dtype.element_ty), inside)
