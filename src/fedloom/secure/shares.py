"""A site's shares of the other sites' secrets, in one attempt under `round.min_sites`.

Each site has two secrets: the seed of its own mask, and the key of the masks that it shares with the others. With both,
the master could unmask that site's upload alone.
"""

from collections.abc import Collection, Sequence

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from fedloom.secure.pairs import Pairs, agree
from fedloom.secure.shamir import SHARE_BYTES, split

_NONCE = bytes(12)  # each key seals one message


class Shares:
    def __init__(self, pairs: Pairs, place: int, sealing: X25519PrivateKey) -> None:
        """`sealing` is not the key of the site's masks, which the master gets if the site is lost.

        Raises ValueError if a member has no sealing key, or a copy of another's.
        """
        self._pairs = pairs
        self._place = place
        self._agreed = [agree(sealing, key.sealing or "") for key in pairs.keys]
        if len(set(self._agreed)) < len(self._agreed):
            raise ValueError("two sealing keys are the same")
        self._held: list[bytes] = []

    def _cipher(self, other: int, sender: int, receiver: int) -> AESGCM:
        return AESGCM(self._pairs.sealing_key(self._agreed[other], sender, receiver))

    def deal(self, seed: bytes, key: X25519PrivateKey, needed: int) -> list[str]:
        """For each member, its shares of this site's two secrets, which only that member can read."""
        count = len(self._agreed)
        both = zip(split(seed, needed, count), split(key.private_bytes_raw(), needed, count), strict=True)
        return [
            self._cipher(other, self._place, other).encrypt(_NONCE, of_seed + of_key, None).hex()
            for other, (of_seed, of_key) in enumerate(both)
        ]

    def take(self, sealed: Sequence[str]) -> None:
        """What each member has dealt to this site. Raises ValueError unless all of it is there and genuine."""
        if len(sealed) != len(self._agreed):
            raise ValueError("a member's shares are missing")
        try:
            self._held = [
                self._cipher(other, other, self._place).decrypt(_NONCE, bytes.fromhex(text), None)
                for other, text in enumerate(sealed)
            ]
        except InvalidTag:
            raise ValueError("a member's shares are forged") from None

    def choose(self, survivors: Collection[int]) -> list[str]:
        """For each member: the share of its seed if it is a survivor, or else that of its key. The other is dropped."""
        held = self._held
        self._held = []
        return [
            (both[:SHARE_BYTES] if place in survivors else both[SHARE_BYTES:]).hex() for place, both in enumerate(held)
        ]
