"""Random numbers for privacy, which follow from a secret.

The job's seed would not do, since others know it. Nor would torch's generator, which keeps only 32 bits of a seed.
"""

import math
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import torch
from cryptography.hazmat.primitives import hashes, hmac
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from torch import Tensor

from fedloom.model.tensors import memory_of

#: So many stay in a CPU's cache from one pass to the next.
_DRAWS_AT_ONCE = 1 << 15
#: Up to so many come straight from SHAKE-256. For more it pays to set up AES, which is many times as fast.
_FEW_DRAWS = 1 << 9
_BITS_OF_ONE = 0x3FF << 52


def key_for(secret: bytes, *purpose: object) -> bytes:
    mac = hmac.HMAC(secret, hashes.SHA256())
    mac.update(" ".join(map(str, purpose)).encode())
    return mac.finalize()


def digest(pieces: Iterable[bytes | memoryview]) -> str:
    sha = hashes.Hash(hashes.SHA256())
    for piece in pieces:
        sha.update(piece)
    return sha.finalize().hex()


def pieces_of(tensors: Mapping[str, Tensor]) -> Iterator[bytes | memoryview]:
    """The tensors as pieces for `digest`. Neither the tensors' order nor their device counts."""
    for name, tensor in sorted(tensors.items()):
        yield repr((name, tensor.dtype, tuple(tensor.shape))).encode()
        yield memory_of(tensor.to_dense())


def _shake(key: bytes, size: int) -> bytes:
    shake = hashes.Hash(hashes.SHAKE256(size))
    shake.update(key)
    return shake.finalize()


def cipher_for(count: int) -> str:
    """The cipher that draws so many numbers, if any does. Under one key, another one gives other noise."""
    return "aes" if count > _FEW_DRAWS else ""


def _words(key: bytes, count: int) -> np.ndarray:
    if cipher_for(count):
        stream = Cipher(algorithms.AES(_shake(key, 32)), modes.CTR(bytes(16))).encryptor().update(bytes(8 * count))
    else:
        stream = _shake(key, 8 * max(count, 1))
    return np.frombuffer(stream, "<u8", count)


def uniform(key: bytes, count: int) -> Tensor:
    """Numbers in (0, 1): the middles of 2**52 equal steps."""
    words = _words(key, count) >> 12
    words |= _BITS_OF_ONE  # as a float64, this is 1 plus the step's start
    numbers = words.view(np.float64)
    numbers -= 1 - 2**-53
    return torch.from_numpy(numbers)


def add_noise(total: Tensor, deviation: float, key: bytes) -> None:
    for index, part in enumerate(total.split(_DRAWS_AT_ONCE)):
        noise = uniform(key + index.to_bytes(8, "little"), len(part)).mul_(2).sub_(1).erfinv_()
        noisy = noise.mul_(math.sqrt(2) * deviation).add_(part.cpu())  # in float64, which not every device has
        part.copy_(noisy.to(part.dtype))
