"""Paying for a release of sums with noise, such as figures on held-out data or a site's statistics."""

import itertools
import json
from collections.abc import Callable

from fedloom.dpsgd.ledger import Release
from fedloom.errors import UnskippableError
from fedloom.model.noise import digest, key_for, pieces_of
from fedloom.model.tensors import Tensors
from fedloom.worker.budget import Budget, mark_of, reserve


class Overdrawn(Exception):
    def __init__(self, reason: UnskippableError) -> None:
        self.reason = reason


def pay_for(budget: Budget, wanted: Release, request: str, measure: Callable[[], Tensors]) -> tuple[Tensors, bytes]:
    """The exact sums, and the key of their noise. `request` has all that decides the sums, so that a replay is free.

    The release is paid for first, so that a failure tells nothing for free.
    """
    ledger = budget.ledger
    wanted = budget.label(wanted)
    request_key = ledger.key("sums", json.dumps([request, wanted.terms, wanted.steps, wanted.round, wanted.client]))
    for attempt in itertools.count():
        with ledger.held():
            release, reason = reserve(budget, wanted._replace(mark=mark_of(request_key, attempt)))
        if reason:
            raise Overdrawn(reason)
        sums = measure()
        output = key_for(request_key, "output", digest(pieces_of(sums))).hex()[:32]
        with ledger.held():
            # Other sums under the same noise would give away their difference.
            if ledger.releases[release.mark].output in ("", output):
                ledger.record(release._replace(output=output))
                break
    return sums, key_for(request_key, "attempt", attempt)
