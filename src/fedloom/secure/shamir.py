"""Secret sharing (Shamir 1979). Enough shares give a secret back, and fewer tell nothing of it."""

import math
import secrets
from collections.abc import Mapping, Sequence

SECRET_BYTES = 32
SHARE_BYTES = 33
#: The first prime that is larger than any secret.
PRIME = 2**256 + 297


def split(secret: bytes, needed: int, holders: int) -> list[bytes]:
    """A share for each holder: the value at its place + 1 of a random polynomial whose value at 0 is the secret."""
    coefficients = [secrets.randbelow(PRIME) for _ in range(needed - 1)] + [int.from_bytes(secret)]
    shares = []
    for x in range(1, holders + 1):
        value = 0
        for coefficient in coefficients:
            value = (value * x + coefficient) % PRIME
        shares.append(value.to_bytes(SHARE_BYTES))
    return shares


def combine(shares: Mapping[int, Sequence[bytes]]) -> list[bytes]:
    """Several secrets at once. `shares` has, by a holder's place, its share of each. Wrong ones give a wrong secret."""
    weights = []
    for place in shares:
        others = [other for other in shares if other != place]
        above = math.prod(other + 1 for other in others)
        below = math.prod(other - place for other in others)
        weights.append(above * pow(below, -1, PRIME) % PRIME)
    found = []
    for of_one_secret in zip(*shares.values(), strict=True):
        value = sum(weight * int.from_bytes(share) for weight, share in zip(weights, of_one_secret, strict=True))
        found.append((value % PRIME).to_bytes(SHARE_BYTES)[-SECRET_BYTES:])
    return found
