"""Writing files so that a crash leaves the old version or the new one, and never a part."""

import json
import os
import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path

from torch import Tensor

from fedloom.errors import FedloomError
from fedloom.tensors import DTYPE_NAMES, memory_of

_BLOCK = 4 << 20


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a full or failing disk as one message."""
    try:
        yield
    except OSError as error:
        raise FedloomError(
            f"cannot write {path}: {error.strerror or error}. Make room or mend the disk, then run "
            "the job again: it resumes from the last good checkpoint."
        ) from None


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_file(path: Path, pieces: Iterable[bytes | memoryview], mode: int = 0o666) -> int:
    """Replace `path` durably, and give the CRC-32 of its content."""
    partial, crc = path.with_name(f".{path.name}.partial"), 0
    with writing(path):
        try:
            with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                for piece in pieces:
                    file.write(piece)
                    crc = zlib.crc32(piece, crc)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        sync(path.parent)
    return crc


def crc_of(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            crc = zlib.crc32(block, crc)
    return crc


def safetensors_pieces(tensors: Mapping[str, Tensor]) -> Iterator[bytes | memoryview]:
    """A safetensors file, piece by piece. The library's writer takes only a path or copies everything,
    and refuses views of one buffer."""
    names = sorted(tensors, key=lambda name: (-tensors[name].itemsize, name))  # keeps each one aligned
    ends = accumulate(tensors[name].nbytes for name in names)
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    for name, end in zip(names, ends, strict=True):
        tensor = tensors[name]
        offsets = [end - tensor.nbytes, end]
        header[name] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield struct.pack("<Q", len(text)) + text
    for name in names:
        yield memory_of(tensors[name])
