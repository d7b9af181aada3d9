"""What two sites of a sum derive from their keys. The master does the same with the key of a site that is lost."""

from collections.abc import Iterable, Sequence

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedloom.secure.masks import digest
from fedloom.secure.messages import SignedKey, Terms

LABEL = b"fedloom secure sum 1"
#: The seed of a mask, and whether the mask is added (1) or subtracted (-1).
Mask = tuple[bytes, int]


def derive(secret: bytes, info: Iterable[bytes]) -> bytes:
    return HKDF(hashes.SHA256(), 32, None, digest([LABEL, *info])).derive(secret)


def agree(private: X25519PrivateKey, public: str) -> bytes:
    return private.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(public)))


class Pairs:
    """The members of one attempt with their keys. Each is known by its place in the terms."""

    def __init__(self, attempt: str, terms: Terms, keys: Sequence[SignedKey]) -> None:
        self.keys = keys
        self._identities = [member.identity.encode() for member in terms.members]
        #: All that is derived depends on it, so that it is of no use with other terms or other keys.
        self.digest = digest([attempt.encode(), terms.pack(), *(key.public for key in keys)])

    def mask(self, private: X25519PrivateKey, own: int, other: int) -> Mask:
        """The mask that two members share, with its sign at the one whose key is `private`."""
        identities = (self._identities[place] for place in sorted((own, other)))
        seed = derive(agree(private, self.keys[other].key), [b"mask", self.digest, *identities])
        return seed, 1 if own < other else -1

    def sealing_key(self, agreed: bytes, sender: int, receiver: int) -> bytes:
        return derive(agreed, [b"shares", self.digest, self._identities[sender], self._identities[receiver]])
