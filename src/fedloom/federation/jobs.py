"""The offers that a site has had, what it has decided on each, and what each has left behind.

A job's folder `jobs/ID` has `offer.json`, and may have a person's `decision`, a refusal that only the data showed
(`breach.json`), the last failure (`trouble`), and a mark that a person has read the offer (`shown`). Under an
approval it counts the sums that the master has had (`sums.jsonl`), also for the other jobs that the approval covers.
"""

import hashlib
import os
import secrets
import shutil
from collections.abc import Collection, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from fedloom.errors import InputError
from fedloom.federation import (
    data_policies,
    decisions,
    folders,
    identity,
    members,
    packages,
    persons,
    policy,
    runs,
    steps,
    tuning,
)
from fedloom.federation.allowance import Allowance
from fedloom.federation.decisions import Decision
from fedloom.federation.intake import FOLDER as ROWS
from fedloom.federation.offer import ID, Offer, id_of
from fedloom.federation.policy import SiteSettings
from fedloom.federation.project_files import MAX_BYTES
from fedloom.federation.site import SiteFolder
from fedloom.secure.record import Openings
from fedloom.system.files import read_sealed, write_file, write_sealed, writing

State = Literal["pending", "approved", "refused", "done"]
#: Past this many, the oldest offers on which nobody has decided are forgotten, so that a master cannot fill the disk.
MAX_UNDECIDED = 100
#: The file that says how many offers the site had got in the day before this one.
_EARLIER = "earlier-offers"


class JobStatus(NamedTuple):
    state: State
    #: Why the job is refused, why it waits under `approve: builtin`, or how it last failed. The master hears it.
    reason: str = ""


class OfferRow(NamedTuple):
    id: str
    state: State
    reason: str
    offered: datetime
    #: None if the offer is malformed.
    task: str | None = None
    algorithm: str | None = None
    data: Sequence[str] = ()
    stats: bool = False
    title: str = ""
    purpose: str = ""
    submitter: str = ""
    #: Of the approval that holds for it. `covered_by` is the job that has this approval, if that is another.
    expires: datetime | None = None
    allowed: Sequence[str] = ()
    covered_by: str = ""

    def plain(self) -> dict[str, Any]:
        """As JSON data."""
        times = {key: value for key, value in self._asdict().items() if isinstance(value, datetime)}
        return self._asdict() | {key: value.isoformat(timespec="seconds") for key, value in times.items()}


#: A job's status takes its offer many times, and a served site asks for the status each second.
_read_offer = lru_cache(maxsize=64)(Offer.read)


