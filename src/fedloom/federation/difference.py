"""How an offer differs from the last job that a person at the site has approved."""

import difflib
import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from fedloom.errors import InputError
from fedloom.federation import tuning
from fedloom.federation.jobs import SiteJob, newest_first
from fedloom.federation.offer import Offer

#: So many of the last approvals are searched for one of the same task.
_SEARCHED = 50
#: Comparing lines can take quadratic time, so longer files are not compared.
_MAX_LINES = 3000


class KeyChange(NamedTuple):
    key: str
    #: As JSON, or "(none)".
    before: str
    after: str


class Difference(NamedTuple):
    #: The id and the title of the approved job.
    base: str
    title: str
    keys: list[KeyChange]
    #: For each file that is new, gone or changed, a unified diff.
    files: dict[str, str]


def lines_of(text: str) -> list[str]:
    """Python also ends a line at a carriage return."""
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n").split("\n")


def from_last_approved(job: SiteJob) -> Difference | None:
    """It prefers a job with the same task and data, since several studies may take turns."""
    offer = job.offer()
    earlier = list(islice(_approved_offers(job), _SEARCHED))
    if not earlier:
        return None
    base = next((other for other in earlier if _subject(other) == _subject(offer)), earlier[0])
    before = _values(base)
    after = _values(offer)
    keys = [KeyChange(key, _shown(before, key), _shown(after, key)) for key in tuning.changed_keys(before, after)]
    names = sorted(name for name in base.files | offer.files if base.files.get(name) != offer.files.get(name))
    files = {name: _compare(base.files.get(name), offer.files.get(name)) for name in names}
    return Difference(base.id, base.title, [change for change in keys if change.before != change.after], files)


def _approved_offers(job: SiteJob) -> Iterator[Offer]:
    for id in newest_first(job.site, "decision"):
        with suppress(InputError):  # its files are damaged
            other = SiteJob(job.site, id)
            if id != job.id and other.decision().verdict == "approved":
                yield other.offer()


def _subject(offer: Offer) -> tuple[str, Any]:
    return offer.job.task.name, offer.job.task.options.get("data")


def _values(offer: Offer) -> dict[str, Any]:
    return {"about.title": offer.title, "submitter": offer.submitter} | tuning.values_of(offer)


def _shown(values: dict[str, Any], key: str) -> str:
    return "(none)" if values.get(key) in (None, "") else json.dumps(values[key], ensure_ascii=False)


def _compare(before: str | None, after: str | None) -> str:
    if before is None:
        return "The file is new."
    if after is None:
        return "The file is gone."
    old = lines_of(before)
    new = lines_of(after)
    if max(len(old), len(new)) > _MAX_LINES:
        return f"The file has changed, and has over {_MAX_LINES:,} lines. Read all of it."
    without_heading = list(difflib.unified_diff(old, new, lineterm=""))[2:]
    return "\n".join(without_heading) or "Only the ends of its lines have changed."
