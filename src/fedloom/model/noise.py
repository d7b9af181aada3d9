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
_DRAWS_AT_ONCE = 1 << 17
_ZEROS = memoryview(bytes(8 * _DRAWS_AT_ONCE))
#: So many values go from a device to the CPU together.
_MOVED_AT_ONCE = 1 << 22
#: Up to so many come straight from SHAKE-256. For more it pays to set up AES, which is many times as fast.
_FEW_DRAWS = 1 << 9
#: It takes any int64 to a number strictly between -1 and 1.
_TO_BELOW_ONE = math.nextafter(2**-63, 0)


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


def _words(key: bytes, count: int) -> Iterator[np.ndarray]:
    """So many uniform 64-bit values, a few at a time. Each array may be changed, and lasts until the next."""
    if not cipher_for(count):
        yield np.frombuffer(_shake(key, 8 * max(count, 1)), "<u8", count).copy()
        return
    stream = Cipher(algorithms.AES(_shake(key, 32)), modes.CTR(bytes(16))).encryptor()
    buffer = np.empty(min(count, _DRAWS_AT_ONCE) + 2, "<u8")  # update_into wants a block to spare
    for start in range(0, count, _DRAWS_AT_ONCE):
        size = min(count - start, _DRAWS_AT_ONCE)
        stream.update_into(_ZEROS[: 8 * size], buffer.data.cast("B"))
        yield buffer[:size]


def uniform(key: bytes, count: int) -> Tensor:
    """Numbers in (0, 1): the middles of 2**52 equal steps, which float64 holds exactly."""
    top_52_bits = np.concatenate([words >> 12 for words in _words(key, count)])
    return torch.from_numpy((top_52_bits.view(np.int64) + 0.5) / 2**52)


def add_noise(total: Tensor, deviation: float, key: bytes) -> None:
    """The noise is made and added in float64, which not every device has. So the sum's last bits are random too."""
    for index, block in enumerate(total.split(_MOVED_AT_ONCE)):
        values = block.cpu()
        scratch = np.empty(min(len(values), _DRAWS_AT_ONCE))
        draws = _words(key + index.to_bytes(8, "little"), len(values))
        for part, words in zip(values.split(_DRAWS_AT_ONCE), draws, strict=True):
            words ^= 1 << 63  # read with a sign, it is now less by 2**63
            signed = np.multiply(words.view(np.int64), _TO_BELOW_ONE, out=scratch[: len(part)])
            noise = torch.from_numpy(signed).erfinv_()
            wide = torch.from_numpy(words.view(np.float64)).copy_(part)  # the words' memory is free again
            part.copy_(wide.add_(noise, alpha=math.sqrt(2) * deviation))
        if values is not block:
            block.copy_(values)
