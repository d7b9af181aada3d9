"""The master's half of a secure sum under `round.min_sites`, which goes on while that many sites are left.

It does no I/O. Members are known by their places in the terms. Whoever drives it sends each its step, and hands in the
answers that come. `ThresholdServer` takes the four steps in which nothing is given away, and `Unmasking` the last.
"""

import secrets

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from pydantic import BaseModel

from fedloom.secure.figures import Unmasked
from fedloom.secure.masks import add_upload
from fedloom.secure.messages import Answer, SignedKey, Step, Terms
from fedloom.secure.pairs import Pairs
from fedloom.secure.server import take_masks_off
from fedloom.secure.shamir import combine


class Unmasking(BaseModel):
    """A sum whose sites are settled. With its masked total, this is all that a later master needs to finish it."""

    attempt: str
    keys: list[SignedKey]
    #: The members whose uploads are in the total.
    survivors: list[int]
    #: By member, its signature of the survivors. Just these members can give shares.
    confirmations: dict[int, str]
    #: By member, its shares of the survivors' seeds and of the others' keys.
    shares: dict[int, list[str]] = {}

    def step(self) -> Step:
        return Step(attempt=self.attempt, confirmations=self.confirmations)

    def receive(self, place: int, answer: Answer) -> None:
        if answer.shares and len(answer.shares) == len(self.keys):
            self.shares[place] = answer.shares

    def lacking(self, terms: Terms) -> int:
        """How many more members must give their shares."""
        return max(terms.fewest - len(self.shares), 0)

    def unmask(self, terms: Terms, total: np.ndarray) -> Unmasked:
        """`total` loses the survivors' own masks, and those that they share with the others."""
        holders = sorted(self.shares)[: terms.fewest]
        found = combine({place: list(map(bytes.fromhex, self.shares[place])) for place in holders})
        pairs = Pairs(self.attempt, terms, self.keys)
        masks = [(found[place], -1) for place in self.survivors]
        for lost in set(range(len(self.keys))).difference(self.survivors):
            key = X25519PrivateKey.from_private_bytes(found[lost])
            masks += [pairs.mask(key, lost, survivor) for survivor in self.survivors]
        return take_masks_off(terms, total, masks, len(self.survivors))


class ThresholdServer:
    """One attempt at one sum. A site that is lost in the first two steps ends it, since they cost next to nothing."""

    def __init__(self, terms: Terms) -> None:
        self._terms = terms
        self._attempt = secrets.token_hex(16)
        self._steps_sent = 0
        self._keys: dict[int, SignedKey] = {}
        self._sealed: dict[int, list[str]] = {}
        self._survivors: list[int] = []
        self._confirmations: dict[int, str] = {}
        #: The members that have answered the latest step.
        self.answered = set(range(len(terms.members)))
        #: The length of an upload, and the sum of those that have come.
        self.words = terms.head + terms.values
        self.total = np.zeros(self.words, np.uint32)

    @property
    def goes_on(self) -> bool:
        """Whether enough members have answered the latest step."""
        needed = len(self._terms.members) if self._steps_sent <= 2 else self._terms.fewest
        return len(self.answered) >= needed

    def next_steps(self) -> dict[int, Step]:
        """Asks for keys, for sealed shares, for uploads, and last for signatures of the list of survivors."""
        assert self.goes_on
        places = sorted(self.answered)
        self.answered = set()
        self._steps_sent += 1
        if self._steps_sent == 1:
            return dict.fromkeys(places, Step(attempt=self._attempt, terms=self._terms))
        if self._steps_sent == 2:
            return dict.fromkeys(places, Step(attempt=self._attempt, peers=[self._keys[place] for place in places]))
        if self._steps_sent == 3:
            dealt = {place: [self._sealed[dealer][place] for dealer in places] for place in places}
            return {place: Step(attempt=self._attempt, sealed=sealed) for place, sealed in dealt.items()}
        self._survivors = places
        return dict.fromkeys(places, Step(attempt=self._attempt, survivors=places))

    def receive(self, place: int, answer: Answer, upload: np.ndarray | None = None) -> None:
        """A member's answer to the latest step. An upload need only be valid during the call."""
        if self._steps_sent == 1 and answer.key:
            self._keys[place] = answer.key
        elif self._steps_sent == 2 and answer.sealed and len(answer.sealed) == len(self._terms.members):
            self._sealed[place] = answer.sealed
        elif self._steps_sent == 3 and upload is not None:
            add_upload(self.total, self._terms.head, upload)
        elif self._steps_sent == 4 and answer.confirmation:
            self._confirmations[place] = answer.confirmation
        else:
            return
        self.answered.add(place)

    def unmasking(self) -> Unmasking:
        assert self._steps_sent == 4 and self.goes_on
        keys = [key for _, key in sorted(self._keys.items())]
        return Unmasking(attempt=self._attempt, keys=keys, survivors=self._survivors, confirmations=self._confirmations)
