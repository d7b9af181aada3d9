"""The kernel in plain torch, for any device and for hosts with no compiler."""

import torch
from torch import Tensor

from fedloom.algorithms.kseed.directions import MULTIPLIERS, WEYL, Combination, dropped_bits, signed


def add(out: Tensor, source: Tensor, combination: Combination, start: int, rows: Tensor | None) -> None:
    width = source.numel() // (1 if rows is None else len(rows))
    index = torch.arange(start, start + width, device=source.device)
    if rows is not None:
        index = (rows[:, None] * width + index).view(-1)
    # torch has next to no operators for uint32. int32 wraps around to the same bits.
    points = index.int().mul_(signed(WEYL))
    odd = 1 if rows is None and start + width <= 2**32 else (index >> 32).int() * 2 + 1

    # Two nibbles' tables make one for their byte, which halves the look-ups.
    tables = (combination.tables[:, 1::2, :, None] + combination.tables[:, ::2, None, :]).flatten(2)
    needed = tables.any(dim=2).tolist()
    total = torch.zeros_like(points)
    for w, key in enumerate(combination.keys.tolist()):
        word = _mix(points ^ key * odd)
        for byte in range(4):
            if needed[w][byte]:
                total += tables[w, byte].index_select(0, (word >> 8 * byte).bitwise_and_(255))

    result = total.float().mul_(combination.unit).add_(source.view(-1))
    dropped = dropped_bits(combination, out.dtype)
    if dropped:
        noise = _mix(points ^ signed(combination.dither or 0) * odd)
        result.view(torch.int32).add_(noise & dropped).bitwise_and_(~dropped)
    out.view(-1).copy_(result)


def _mix(x: Tensor) -> Tensor:
    for shift, multiplier in zip((16, 15), MULTIPLIERS, strict=True):
        _fold(x, shift).mul_(signed(multiplier))
    return _fold(x, 16)


def _fold(x: Tensor, shift: int) -> Tensor:
    return x.bitwise_xor_((x >> shift).bitwise_and_(2 ** (32 - shift) - 1))
