"""Add a combination of directions to a tensor, slice by slice, with the device's fastest kernel.

A CPU with a C compiler gets C code, CUDA gets Triton, and anything else gets plain torch. All give the same bits.
"""

import functools
import itertools
import logging
from collections.abc import Callable

import torch
from torch import Tensor

from fedloom.algorithms.kseed import c_kernel, eager_kernel
from fedloom.algorithms.kseed.directions import Combination, Directions

log = logging.getLogger(__name__)

#: kernel(out, source, combination, start, rows), on contiguous tensors of 32 or 16 bits.
Kernel = Callable[[Tensor, Tensor, Combination, int, Tensor | None], None]

#: Entries in a slice, where a kernel needs temporaries. On a CPU they then stay in its cache.
CPU_SLICE = 2**16
GPU_SLICE = 2**20


@functools.cache
def kernel_for(device: torch.device) -> Kernel:
    kernel: Kernel = eager_kernel.add
    try:
        if device.type == "cpu":
            kernel = c_kernel.add
        elif device.type == "cuda":
            from fedloom.algorithms.kseed import triton_kernel

            kernel = triton_kernel.add
        _verify(kernel, device)
    except Exception as error:  # Triton has no one class for a missing compiler or an old GPU
        log.warning(
            f"fedkseed cannot use its kernel for {device} ({error}). It goes on with the same "
            "result, but more slowly. Install a C compiler, or name one in CC."
        )
        return eager_kernel.add
    return kernel


def _verify(kernel: Kernel, device: torch.device) -> None:
    """A worker with other directions would spoil the model and show no error, so trust no compiler."""
    for seeds, dtype in itertools.product((range(40), [37]), (torch.float32, torch.bfloat16)):
        combination = Directions(0, "sign").combine(seeds, [1 / (j + 3) for j in seeds], dither=1)
        expected = torch.arange(256, dtype=dtype, device="cpu")
        found = expected.to(device, copy=True)
        eager_kernel.add(expected, expected, combination, 0, None)
        kernel(found, found, combination.to(device), 0, None)
        if not torch.equal(found.cpu(), expected):
            raise ArithmeticError("it gave wrong numbers")


def add(out: Tensor, source: Tensor, combination: Combination, start: int, rows: Tensor | None = None) -> None:
    """Set `out`, which may be `source`, to `source` plus the combination's entries from `start` on.

    Entries are counted in row-major order, whatever the strides. With `rows`, `source` holds just
    those rows of the matrix that begins at `start`.
    """
    if not source.numel():
        return
    kernel = kernel_for(source.device)
    dense = out.is_contiguous() and source.is_contiguous()
    in_one_pass = (torch.float32,) if source.is_cpu else (torch.float32, torch.bfloat16, torch.float16)
    if dense and kernel is not eager_kernel.add and source.dtype in in_one_pass:
        kernel(out, source, combination, start, rows)
        return
    if dense and rows is None:
        out = out.view(-1)
        source = source.view(-1)
    width = source.numel() // len(source)
    step = max(1, (CPU_SLICE if source.is_cpu else GPU_SLICE) // width)
    for first in range(0, len(source), step):
        part = slice(first, first + step)
        part_start = start + first * width if rows is None else start
        part_rows = None if rows is None else rows[part]
        if source.dtype == torch.float64:
            change = torch.zeros(source[part].shape, dtype=torch.float32, device=source.device)
            kernel(change, change, combination, part_start, part_rows)
            torch.add(source[part], change, out=out[part])
        elif dense:
            kernel(out[part], source[part], combination, part_start, part_rows)
        else:
            packed = source[part].clone(memory_format=torch.contiguous_format)
            kernel(packed, packed, combination, part_start, part_rows)
            out[part] = packed
