"""Arithmetic on uploads. The figures at their head add up as one integer, and each value after them modulo 2³²."""

from collections.abc import Iterable, Sequence

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes

from fedloom.secure.threads import in_parallel, stretches

#: Values at a time: few enough that they stay in the cache while each mask passes over them.
CHUNK = 1 << 16
_BLOCK_WORDS = 4
_AT_ONCE = 1 << 28  # bytes, since OpenSSL counts them in 32 bits
_ZEROS = memoryview(bytes(4 * CHUNK))


Parts = Iterable[bytes | memoryview]


def _framed(parts: Parts) -> Parts:
    """So that no two lists of parts read alike."""
    for part in (memoryview(part) for part in parts):
        yield len(part).to_bytes(8)
        yield from (part[at : at + _AT_ONCE] for at in range(0, len(part), _AT_ONCE))


def digest(parts: Parts) -> bytes:
    hasher = hashes.Hash(hashes.SHA256())
    for part in _framed(parts):
        hasher.update(part)
    return hasher.finalize()


def secret_digest(key: bytes, parts: Parts) -> bytes:
    """GMAC, which is ten times as fast as SHA-256. Its nonce never changes, so the result must stay secret too."""
    hasher = Cipher(algorithms.AES(key), modes.GCM(bytes(12))).encryptor()
    for part in _framed(parts):
        hasher.authenticate_additional_data(part)
    hasher.finalize()
    return hasher.tag


def _add_to_head(words: np.ndarray, head: int, amount: int) -> None:
    total = int.from_bytes(words[:head].tobytes(), "little") + amount
    words[:head] = np.frombuffer((total & (1 << 32 * head) - 1).to_bytes(4 * head, "little"), np.uint32)


def add_upload(total: np.ndarray, head: int, upload: np.ndarray) -> None:
    _add_to_head(total, head, int.from_bytes(upload[:head].tobytes(), "little"))
    total[head:] += upload[head:]


def _stream(seed: bytes, first_word: int = 0) -> CipherContext:
    """AES-128, which is as strong as the key agreement. The rest of the seed is the secret start of its counter."""
    counter = (int.from_bytes(seed[16:]) + first_word // _BLOCK_WORDS) % 2**128
    return Cipher(algorithms.AES128(seed[:16]), modes.CTR(counter.to_bytes(16))).encryptor()


def random_words(seed: bytes, count: int) -> np.ndarray:
    """So many uniform 32-bit values."""
    return np.frombuffer(_stream(seed).update(bytes(4 * count)), np.uint32)


def add_masks(words: np.ndarray, head: int, seeds: Sequence[tuple[bytes, int]], threads: int = 1) -> None:
    """Add the AES-CTR stream of each seed whose sign is 1, and subtract the others. A seed masks one input alone."""
    zeros = bytes(4 * head)
    masks = (sign * int.from_bytes(_stream(seed).update(zeros), "little") for seed, sign in seeds)
    _add_to_head(words, head, sum(masks))
    values = words[head:]
    first_word = head + -head % _BLOCK_WORDS
    in_parallel(
        lambda place: _mask(values[place], seeds, first_word + place.start), stretches(len(values), threads), threads
    )


def _mask(values: np.ndarray, seeds: Sequence[tuple[bytes, int]], first_word: int) -> None:
    streams = [(_stream(seed, first_word), sign) for seed, sign in seeds]
    buffer = np.empty(min(CHUNK, len(values)) + _BLOCK_WORDS, np.uint32)  # update_into wants a block to spare
    for at in range(0, len(values), CHUNK):
        part = values[at : at + CHUNK]
        for stream, sign in streams:
            stream.update_into(_ZEROS[: part.nbytes], buffer.view(np.uint8).data)
            if sign > 0:
                part += buffer[: len(part)]
            else:
                part -= buffer[: len(part)]
