"""kernel.c, compiled on first use for this CPU's vector instructions."""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from fedloom.algorithms.kseed.directions import Combination, dropped_bits
from fedloom.system.files import cache_folder, crc_of

SOURCE = Path(__file__).with_name("kernel.c")
VECTOR_FLAGS = {"AVX512": ["-mavx512f"], "AVX2": ["-mavx2"]}


def add(
    out: Tensor,
    source: Tensor,
    combination: Combination,
    start: int,
    rows: Tensor | None,
    instructions: str = torch.backends.cpu.get_cpu_capability(),
) -> None:
    kernel = load(instructions)
    wide = source.float()
    result = out if out.dtype == torch.float32 else wide
    kernel(
        result.data_ptr(),
        wide.data_ptr(),
        wide.numel(),
        start,
        None if rows is None else rows.data_ptr(),
        wide.numel() // (1 if rows is None else len(rows)),
        combination.keys.data_ptr(),
        combination.tables.data_ptr(),
        len(combination.keys),
        combination.unit,
        combination.dither or 0,
        dropped_bits(combination, out.dtype),
        -1 if combination.bit is None else combination.bit,
        torch.get_num_threads(),
    )
    if result is not out:
        out.copy_(result)


@functools.cache
def load(instructions: str) -> Callable[..., None]:
    """The compiled function. Raises OSError if it cannot be made."""
    command = [*shlex.split(os.environ.get("CC") or "cc"), "-O3", "-shared", "-fPIC"]
    command += VECTOR_FLAGS.get(instructions, [])
    # Hosts of different kinds may share a home folder.
    identity = repr((SOURCE.read_bytes(), command, platform.machine(), platform.libc_ver()))
    name = f"kseed-{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
    try:
        function = _open_or_build(command, cache_folder() / "kernels", name)
    except OSError:  # the cache may be read-only
        with tempfile.TemporaryDirectory() as folder:
            function = _open_or_build(command, Path(folder), name)
    pointer = ctypes.c_void_p
    long = ctypes.c_int64
    word = ctypes.c_uint32
    weights = (pointer, pointer, long, long, pointer, long)
    function.argtypes = (*weights, pointer, pointer, long, ctypes.c_float, word, word, ctypes.c_int, ctypes.c_int)
    function.restype = None
    return function


def _open_or_build(command: list[str], home: Path, name: str) -> "ctypes._NamedFuncPointer":
    """A library's name ends in its checksum, since loading a damaged one can end the process."""
    for library in home.glob(f"{name}-*.so"):
        with contextlib.suppress(OSError):
            if library.stem == f"{name}-{crc_of(library):08x}":
                return ctypes.CDLL(str(library)).add_combination
    home.mkdir(parents=True, exist_ok=True)
    # Workers may compile at the same time, so each moves a whole file into place.
    with tempfile.TemporaryDirectory(dir=home) as folder:
        built = Path(folder) / f"{name}.so"
        for threading in (["-fopenmp"], []):
            done = subprocess.run([*command, *threading, SOURCE, "-o", built], capture_output=True, text=True)
            if done.returncode == 0:
                library = built.replace(home / f"{name}-{crc_of(built):08x}.so")
                return ctypes.CDLL(str(library)).add_combination
    raise OSError(f"{command[0]} failed: {done.stderr.strip()[-300:]}")
