"""The masks of a large upload, which several threads make."""

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from fedloom.secure.masks import add_masks, add_upload


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize("counter", [bytes(range(16)), b"\xff" * 15 + b"\x00"])
def test_a_mask_is_one_stream_whatever_the_cores_of_a_party(threads, counter):
    key, head, count = b"sixteen byte key", 5, 300_001
    stream = Cipher(algorithms.AES(key), modes.CTR(counter)).encryptor().update(bytes(4 * (8 + count)))
    expected = np.delete(np.frombuffer(stream, np.uint32), range(head, 8))  # the values begin at a new block
    words, total = np.zeros(head + count, np.uint32), np.zeros(head + count, np.uint32)
    add_masks(words, head, [(key + counter, 1)], threads)
    add_upload(total, head, words)
    assert (total == expected).all()
    add_masks(total, head, [(key + counter, -1)])
    assert not total.any()
