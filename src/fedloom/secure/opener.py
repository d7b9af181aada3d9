"""The master's half of a secure sum: it gathers keys, adds up masked uploads, and takes the sites' own masks off."""

import secrets
from collections.abc import Callable

import numpy as np

from fedloom.errors import FedloomError
from fedloom.secure.figures import Opened
from fedloom.secure.masks import add_masks, add_upload
from fedloom.secure.messages import SITES, Answer, Step, Terms

#: After so many attempts at one sum, something other than chance is losing the sites.
MAX_ATTEMPTS = 20

#: Sends a step to every member, and has each answer taken in the members' order. An upload is valid during that call.
Ask = Callable[[Step, Callable[[Answer, np.ndarray | None], None]], None]


class Forgotten(Exception):
    """A site has lost its input or its key, so all must do their work again."""


def open_sum(terms: Terms, ask: Ask, before_opening: Callable[[], None] = lambda: None) -> Opened:
    """One attempt. Nothing is given away before `before_opening` has returned."""
    attempt, answers = secrets.token_hex(16), list[Answer]()
    ask(Step(attempt=attempt, terms=terms), lambda answer, _: answers.append(answer))
    if len(keys := [answer.key for answer in answers if answer.key]) < len(terms.members):
        raise Forgotten

    total = np.zeros(terms.head + terms.values, np.uint32)

    def add(_: Answer, upload: np.ndarray | None) -> None:
        if upload is None:
            raise Forgotten
        add_upload(total, terms.head, upload)

    ask(Step(attempt=attempt, keys=keys), add)

    before_opening()
    answers.clear()
    ask(Step(attempt=attempt), lambda answer, _: answers.append(answer))
    if len(seeds := [(bytes.fromhex(answer.seed), -1) for answer in answers if answer.seed]) < len(terms.members):
        raise Forgotten
    add_masks(total, terms.head, seeds)
    if (opened := Opened(terms, total)).wholes(SITES) != [len(terms.members)]:
        raise FedloomError(
            f"the masks of the {terms.purpose} sum in round {terms.round} do not cancel, so a site does not follow "
            "the protocol. Check that all sites run the same fedloom."
        )
    return opened
