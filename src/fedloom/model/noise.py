"""Random numbers for privacy, which follow from a secret.

The job's seed would not do, since others know it. Nor would torch's generator, which keeps only 32 bits of a seed.
"""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import torch
from cryptography.hazmat.primitives import hashes, hmac
from torch import Tensor

from fedloom.model.tensors import memory_of

_DRAWS_AT_ONCE = 1 << 18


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


def uniform(key: bytes, count: int) -> Tensor:
    """Numbers in (0, 1) from SHAKE-256."""
    shake = hashes.Hash(hashes.SHAKE256(8 * max(count, 1)))
    shake.update(key)
    words = np.frombuffer(shake.finalize(), "<u8", count)
    top_52_bits = words >> 12  # with the half added, float64 still holds them exactly
    return torch.from_numpy((top_52_bits + 0.5) / 2**52)


def add_noise(total: Tensor, deviation: float, key: bytes) -> None:
    for index, part in enumerate(total.split(_DRAWS_AT_ONCE)):
        noise = torch.special.ndtri(uniform(key + index.to_bytes(8, "little"), len(part)))
        noisy = noise.mul_(deviation).add_(part.cpu())  # in float64, which not every device has
        part.copy_(noisy.to(part.dtype))
