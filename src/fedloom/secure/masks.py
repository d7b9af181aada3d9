"""Arithmetic on uploads. The figures at their head add up as one integer, and each value after them modulo 2³²."""

from collections.abc import Iterable, Sequence

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

#: Values at a time: few enough that they stay in the cache while each mask passes over them.
CHUNK = 1 << 15
_ZEROS = memoryview(bytes(4 * CHUNK))


def digest(parts: Iterable[bytes | memoryview]) -> bytes:
    hasher = hashes.Hash(hashes.SHA256())
    for part in parts:
        hasher.update(len(part).to_bytes(8))  # so that no two lists of parts hash alike
        hasher.update(part)
    return hasher.finalize()


def _add_to_head(words: np.ndarray, head: int, amount: int) -> None:
    total = int.from_bytes(words[:head].tobytes(), "little") + amount
    words[:head] = np.frombuffer((total & (1 << 32 * head) - 1).to_bytes(4 * head, "little"), np.uint32)


def add_upload(total: np.ndarray, head: int, upload: np.ndarray) -> None:
    _add_to_head(total, head, int.from_bytes(upload[:head].tobytes(), "little"))
    total[head:] += upload[head:]


def add_masks(words: np.ndarray, head: int, seeds: Sequence[tuple[bytes, int]]) -> None:
    """Add the AES-CTR stream of each seed whose sign is 1, and subtract the others. A seed masks one input alone."""
    streams = [(Cipher(algorithms.AES(seed), modes.CTR(bytes(16))).encryptor(), sign) for seed, sign in seeds]
    zeros = bytes(4 * head)
    _add_to_head(words, head, sum(sign * int.from_bytes(stream.update(zeros), "little") for stream, sign in streams))
    buffer = bytearray(4 * CHUNK + 16)  # update_into wants a block to spare
    mask = np.frombuffer(buffer, np.uint32)
    for at in range(head, len(words), CHUNK):
        part = words[at : at + CHUNK]
        for stream, sign in streams:
            stream.update_into(_ZEROS[: part.nbytes], buffer)
            (np.add if sign > 0 else np.subtract)(part, mask[: len(part)], out=part)
