"""The offers that a site has had, what it has decided on each, and what each has left behind."""

import hashlib
import os
import pwd
import secrets
import shutil
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple

from fedloom.errors import InputError
from fedloom.federation import folders, policy, runs, steps
from fedloom.federation.offer import ID, MAX_BYTES, Offer, id_of
from fedloom.federation.policy import SiteSettings
from fedloom.federation.site import SiteFolder
from fedloom.secure.record import Openings
from fedloom.system.files import read_sealed, write_file, write_sealed, writing

State = Literal["pending", "approved", "refused", "done"]
#: Past this many, the oldest offers on which nobody has decided are forgotten, so that a master cannot fill the disk.
MAX_UNDECIDED = 100


class JobStatus(NamedTuple):
    state: State
    #: Of a refusal, of a wait under `approve: builtin`, or of an approved job's last failure. The master hears it.
    reason: str = ""


class _Decision(NamedTuple):
    verdict: str = ""
    #: The whole hash of the offer. An id is short enough that a master could make two offers with the same one.
    offer: str = ""
    #: Differs from one decision to the next.
    mark: str = ""


class SiteJob:
    def __init__(self, site: SiteFolder, id: str) -> None:
        self.site, self.id, self.audit = site, id, site.audit.about(job=id)
        self._folder = site.folder / "jobs" / id
        self._offer, self._decision = self._folder / "offer.json", self._folder / "decision"
        self._breach, self._trouble = self._folder / "breach.json", self._folder / "trouble"
        self._shown = self._folder / "shown"
        self.runs = runs.Runs(site.folder, id)
        self.run = self.runs.last
        self.model, self.stats = self.run / runs.MODEL, self.run / runs.STATS
        self.openings = Openings(site.folder / "sums", id)
        if not (ID.fullmatch(id) and self._offer.is_file()):
            raise InputError(f"the site has no job {id!r:.80}. `fedloom site jobs` lists them.")

    @classmethod
    def receive(cls, site: SiteFolder, content: bytes) -> "SiteJob":
        """Keep an offer, as text under its hash. None of its own file names is used before it is approved."""
        content = content[: MAX_BYTES + 1]
        folder = site.folder / "jobs" / (id := id_of(content))
        with suppress(FileNotFoundError):
            stored = (folder / "offer.json").read_bytes()
            if stored == content:
                return cls(site, id)
            if id_of(stored) == id:
                raise policy.Refusal(f"approval: the master offers other content under the id {id}")
        with suppress(FileNotFoundError):  # an approval of the first format is for the lost copy, whatever that was
            if (folder / "decision").read_bytes() == b"approved":
                (folder / "decision").unlink()
        undecided = [job for job in jobs_of(site) if not (job.decided or job.run.exists() or job._shown.exists())]
        with writing(folder):
            for job in undecided[: 1 - MAX_UNDECIDED]:
                shutil.rmtree(job._folder)
            folder.mkdir(parents=True, exist_ok=True)
        site.audit.note("offered", job=id)
        write_file(folder / "offer.json", [content])
        return cls(site, id)

    @property
    def offered(self) -> datetime:
        return datetime.fromtimestamp(self._offer.stat().st_mtime, UTC)

    def _damaged(self, path: Path, cure: str = "Its operator must approve or refuse the job again.") -> InputError:
        """The master hears this, so it has no absolute path."""
        return InputError(f"the site's file {path.relative_to(self.site.folder)} is damaged. {cure}")

    def offer(self) -> Offer:
        if id_of(content := self._offer.read_bytes()) != self.id:
            raise self._damaged(self._offer, "The site fetches it anew when `fedloom site serve` is started again.")
        return Offer.read(content)

    def _offer_hash(self) -> str:
        return hashlib.sha256(self._offer.read_bytes()).hexdigest()

    def note_shown(self) -> None:
        """An offer that a person has read is never forgotten, so that no other can take its id before they decide."""
        with suppress(OSError):  # reading needs no right to write
            self._shown.touch()

    def _read_decision(self) -> _Decision:
        if not self.decided:
            return _Decision()
        content = self._decision.read_bytes()
        if content in (b"approved", b"refused"):  # the first format
            return _Decision(content.decode())
        try:
            decision = _Decision(**read_sealed(self._decision))
        except folders.DAMAGE:
            raise self._damaged(self._decision) from None
        if decision.verdict == "approved" and decision.offer != self._offer_hash():
            self.offer()  # raises if that is the file which has changed
            raise InputError("approval: it was given for other content under this id")
        return decision

    @property
    def approval(self) -> str:
        """Names the approval that is in force. Each `approve()` gives a new name."""
        mark = self._read_decision().mark
        return f"{self.id}:{mark}" if mark else self.id

    def _read_breach(self, settings: SiteSettings) -> JobStatus | None:
        try:
            breach = folders.read_record(self._breach)
            status = JobStatus("pending" if breach.get("hold") else "refused", str(breach["reason"]))
            return status if breach["under"] == _digest(settings) else None
        except FileNotFoundError:
            return None
        except folders.DAMAGE:
            raise self._damaged(self._breach) from None

    def _forbidden(self, settings: SiteSettings) -> str:
        try:
            policy.check((offer := self.offer()).job, settings, offer.stats)
        except InputError as error:
            return str(error)
        return ""

    def status(self, settings: SiteSettings) -> JobStatus:
        """It follows from site.yaml as that is now, so no approval outlasts a stricter policy."""
        try:
            decision = self._read_decision().verdict
            breach = self._read_breach(settings)
        except InputError as error:
            return JobStatus("refused", str(error))
        if decision == "refused":
            return JobStatus("refused", "the site's operator has refused it")
        if reason := self._forbidden(settings):
            return JobStatus("refused", reason)
        if breach:
            return breach
        if decision != "approved":
            if settings.policy.approve != "builtin" or not (offer := self.offer()).built_in:
                return JobStatus("pending")
            if not offer.stats and (reason := steps.why_approval_is_needed(offer.job, settings.policy.min_examples)):
                return JobStatus("pending", reason)
        with suppress(FileNotFoundError, *folders.DAMAGE):  # the job's next attempt writes it anew
            return JobStatus("approved", read_sealed(self._trouble)["words"])
        return JobStatus("done" if self.received else "approved")

    def approve(self) -> None:
        if reason := self._forbidden(self.site.settings()):
            raise InputError(f"this job cannot be approved: {reason}")
        self._decide("approved")
        if wish := self.openings.approve():
            self.audit.note("allowed", sum=wish)
        self._breach.unlink(missing_ok=True)  # the data may have been mended

    def refuse(self) -> None:
        self._decide("refused")
        self._breach.unlink(missing_ok=True)

    def _decide(self, decision: str) -> None:
        try:
            user = pwd.getpwuid(os.getuid()).pw_name
        except KeyError:  # as in a container
            user = str(os.getuid())
        self.audit.note(decision, by=os.environ.get("SUDO_USER", user))
        write_sealed(self._decision, _Decision(decision, self._offer_hash(), secrets.token_hex(8))._asdict())

    def record_refusal(self, refusal: policy.Refusal, settings: SiteSettings) -> None:
        """Of a rule that only the data shows. It holds until site.yaml changes, or the job is approved again."""
        breach = {"reason": str(refusal), "hold": isinstance(refusal, policy.NeedsApproval), "under": _digest(settings)}
        write_sealed(self._breach, breach)

    def record_failure(self, words: str | None) -> None:
        """Why an approved job has failed, in words for the master. None once it works."""
        if words is None:
            self._trouble.unlink(missing_ok=True)
        else:
            write_sealed(self._trouble, {"words": words})

    @property
    def decided(self) -> bool:
        """By a person, and not by the policy."""
        return self._decision.exists()

    @property
    def received(self) -> str:
        """The hash of the master's file from which `model` was made, or of `stats`. Empty if the site lacks it."""
        return self.runs.received

    def folder_for(self, run: str) -> Path:
        """Where a run of the job keeps its metrics. The last model stays in its place until this run has one."""
        return self.runs.folder_for(run)

    def make_room(self, run: str) -> None:
        """For new statistics. The earlier ones move to ID.1, ID.2 and so on."""
        self.runs.open(self.run, run)

    def note_received(self, digest: str) -> None:
        self.runs.finish(self.run, digest)

    def unpack(self, offer: Offer) -> Path:
        """Write an approved job's code, and give its folder."""
        code = self._folder / "code"
        shutil.rmtree(code, ignore_errors=True)
        for name, text in offer.files.items():
            with writing(code):
                (code / name).parent.mkdir(parents=True, exist_ok=True)
                (code / name).write_bytes(text.encode())
        return code

    def summary(self, settings: SiteSettings) -> dict[str, Any]:
        state, reason = self.status(settings)
        row = {"id": self.id, "state": state, "reason": reason, "offered": self.offered.isoformat(timespec="seconds")}
        try:
            job = (offer := self.offer()).job
        except InputError:
            return row | {"task": None, "algorithm": None, "data": [], "stats": False}
        data = sorted(set(policy.names_in([job.task.options, job.algorithm.options])))
        algorithm = None if offer.stats else job.algorithm.name
        return row | {"task": job.task.name, "algorithm": algorithm, "data": data, "stats": offer.stats}


def _digest(settings: SiteSettings) -> str:
    return hashlib.sha256(settings.model_dump_json().encode()).hexdigest()


def jobs_of(site: SiteFolder) -> list[SiteJob]:
    """The oldest first."""
    ids = (path.parent.name for path in site.folder.glob("jobs/*/offer.json"))
    return sorted((SiteJob(site, id) for id in ids if ID.fullmatch(id)), key=lambda job: job.offered)
