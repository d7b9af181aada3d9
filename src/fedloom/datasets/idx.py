"""The IDX files of MNIST and its relatives, plain or gzipped."""

import math
import struct
from pathlib import Path

import numpy as np

from fedloom.datasets.text import open_bytes
from fedloom.errors import InputError

MAX_BYTES = 2**31


def read_idx(path: Path, dimensions: int) -> np.ndarray:
    """An array of bytes with that many dimensions."""
    with open_bytes(path) as stream:
        head = stream.read(4 + 4 * dimensions)
        if len(head) < 4 + 4 * dimensions or head[:4] != bytes([0, 0, 8, dimensions]):
            raise InputError(f"{path} is not an IDX file of bytes in {dimensions} dimensions.")
        shape = struct.unpack(f">{dimensions}I", head[4:])
        size = math.prod(shape)
        if size > MAX_BYTES:
            raise InputError(f"{path} claims {size:,} bytes, and an IDX file may have at most {MAX_BYTES:,}.")
        body = stream.read(size + 1)  # Reading to the end makes gzip check its CRC.
    if len(body) != size:
        raise InputError(f"{path} is cut off or damaged: its size does not fit its shape {shape}. Copy it again.")
    return np.frombuffer(body, np.uint8).reshape(shape)
