"""What a site's data officer sees and decides, as data. `fedloom site` prints it, and `fedloom ui` shows it.

Titles, reasons, keys and files are other people's text, and are not escaped here.
"""

import json
import mmap
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from fedloom.errors import InputError
from fedloom.federation import disclosure, tuning
from fedloom.federation.difference import Difference, from_last_approved
from fedloom.federation.disclosure import BudgetRow, OfferSection
from fedloom.federation.jobs import OfferRow, SiteJob, newest_first
from fedloom.federation.shown_settings import without_defaults
from fedloom.federation.site import SiteFolder

#: The events of the audit that tell of something which has left the site.
LEAVING = ("release", "upload")


class OfferView(NamedTuple):
    """Of an offer that is malformed, there is only the row and `blocked`."""

    row: OfferRow
    #: Why nobody can approve it as things are, if that is so.
    blocked: str
    #: What the master will see, in one sentence.
    headline: str = ""
    sections: Sequence[OfferSection] = ()
    #: As YAML, apart from those that have their default.
    settings: str = ""
    files: dict[str, str] = {}  # noqa: RUF012
    difference: Difference | None = None
    #: The keys that `approve` can allow, each with all below it.
    allowable: Sequence[str] = ()


def is_site(folder: Path) -> bool:
    return (folder / "site.key").is_file()


class Desk:
    def __init__(self, folder: Path) -> None:
        self.site = SiteFolder(folder)
        self.name = self.site.name

    def offers(self, limit: int | None = 50, before: str | None = None, state: str | None = None) -> list[OfferRow]:
        """The newest first. `before` is the id of the last row of the previous page."""
        ids = newest_first(self.site)
        if before is not None:
            ids = ids[ids.index(before) + 1 :] if before in ids else []
        return list(islice(self._rows(ids, state), limit))

    def _rows(self, ids: list[str], state: str | None) -> Iterator[OfferRow]:
        settings = self.site.settings()
        for id in ids:
            with suppress(InputError, FileNotFoundError):  # a served site has forgotten the offer meanwhile
                job = SiteJob(self.site, id)
                if state == "pending" and job.cannot_be_pending():
                    continue
                row = job.row(settings)
                if state in (None, row.state):
                    yield row

    def offer(self, id: str) -> OfferView:
        job = SiteJob(self.site, id)
        job.note_shown()
        settings = self.site.settings()
        row = job.row(settings)
        blocked = job.why_forbidden(settings)
        try:
            offer = job.offer()
        except InputError:
            return OfferView(row, blocked)
        return OfferView(
            row,
            blocked,
            headline=disclosure.headline(job),
            sections=disclosure.sections(job, settings),
            settings=without_defaults(offer),
            files=dict(offer.files),
            difference=from_last_approved(job),
            allowable=tuning.allowable(offer),
        )

    def approve(self, id: str, allow: Sequence[str] = (), expires: datetime | None = None) -> OfferRow:
        """`decisions.parse_expiry` reads an expiry as people write it."""
        job = SiteJob(self.site, id)
        job.approve(allow, expires)
        return job.row(self.site.settings())

    def refuse(self, id: str, reason: str = "") -> OfferRow:
        """The master hears the reason."""
        job = SiteJob(self.site, id)
        job.refuse(reason)
        return job.row(self.site.settings())

    def budgets(self) -> list[BudgetRow]:
        settings = self.site.settings()
        return disclosure.budgets(self.site, settings, list(settings.data))

    def audit(
        self, limit: int = 100, before: int | None = None, events: Collection[str] | None = None
    ) -> tuple[list[dict[str, Any]], int | None]:
        """Lines of the audit, the newest first, and the `before` of the next page if there is one."""
        lines = list(islice(_backwards(self.site.folder / "audit.jsonl", before, events), limit + 1))
        return [line for _, line in lines[:limit]], lines[limit][0] if len(lines) > limit else None


def _backwards(path: Path, before: int | None, events: Collection[str] | None) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each whole line, with the offset of its end."""
    if not (path.exists() and path.stat().st_size):
        return
    mentions = [json.dumps({"event": event})[1:-1].encode() for event in events or ()]
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        end = len(content) if before is None else min(before, len(content))
        while end > 0:
            start = content.rfind(b"\n", 0, end - 1) + 1
            text = content[start:end]
            if events is None or any(mention in text for mention in mentions):
                with suppress(ValueError):  # a crash has cut it short
                    yield end, json.loads(text)
            end = start