class SiteJob:
    def __init__(self, site: SiteFolder, id: str) -> None:
        self.site = site
        self.id = id
        self.audit = site.audit.about(job=id)
        self._folder = site.folder / "jobs" / id
        self._offer = self._folder / "offer.json"
        self._decision = self._folder / "decision"
        self._refusal = self._folder / "breach.json"
        self._failure = self._folder / "trouble"
        self._earlier = self._folder / _EARLIER
        self._shown = self._folder / "shown"
        self._why_plain = self._folder / "why-plain"
        self._first_members = self._folder / "first-members.json"
        #: What the operator's hook has last heard of the job.
        self.told = self._folder / "told"
        #: Where an approved job's files are written.
        self.code = self._folder / "code"
        #: For data that is no table: the clients' sizes when the job last ran.
        self.sizes = site.folder / ROWS / f"sizes-{id}.json"
        self.runs = runs.Runs(site.folder, id)
        self.run = self.runs.last
        self.model = self.run / runs.MODEL
        self.stats = self.run / runs.STATS
        self._last_cover: tuple[SiteJob, Decision] | None = None
        self._allowances: dict[str, Allowance] = {}
        if not (ID.fullmatch(id) and self._offer.is_file()):
            raise InputError(f"the site has no job {id!r:.80}. `fedloom site jobs` lists them.")

    # The offer

    @classmethod
    def receive(cls, site: SiteFolder, content: bytes) -> "SiteJob":
        """Keep an offer, as text under its hash. None of its own file names is used before it is approved."""
        content = content[: MAX_BYTES + 1]
        id = id_of(content)
        folder = site.folder / "jobs" / id
        with suppress(FileNotFoundError):
            stored = (folder / "offer.json").read_bytes()
            if stored == content:
                return cls(site, id)
            if id_of(stored) == id:
                raise policy.PolicyRefusal(f"approval: the master offers other content under the id {id}")
        known = jobs_of(site)
        untouched = [job for job in known if job._is_untouched()]
        yesterday = datetime.now(UTC) - timedelta(days=1)
        earlier = sum(job.offered > yesterday for job in known)
        with writing(folder):
            for job in untouched[: 1 - MAX_UNDECIDED]:
                shutil.rmtree(job._folder)
            folder.mkdir(parents=True, exist_ok=True)
        site.audit.note("offered", job=id)
        write_file(folder / _EARLIER, [str(earlier).encode()])
        write_file(folder / "offer.json", [content])
        return cls(site, id)

    @property
    def is_kept(self) -> bool:
        """False once the site has forgotten the offer."""
        return self._offer.is_file()

    def _is_untouched(self) -> bool:
        return not (self._decision.exists() or self.run.exists() or self._shown.exists())

    @property
    def offered(self) -> datetime:
        return datetime.fromtimestamp(self._offer.stat().st_mtime, UTC)

    def _damaged(self, path: Path, cure: str = "Its operator must approve or refuse the job again.") -> InputError:
        """The master hears this error, so it has no absolute path."""
        return InputError(f"the site's file {path.relative_to(self.site.folder)} is damaged. {cure}")

    def offer(self) -> Offer:
        content = self._offer.read_bytes()
        if id_of(content) != self.id:
            raise self._damaged(self._offer, "The site fetches it anew when `fedloom site serve` is started again.")
        return _read_offer(content)

    def _offer_hash(self) -> str:
        return hashlib.sha256(self._offer.read_bytes()).hexdigest()

    def note_shown(self) -> None:
        """An offer that a person has read is never forgotten, so that no other can take its id before they decide."""
        with suppress(OSError):  # reading needs no right to write
            self._shown.touch()

    @property
    def why_plain(self) -> str:
        """Why the job has no secure sums, as a clause. It is the coordinator's word, and no part of the offer."""
        with suppress(OSError):
            if said := self._why_plain.read_text(errors="replace"):
                return f'the job has no secure sums (the coordinator says: "{said}")'
        return "the job has no secure sums"

    def note_why_plain(self, reason: str) -> None:
        if reason and f'"{reason}"' not in self.why_plain:
            write_file(self._why_plain, [reason.encode(errors="replace")])

    def own_settings(self, settings: SiteSettings | None = None) -> SiteSettings:
        """The site's settings, with the policy that holds for this job's data."""
        return data_policies.for_job(settings or self.site.settings(), self.offer().job, self.site.folder)

    # A person's decision

    def decision(self) -> Decision:
        """On this very offer. It is empty if there is none."""
        try:
            decision = Decision(**read_sealed(self._decision))
        except FileNotFoundError:
            return Decision()
        except folders.DAMAGE:
            raise self._damaged(self._decision) from None
        if decision.verdict == "approved" and decision.offer != self._offer_hash():
            self.offer()  # raises if that is the file which has changed
            raise InputError("approval: it was given for other content under this id")
        return decision

    def _ruling(self, settings: SiteSettings | None = None) -> tuple["SiteJob", Decision]:
        """The decision that holds for this job, with the job that has it: its own, or else the last that covers it."""
        own = self.decision()
        if own.verdict:
            return self, own
        with suppress(InputError):  # `why_forbidden` says so
            offer = self.offer()
            for id in decisions.decided_relatives(self.site.folder, offer):
                with suppress(InputError):  # a damaged decision covers nothing
                    other = SiteJob(self.site, id)
                    decision = other.decision()
                    minimum = self.own_settings(settings).policy.min_examples
                    is_in_force = decision.verdict and not decision.has_expired
                    if is_in_force and tuning.covers(other.offer(), decision.allowed, offer, minimum):
                        self._last_cover = other, decision
                        return other, decision
        return self, own

    def _paying(self) -> tuple["SiteJob", Decision]:
        """A job that loses its cover takes a moment to stop, and must not get counts of its own meanwhile."""
        holder, decision = self._ruling()
        return self._last_cover if self._last_cover and not decision.verdict else (holder, decision)

    @property
    def decided(self) -> bool:
        """Whether a person has decided, and not the policy."""
        return self._decision.exists() or bool(self._ruling()[1].verdict)

    @property
    def approval(self) -> str:
        """Names the approval that is in force. Each `approve()` gives a new name."""
        holder, decision = self._paying()
        return f"{holder.id}:{decision.mark}" if decision.mark else holder.id

    @property
    def holder(self) -> "SiteJob":
        """The job whose approval pays for this one."""
        return self if self._decision.exists() else self._paying()[0]

    @property
    def allowance(self) -> Allowance:
        holder = self.holder
        return self._allowances.setdefault(holder.id, Allowance(holder._folder / "sums.jsonl"))

    @cached_property
    def openings(self) -> Openings:
        return Openings(self.site.folder / "sums", self.id, self.site.fingerprint, paid_by=self.holder.id)

    def approve(self, allow: Sequence[str] = (), expires: datetime | None = None) -> None:
        if reason := self.why_forbidden(self.site.settings()):
            raise InputError(f"this job cannot be approved: {reason}")
        tuning.check_allowed(self.offer(), allow)
        if expires and expires.astimezone() <= identity.now():
            raise InputError(f"the approval would have expired on {expires:%F %R}. Give a later time.")
        members.accept(self.offer(), self.site)
        end = expires.astimezone(UTC).isoformat() if expires else ""
        self._decide("approved", allowed=sorted(set(allow)), expires=end)
        self.allowance.reset()
        self._first_members.unlink(missing_ok=True)
        if allowed_sum := self.openings.approve():
            self.audit.note("allowed", sum=allowed_sum)
        self._refusal.unlink(missing_ok=True)  # the data may have been mended

    def refuse(self, reason: str = "") -> None:
        if len(reason) > decisions.MAX_REASON:
            raise InputError(f"the reason has over {decisions.MAX_REASON} characters. Shorten it.")
        self._decide("refused", reason=" ".join(reason.encode(errors="replace").decode().split()))
        self._refusal.unlink(missing_ok=True)

    def _decide(self, verdict: str, **terms: Any) -> None:
        terms = {key: value for key, value in terms.items() if value}
        self.audit.note(verdict, by=decisions.user_name(), **terms)
        with suppress(InputError):  # a malformed offer can be refused too
            decisions.add_to_index(self.site.folder, self.offer(), terms.get("allowed", []))
        decision = Decision(verdict, self._offer_hash(), secrets.token_hex(8), **terms)
        write_sealed(self._decision, decision._asdict())

    # What running the job has shown

    def first_members(self, fingerprints: Collection[str]) -> set[str]:
        """For an offer that names no members: those of the approval's first secure sum, which may be these."""
        if (holder := self.holder) is not self:
            return holder.first_members(fingerprints)
        if not self._first_members.exists():
            write_sealed(self._first_members, {"members": sorted(fingerprints)})
        try:
            return set(read_sealed(self._first_members)["members"])
        except folders.DAMAGE:
            raise self._damaged(self._first_members) from None

    def record_refusal(self, refusal: policy.PolicyRefusal, settings: SiteSettings) -> None:
        """Keep a refusal that only the data shows. It holds until site.yaml changes, or the job is approved again."""
        record = {
            "reason": str(refusal),
            "hold": isinstance(refusal, policy.NeedsApproval),
            "under": settings.digest(),
        }
        if shared := self._shared_approval():
            record["approval"] = shared
        write_sealed(self._refusal, record)

    def _shared_approval(self) -> str:
        """Empty unless another job's approval covers this one."""
        return "" if self.holder is self else self.approval

    def _read_refusal(self, settings: SiteSettings) -> JobStatus | None:
        try:
            record = read_sealed(self._refusal)
            if record["under"] != settings.digest():
                return None
            if record.get("approval", "") != self._shared_approval():
                return None
            return JobStatus("pending" if record.get("hold") else "refused", str(record["reason"]))
        except FileNotFoundError:
            return None
        except folders.DAMAGE:
            raise self._damaged(self._refusal) from None

    def record_failure(self, words: str | None) -> None:
        """Keep why an approved job has failed, in words for the master. None says that it works again."""
        if words is None:
            self._failure.unlink(missing_ok=True)
        else:
            write_sealed(self._failure, {"words": words})

    @property
    def received(self) -> str:
        """The hash of the master's file from which `model` was made, or of `stats`. Empty if the site lacks it."""
        return self.runs.received

    def folder_for(self, run: str) -> Path:
        """Where a run of the job keeps its metrics. The last model stays in its place until this run has one."""
        return self.runs.folder_for(run)

    # Its status

    def status(self, settings: SiteSettings) -> JobStatus:
        """The status follows from site.yaml as that is now, so no approval outlasts a stricter policy."""
        return self._status(settings)[0]

    def _status(self, settings: SiteSettings) -> tuple[JobStatus, "SiteJob", Decision]:
        try:
            holder, decision = self._ruling(settings)
            refusal = self._read_refusal(settings)
        except InputError as error:
            return JobStatus("refused", str(error)), self, Decision()
        return self._status_under(settings, holder, decision, refusal), holder, decision

    def _status_under(
        self, settings: SiteSettings, holder: "SiteJob", decision: Decision, refusal: JobStatus | None
    ) -> JobStatus:
        why = f": {decision.reason}" if decision.reason else ""
        if decision.verdict == "refused" and holder is self:
            return JobStatus("refused", f"the site's operator has refused it{why}")
        if reason := self.why_forbidden(settings):
            return JobStatus("refused", reason)
        if decision.verdict == "refused":
            return JobStatus("pending", f"approval: the site's operator has refused the same job as {holder.id}{why}")
        if decision.has_expired:
            return JobStatus("pending", f"approval: it expired on {decision.end:%F at %R %Z}")
        if refusal:
            return refusal
        if decision.verdict != "approved":
            by_policy = self._status_by_policy(self.own_settings(settings).policy)
            if by_policy.state != "approved":
                return by_policy
        with suppress(FileNotFoundError, *folders.DAMAGE):  # the job's next attempt writes a damaged one anew
            return JobStatus("approved", read_sealed(self._failure)["words"])
        return JobStatus("done" if self.received else "approved")

    def cannot_be_pending(self) -> bool:
        """A quick test, which does not read the offer's settings."""
        with suppress(InputError):
            decision = self.decision()
            return bool(decision.verdict) and not decision.has_expired and not self._refusal.exists()
        return True

    def why_forbidden(self, settings: SiteSettings) -> str:
        """Why not even a person may approve the job. Empty if one may."""
        try:
            offer = self.offer()
            settings = self.own_settings(settings)
            policy.check(offer.job, settings, offer.stats)
            members.check(offer, self.site, settings.policy)
            packages.check(offer.requires)
        except InputError as error:
            return str(error)
        return ""

    def _status_by_policy(self, rules: policy.Policy) -> JobStatus:
        """The status of a job that no person has approved."""
        if rules.approve != "builtin":
            return JobStatus("pending")
        offer = self.offer()
        if not offer.built_in:
            return JobStatus("pending")
        if self._earlier_offers() >= rules.daily_jobs:  # each job's failure or refusal can tell one fact of the data
            limit = f"{rules.daily_jobs} new jobs in a day"
            return JobStatus(
                "pending", f"policy.daily_jobs: after {limit}, a person at the site must approve this one."
            )
        if reason := members.why_approval_is_needed(offer, self.site, rules):
            return JobStatus("pending", reason)
        if rules.privacy_key and not rules.person and (reason := persons.why_approval_is_needed(offer.job)):
            return JobStatus("pending", reason)
        if offer.stats or offer.job.analysis:
            return JobStatus("approved")
        reason = steps.why_approval_is_needed(offer.job, rules.min_examples)
        return JobStatus("pending" if reason else "approved", reason)

    def _earlier_offers(self) -> int:
        try:
            return int(self._earlier.read_bytes())
        except FileNotFoundError:  # an earlier release has stored the offer
            return 0
        except ValueError:
            return MAX_UNDECIDED

    def row(self, settings: SiteSettings) -> OfferRow:
        status, holder, decision = self._status(settings)
        row = OfferRow(self.id, *status, self.offered)
        try:
            offer = self.offer()
            job = offer.job
        except InputError:
            return row
        return row._replace(
            task=job.task.name,
            algorithm=None if offer.stats else (job.analysis or job.algorithm).name,
            data=policy.data_of(job),
            stats=offer.stats,
            title=offer.title,
            purpose=offer.purpose,
            submitter=offer.submitter,
            expires=decision.end,
            allowed=list(decision.allowed),
            covered_by=holder.id if holder is not self and decision.verdict == "approved" else "",
        )


def newest_first(site: SiteFolder, file: str = "offer.json") -> list[str]:
    """The ids of the jobs that have this file, by when it was written."""
    folder = site.folder / "jobs"
    times = {}
    for id in filter(ID.fullmatch, os.listdir(folder) if folder.is_dir() else ()):
        with suppress(FileNotFoundError, NotADirectoryError):
            times[id] = os.stat(f"{folder}/{id}/{file}").st_mtime_ns
    return sorted(times, key=lambda id: (times[id], id), reverse=True)


def jobs_of(site: SiteFolder) -> list[SiteJob]:
    """The site's jobs, the oldest first."""
    return [SiteJob(site, id) for id in reversed(newest_first(site))]
