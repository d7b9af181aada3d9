"""What the coordinator knows of a site from its polls."""

import math
import time
from dataclasses import dataclass, field
from datetime import datetime

from fedloom.federation import calls, identity
from fedloom.federation.calls import Poll, Software
from fedloom.federation.reports import SiteReport
from fedloom.federation.user_calls import SiteRow

#: A site polls again as soon as it has its answer. After so long without a poll, it is away.
_AWAY_SECONDS = 10.0
_TOO_OLD = "its fedloom is too old to take runs from `fedloom federation serve`. Upgrade the site."


@dataclass
class Presence:
    name: str
    last_seen: datetime | None = None
    version: str = ""
    runs_at_once: int = 1
    #: Why it can run no job at all.
    trouble: str = ""
    #: What it has last said of each job, by the job's id.
    jobs: dict[str, SiteReport] = field(default_factory=dict)
    #: Counts its polls. One that waits for news gives way to the next.
    polls: int = 0
    _seen_at: float = -math.inf

    @classmethod
    def of(cls, row: SiteRow) -> "Presence":
        return cls(row.name, row.last_seen, row.version, row.runs_at_once)

    @property
    def online(self) -> bool:
        return time.monotonic() - self._seen_at < _AWAY_SECONDS

    def note_seen(self) -> None:
        self.last_seen = identity.now()
        self._seen_at = time.monotonic()

    def note_poll(self, poll: Poll) -> bool:
        """True if it has news."""
        before = (self.online, self.runs_at_once, self.trouble, self.jobs)
        self.note_seen()
        self.polls += 1
        self.version = poll.version.release
        self.runs_at_once = poll.runs_at_once
        self.trouble = calls.mismatch(self.name, poll.version, Software()) or poll.trouble
        if poll.jobs is None:
            self.trouble = _TOO_OLD
        self.jobs = {said.job: _report(said) for said in poll.jobs or ()}
        return before != (True, self.runs_at_once, self.trouble, self.jobs)

    def report_on(self, job: str) -> SiteReport:
        if not self.online:
            return SiteReport("absent")
        if self.trouble:
            return SiteReport("unable", self.trouble)
        return self.jobs.get(job, SiteReport("absent", "it has yet to read the offer"))

    def row(self, state: str, busy: int) -> SiteRow:
        return SiteRow(
            name=self.name,
            state=state,
            online=self.online,
            last_seen=self.last_seen,
            version=self.version,
            busy=busy,
            runs_at_once=self.runs_at_once,
            trouble=self.trouble,
        )


def _report(said: calls.JobPoll) -> SiteReport:
    """A site that is `done` with an earlier run of a job would take the next."""
    return SiteReport("approved" if said.state == "done" else said.state, said.reason)
