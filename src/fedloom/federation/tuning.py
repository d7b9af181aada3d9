"""Which other offers an approval covers: those that differ only in their labels, and in the keys that it allows.

A key can be allowed only if it is listed here, so one that a later release adds is pinned.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fedloom.config.protections import Protections
from fedloom.errors import InputError
from fedloom.federation.offer import Offer, binding
from fedloom.system.text import is_under

PURPOSE = "about.purpose"
#: With all below them.
_TUNING = (
    "client.optimizer",
    "client.schedule",
    "client.clip",
    "server.optimizer",
    "server.schedule",
    "seed",
    "rounds",
)
#: Under noise, these decide what a round costs, and so are among the terms of its privacy.
_STEPS = ("client.batch_size", "client.accumulate", "client.epochs", "client.steps")
_ABSENT = object()


def _by_key(section: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Unlike `flatten` it loses nothing. Otherwise a key "a.b" could hide a change of `a: {b: ...}`."""
    values: dict[str, Any] = {}
    for key, value in section.items():
        dotted = prefix + (key if re.fullmatch(r"\w+", key) else json.dumps(key, ensure_ascii=False))
        if isinstance(value, dict) and value:
            values |= _by_key(value, f"{dotted}.")
        else:
            values[dotted] = value
    return values


def values_of(offer: Offer) -> dict[str, Any]:
    """All that an approval is for, by dotted key, apart from the files. Labels are left out."""
    beside = {"members": sorted(offer.members.items()), "requires": offer.requires, PURPOSE: offer.purpose}
    return _by_key(binding(offer.job.plain())) | beside | {"statistics": offer.stats}


def changed_keys(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    """The spelling counts, since 1 is one client and 1.0 is everyone."""
    return [key for key in before | after if repr(before.get(key, _ABSENT)) != repr(after.get(key, _ABSENT))]


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def allowable(offer: Offer) -> list[str]:
    """The keys that an approval of this offer may leave open."""
    if offer.stats or not offer.job.rounds:
        return [PURPOSE]
    protections = Protections.of(offer.job)
    steps = () if protections.noise_at_site or protections.noise_in_shares else _STEPS
    numbers = [f"algorithm.{key}" for key, value in offer.job.algorithm.options.items() if _is_number(value)]
    return [*_TUNING, *steps, *numbers, PURPOSE]


def check_allowed(offer: Offer, keys: Iterable[str]) -> None:
    possible = allowable(offer)
    for key in keys:
        if not (is_under(key, possible) and all(key.split("."))):
            raise InputError(
                f"{key!r:.80} cannot be allowed, since only tuning keys can: never the data, the code, the privacy or "
                f"the members. For this job, choose among {', '.join(possible)}."
            )


def unset(offer: Offer, keys: Iterable[str]) -> list[str]:
    """Those that the job lacks. Each is a typo, or an optimizer's argument that has its default."""
    present = values_of(offer)
    return [key for key in keys if not any(is_under(other, [key]) for other in present)]


def digest_without(offer: Offer, allowed: Sequence[str]) -> str:
    """Offers that differ only in these keys and in their labels have the same. It validates nothing, so it is quick."""
    sections = tuple(f"{key}." for key in allowed)
    values = _by_key(offer.settings) | {PURPOSE: offer.purpose}
    pinned = {key: value for key, value in values.items() if not f"{key}.".startswith(sections)}
    parts = [pinned, offer.files, offer.members, offer.requires, offer.stats]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def covers(approved: Offer, allowed: Sequence[str], other: Offer, min_examples: int) -> bool:
    """Even an allowed key may not ask for more rounds, or make a step smaller than both it was and `min_examples`."""
    if approved.files != other.files:
        return False
    before = values_of(approved)
    after = values_of(other)
    possible = allowable(approved)
    for key in changed_keys(before, after):
        if not (is_under(key, allowed) and is_under(key, possible)):
            return False
        if key.startswith("algorithm.") and not _is_number(after.get(key)):
            return False
    return other.job.rounds <= approved.job.rounds and _step(other) >= min(_step(approved), min_examples)


def _step(offer: Offer) -> int:
    return offer.job.client.batch_size * offer.job.client.accumulate
