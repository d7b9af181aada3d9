"""The master's half of a secure sum: it gathers keys, adds up masked uploads, and takes the sites' own masks off.

It does no I/O. Whoever drives it sends each step to all members, and hands it their answers in the members' order.
"""

import secrets
from collections.abc import Sequence

import numpy as np

from fedloom.errors import FedloomError
from fedloom.secure.figures import Unmasked
from fedloom.secure.masks import add_masks, add_upload
from fedloom.secure.messages import SITES, Answer, SignedKey, Step, Terms
from fedloom.secure.pairs import Mask
from fedloom.secure.threads import threads_for

#: After so many attempts at one sum, something other than chance is losing the sites.
MAX_ATTEMPTS = 20


class InputLost(Exception):
    """A site has lost its input or its key, so all must do their work again."""


def take_masks_off(terms: Terms, total: np.ndarray, masks: Sequence[Mask], sites: int) -> Unmasked:
    """`total` has the uploads of so many sites, and `masks` cancel what is left of their masks."""
    add_masks(total, terms.head, masks, threads_for(terms.values))
    unmasked = Unmasked(terms, total)
    if unmasked.wholes(SITES) != [sites]:
        raise FedloomError(
            f"the masks of the {terms.purpose} sum in round {terms.round} do not cancel, so a site does not follow "
            "the protocol. Check that all sites run the same fedloom."
        )
    return unmasked


class SecAggServer:
    """One attempt at one sum, in three steps. Nothing is given away before the third goes out."""

    def __init__(self, terms: Terms) -> None:
        self._terms = terms
        self._attempt = secrets.token_hex(16)
        self._steps_sent = 0
        self._keys: list[SignedKey] = []
        self._uploads = 0
        self._seeds: list[bytes] = []
        #: The length of an upload.
        self.words = terms.head + terms.values
        self._total = np.zeros(self.words, np.uint32)

    def next_step(self) -> Step:
        """Asks for the members' keys, then for their uploads, and last for the seeds of their own masks."""
        self._steps_sent += 1
        if self._steps_sent == 1:
            return Step(attempt=self._attempt, terms=self._terms)
        if self._steps_sent == 2:
            self._need_all(len(self._keys))
            return Step(attempt=self._attempt, keys=self._keys)
        self._need_all(self._uploads)
        return Step(attempt=self._attempt)

    def receive(self, answer: Answer, upload: np.ndarray | None = None) -> None:
        """The next member's answer to the latest step. An upload need only be valid during the call."""
        if self._steps_sent == 1 and answer.key:
            self._keys.append(answer.key)
        elif self._steps_sent == 2 and upload is not None:
            add_upload(self._total, self._terms.head, upload)
            self._uploads += 1
        elif self._steps_sent == 3 and answer.seed:
            self._seeds.append(bytes.fromhex(answer.seed))

    def unmask(self) -> Unmasked:
        self._need_all(len(self._seeds))
        return take_masks_off(self._terms, self._total, [(seed, -1) for seed in self._seeds], len(self._seeds))

    def _need_all(self, count: int) -> None:
        if count < len(self._terms.members):
            raise InputLost
