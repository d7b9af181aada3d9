"""The offers that a site has had, what it has decided on each, and what each has left behind."""

import hashlib
import itertools
import json
import os
import pwd
import shutil
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple

from fedloom.errors import InputError
from fedloom.federation import policy, steps
from fedloom.federation.offer import ID, MAX_BYTES, Offer, id_of
from fedloom.federation.policy import SiteSettings
from fedloom.federation.site import SiteFolder
from fedloom.secure.record import Openings
from fedloom.system.files import write_file, writing

State = Literal["pending", "approved", "refused", "done"]
#: Past this many, the oldest offers on which nobody has decided are forgotten, so that a master cannot fill the disk.
MAX_UNDECIDED = 100


class Standing(NamedTuple):
    state: State
    #: Of a refusal, of a wait under `approve: builtin`, or of an approved job's last failure. The master hears it.
    reason: str = ""


class SiteJob:
    def __init__(self, site: SiteFolder, id: str) -> None:
        self.site, self.id, self.audit = site, id, site.audit.about(job=id)
        self._folder, self.run = site.folder / "jobs" / id, site.folder / "runs" / id
        self._offer, self._decision = self._folder / "offer.json", self._folder / "decision"
        self._breach, self._trouble = self._folder / "breach.json", self._folder / "trouble"
        self.model, self.stats = self.run / "model.safetensors", self.run / "stats.json"
        #: The hash of the master's file, from which `model` was made, or of `stats`.
        self._receipt = self.run / "received"
        self.openings = Openings(site.folder / "sums", id)
        if not (ID.fullmatch(id) and self._offer.is_file()):
            raise InputError(f"the site has no job {id!r:.80}. `fedloom site jobs` lists them.")

    @classmethod
    def receive(cls, site: SiteFolder, content: bytes) -> "SiteJob":
        """Keep an offer, as text under its hash. None of its own file names is used before it is approved."""
        content = content[: MAX_BYTES + 1]
        folder = site.folder / "jobs" / (id := id_of(content))
        with suppress(OSError):
            if (folder / "offer.json").read_bytes() == content:
                return cls(site, id)
        undecided = [job for job in jobs_of(site) if not (job.decided or job.run.exists())]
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

    def offer(self) -> Offer:
        if id_of(content := self._offer.read_bytes()) != self.id:
            raise InputError("the site's copy of the offer has changed")
        return Offer.read(content)

    def _forbidden(self, settings: SiteSettings) -> str:
        try:
            policy.check((offer := self.offer()).job, settings, offer.stats)
        except InputError as error:
            return str(error)
        return ""

    def standing(self, settings: SiteSettings) -> Standing:
        """It follows from site.yaml as that is now, so no approval outlasts a stricter policy."""
        decision = self._decision.read_text() if self.decided else ""
        if decision == "refused":
            return Standing("refused", "the site's operator has refused it")
        if reason := self._forbidden(settings):
            return Standing("refused", reason)
        with suppress(OSError, ValueError):
            if (breach := json.loads(self._breach.read_bytes()))["under"] == _digest(settings):
                if not breach.get("hold"):
                    return Standing("refused", breach["reason"])
                if decision != "approved":
                    return Standing("pending", breach["reason"])
        if decision != "approved":
            if settings.policy.approve != "builtin" or not (offer := self.offer()).built_in:
                return Standing("pending")
            if not offer.stats and (reason := steps.doubt(offer.job, settings.policy.min_examples)):
                return Standing("pending", reason)
        with suppress(FileNotFoundError):
            return Standing("approved", self._trouble.read_text())
        return Standing("done" if self.received else "approved")

    def approve(self) -> None:
        if reason := self._forbidden(self.site.settings()):
            raise InputError(f"this job cannot be approved: {reason}")
        self._decide("approved")
        if wish := self.openings.approve():
            self.audit.note("allowed", sum=wish)
        self._breach.unlink(missing_ok=True)  # the data may have been mended

    def refuse(self) -> None:
        self._decide("refused")

    def _decide(self, decision: str) -> None:
        try:
            user = pwd.getpwuid(os.getuid()).pw_name
        except KeyError:  # as in a container
            user = str(os.getuid())
        self.audit.note(decision, by=os.environ.get("SUDO_USER", user))
        write_file(self._decision, [decision.encode()])

    def note_breach(self, refusal: policy.Refusal, settings: SiteSettings) -> None:
        """Of a rule that only the data shows. It holds until site.yaml changes, or the job is approved again."""
        breach = {"reason": str(refusal), "hold": isinstance(refusal, policy.Hold), "under": _digest(settings)}
        write_file(self._breach, [json.dumps(breach).encode()])

    def note_trouble(self, words: str | None) -> None:
        """Why an approved job has failed, in words for the master. None once it works."""
        if words is None:
            self._trouble.unlink(missing_ok=True)
        else:
            write_file(self._trouble, [words.encode()])

    @property
    def decided(self) -> bool:
        """By a person, and not by the policy."""
        return self._decision.exists()

    @property
    def received(self) -> str:
        kept = self._receipt.exists() and (self.model.exists() or self.stats.exists())
        return self._receipt.read_text() if kept else ""

    def note_received(self, digest: str) -> None:
        write_file(self._receipt, [digest.encode()])

    def make_room(self, run: str) -> None:
        """A job can run again under its approval. What its last run left then moves to ID.1, ID.2 and so on."""
        name = self.run / "name"
        with writing(self.run):
            if self.received or (name.exists() and name.read_text() != run):
                places = (self.run.with_suffix(f".{number}") for number in itertools.count(1))
                self.run.rename(next(place for place in places if not place.exists()))
            self.run.mkdir(parents=True, exist_ok=True)
        write_file(name, [run.encode()])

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
        state, reason = self.standing(settings)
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
