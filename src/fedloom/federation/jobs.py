"""The offers that a site has had, what it has decided on each, and what each has left behind.

A job's folder `jobs/ID` has `offer.json`, and may have a person's `decision`, a refusal that only the data showed
(`breach.json`), the last failure (`trouble`), and a mark that a person has read the offer (`shown`). Under an
approval it counts the sums that the master has had (`sums.jsonl`).
"""

import hashlib
import os
import pwd
import secrets
import shutil
from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Literal, NamedTuple

from fedloom.errors import InputError
from fedloom.federation import folders, members, packages, persons, policy, runs, steps
from fedloom.federation.allowance import Allowance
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


class _Decision(NamedTuple):
    verdict: str = ""
    #: The whole hash of the offer. An id is short enough that a master could make two offers with the same one.
    offer: str = ""
    #: A random text, which tells one approval of the job from the next.
    mark: str = ""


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
        #: Where an approved job's files are written.
        self.code = self._folder / "code"
        self.allowance = Allowance(self._folder / "sums.jsonl")
        #: For data that is no table: the clients' sizes when the job last ran.
        self.sizes = site.folder / ROWS / f"sizes-{id}.json"
        self.runs = runs.Runs(site.folder, id)
        self.run = self.runs.last
        self.model = self.run / runs.MODEL
        self.stats = self.run / runs.STATS
        self.openings = Openings(site.folder / "sums", id, site.fingerprint)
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

    def _is_untouched(self) -> bool:
        return not (self.decided or self.run.exists() or self._shown.exists())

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
        return Offer.read(content)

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

    # A person's decision

    @property
    def decided(self) -> bool:
        """Whether a person has decided, and not the policy."""
        return self._decision.exists()

    @property
    def approval(self) -> str:
        """Names the approval that is in force. Each `approve()` gives a new name."""
        mark = self._read_decision().mark
        return f"{self.id}:{mark}" if mark else self.id

    def approve(self) -> None:
        if reason := self._why_forbidden(self.site.settings()):
            raise InputError(f"this job cannot be approved: {reason}")
        members.accept(self.offer(), self.site)
        self._decide("approved")
        self.allowance.reset()
        self._first_members.unlink(missing_ok=True)
        if allowed_sum := self.openings.approve():
            self.audit.note("allowed", sum=allowed_sum)
        self._refusal.unlink(missing_ok=True)  # the data may have been mended

    def refuse(self) -> None:
        self._decide("refused")
        self._refusal.unlink(missing_ok=True)

    def _decide(self, verdict: str) -> None:
        self.audit.note(verdict, by=_user_name())
        write_sealed(self._decision, _Decision(verdict, self._offer_hash(), secrets.token_hex(8))._asdict())

    def _read_decision(self) -> _Decision:
        if not self.decided:
            return _Decision()
        try:
            decision = _Decision(**read_sealed(self._decision))
        except folders.DAMAGE:
            raise self._damaged(self._decision) from None
        if decision.verdict == "approved" and decision.offer != self._offer_hash():
            self.offer()  # raises if that is the file which has changed
            raise InputError("approval: it was given for other content under this id")
        return decision

    # What running the job has shown

    def first_members(self, fingerprints: Collection[str]) -> set[str]:
        """For an offer that names no members: those of the approval's first secure sum, which may be these."""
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
            "under": _digest(settings),
        }
        write_sealed(self._refusal, record)

    def _read_refusal(self, settings: SiteSettings) -> JobStatus | None:
        try:
            record = read_sealed(self._refusal)
            if record["under"] != _digest(settings):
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
        try:
            verdict = self._read_decision().verdict
            refusal = self._read_refusal(settings)
        except InputError as error:
            return JobStatus("refused", str(error))
        if verdict == "refused":
            return JobStatus("refused", "the site's operator has refused it")
        if reason := self._why_forbidden(settings):
            return JobStatus("refused", reason)
        if refusal:
            return refusal
        if verdict != "approved":
            by_policy = self._status_by_policy(settings.policy)
            if by_policy.state != "approved":
                return by_policy
        with suppress(FileNotFoundError, *folders.DAMAGE):  # the job's next attempt writes a damaged one anew
            return JobStatus("approved", read_sealed(self._failure)["words"])
        return JobStatus("done" if self.received else "approved")

    def _why_forbidden(self, settings: SiteSettings) -> str:
        try:
            offer = self.offer()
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
        if offer.stats:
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

    def summary(self, settings: SiteSettings) -> dict[str, Any]:
        """The job's row in `fedloom site jobs`."""
        state, reason = self.status(settings)
        row = {"id": self.id, "state": state, "reason": reason, "offered": self.offered.isoformat(timespec="seconds")}
        try:
            offer = self.offer()
            job = offer.job
        except InputError:
            return row | {"task": None, "algorithm": None, "data": [], "stats": False}
        algorithm = None if offer.stats else job.algorithm.name
        return row | {"task": job.task.name, "algorithm": algorithm, "data": policy.data_of(job), "stats": offer.stats}


def _user_name() -> str:
    if "SUDO_USER" in os.environ:
        return os.environ["SUDO_USER"]
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:  # as in a container
        return str(os.getuid())


def _digest(settings: SiteSettings) -> str:
    return hashlib.sha256(settings.model_dump_json().encode()).hexdigest()


def jobs_of(site: SiteFolder) -> list[SiteJob]:
    """The site's jobs, the oldest first."""
    ids = (path.parent.name for path in site.folder.glob("jobs/*/offer.json"))
    return sorted((SiteJob(site, id) for id in ids if ID.fullmatch(id)), key=lambda job: job.offered)
