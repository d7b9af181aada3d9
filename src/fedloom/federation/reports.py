"""What each site last said of the job on offer. The coordinator's log and audit get every change."""

import logging
import math
import threading
import time
from collections.abc import Sequence
from typing import Literal, NamedTuple

from fedloom.federation.coordinator_folder import Membership
from fedloom.federation.jobs import State
from fedloom.system.text import one_line

_REMIND_SECONDS = 60.0
_WHY_MISSING = {"absent": "it has not called", "pending": "it has yet to approve the job", "refused": "it refuses"}

log = logging.getLogger("fedloom")


class SiteReport(NamedTuple):
    #: Beside a job's own states, a site that has not called is `absent`, and one that can run no job is `unable`.
    state: State | Literal["absent", "unable"] = "absent"
    reason: str = ""


class SiteReports:
    def __init__(self, federation: Membership, job: str) -> None:
        self._federation = federation
        self._job = job
        #: The federation's list of sites, as of the last `read_members`.
        self.members = federation.members()
        self._lock = threading.Lock()
        self._reports: dict[str, SiteReport] = {}
        self._seen_at: dict[str, float] = {}
        self._reminded_of: Sequence[str] = ()
        self._reminded_at = -math.inf

    def read_members(self) -> None:
        self.members = self._federation.members()

    def of(self, site: str) -> SiteReport:
        return self._reports.get(site, SiteReport())

    def of_members(self) -> dict[str, SiteReport]:
        return {site: self.of(site) for site, member in self.members.items() if not member.removed}

    def note_seen(self, site: str) -> None:
        self._seen_at[site] = time.monotonic()

    def seconds_of_silence(self, site: str) -> float:
        return time.monotonic() - self._seen_at.get(site, -math.inf)

    def note(self, site: str, report: SiteReport, result: str = "") -> None:
        """`result` is the hash of the model that a site which is `done` has got."""
        with self._lock:
            before = self.of(site)
            self._reports[site] = report
        has_new_state = report.state != before.state
        has_new_reason = report.reason not in ("", before.reason)
        if not (has_new_state or has_new_reason):
            return
        audit = self._federation.audit.about(job=self._job, site=site)
        reason = one_line(report.reason)
        match report.state:
            case "pending" if reason:
                log.info("the site %s has yet to approve the job %s: %s", site, self._job, reason)
                audit.note("held", reason=report.reason)
            case "pending":
                log.info("the site %s has yet to approve the job %s", site, self._job)
                audit.note("offered")
            case "refused":
                log.warning("the site %s refuses the job: %s", site, reason)
                audit.note("refused", reason=report.reason)
            case "done":
                audit.note("model", sha256=result)
            case "approved" | "unable":
                if report.state == "approved" and has_new_state:
                    log.info("the site %s has approved the job %s", site, self._job)
                    audit.note("approved")
                if reason:
                    log.warning("the site %s cannot run the job: %s", site, reason)
                    audit.note("error", reason=report.reason)

    def why_missing(self, site: str) -> str:
        """Why a member has not joined."""
        member = self.members.get(site)
        if member is not None and member.state == "expired":
            return "its certificate has expired"
        report = self.of(site)
        return one_line(report.reason) or _WHY_MISSING.get(report.state, "it has approved the job, but not joined")

    def remind(self, missing: Sequence[str], advice: str = "") -> None:
        """Say for whom the command waits: when that changes, and then once a minute."""
        if missing == self._reminded_of and time.monotonic() - self._reminded_at < _REMIND_SECONDS:
            return
        self._reminded_of = missing
        self._reminded_at = time.monotonic()
        listed = "; ".join(f"{site} ({self.why_missing(site):.200})" for site in missing)
        log.info("waiting for %s.%s", listed, advice)

    def status(self) -> dict[str, object]:
        """The federation's part of `fedloom status`."""
        reports = self.of_members()
        return {
            "job": self._job,
            "sites": {site: {"state": state, "reason": one_line(reason)} for site, (state, reason) in reports.items()},
            "yet_to_approve": [site for site, report in reports.items() if report.state in ("absent", "pending")],
        }
