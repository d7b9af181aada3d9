"""A site's record of the sums that it has opened, over all runs and restarts.

Replays are exact, so two sums on one model that differ in a site or two would give those sites away by subtraction.
And each opening of the same inputs under other terms, such as another scale, would be one more equation for them.
"""

import errno
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from fedloom.errors import InputError
from fedloom.secure.messages import MIN_SITES
from fedloom.system.files import read_sealed, sync, write_file, write_sealed, writing
from fedloom.system.locks import exclusive_lock

#: The start of the name of a ledger's folder.
SPENT = "spent"
#: Another site's new rows may move the scales or bins. A site that sides with the master could feign that.
_MAX_FORMS = 4


class Opening(NamedTuple):
    #: Each site's fingerprint, with the tag of its input.
    sites: Mapping[str, str]
    #: A hash of the sum's figures and of its scales or bins. A record in the first format has none.
    form: str | None


class Pledge(NamedTuple):
    """The shares that a site will give up once enough sites have signed the same survivors as it has.

    It is on disk, so that a sum can be finished after the site or the master has restarted.
    """

    attempt: str
    purpose: str
    subject: str
    opening: Opening
    #: What the site has signed, how many must have signed it, and the members' keys. A lost member's is empty.
    statement: str
    needed: int
    identities: list[str]
    shares: list[str]


def _name(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def _listed(fingerprints: set[str]) -> str:
    return ", ".join(f"{one:.19}" for one in sorted(fingerprints)[:5]) + (" and more" if len(fingerprints) > 5 else "")


@contextmanager
def held(folder: Path) -> Iterator[None]:
    """Make a folder that a site's replicas share, and keep the others out of it."""
    with writing(folder):
        for missing in [one for one in (folder.parent, folder) if not one.exists()]:
            missing.mkdir(mode=0o700, parents=True, exist_ok=True)
            sync(missing.parent)
        try:
            with exclusive_lock(folder / ".lock"):
                yield
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOTSUP):
                raise
            raise InputError(
                f"secure aggregation needs a lock in {folder}, whose file system has none. Keep the site's folder on "
                "another file system."
            ) from None


class Openings:
    def __init__(self, folder: Path, job: str = "job", own: str = "", paid_by: str = "") -> None:
        """`job` says whose approval grants what is refused here.

        In a federation, `own` is the site's fingerprint. Each site there answers for changes to its own input.
        `paid_by` is the job whose ε this one shares, if that is another.
        """
        self._own = own
        self.folder = folder / "opened"
        #: For the ledger of the job's sums with noise in shares.
        self.spent = folder / f"{SPENT}-{paid_by or job}"
        self._asked = folder / f"asked-{job}"
        self._approved = folder / "approved"
        self._pledged = folder / "pledged"

    def path(self, purpose: str, subject: str) -> Path:
        """`subject` names the data and the model."""
        return self.folder / f"{_name(purpose, subject)}.json"

    def objection(self, purpose: str, subject: str, wanted: Opening, record: bool) -> str | None:
        """Why this sum must not be opened, if it must not."""
        with held(self.folder):
            earlier = self._read(purpose, subject)
            if wanted in earlier:
                return None
            if (wanted.sites, None) in earlier:  # the form that comes first becomes the recorded one
                earlier.remove(Opening(wanted.sites, None))
            else:
                may_have_form = len({wanted.form, *(other.form for other in earlier)}) <= _MAX_FORMS
                for other in earlier:
                    if may_have_form and self._only_others_have_changed(other, wanted):
                        continue
                    if reason := self._conflict(subject, other, wanted):
                        return reason
            if record:
                self._write(purpose, subject, [*earlier, wanted])
        return None

    def _read(self, purpose: str, subject: str) -> list[Opening]:
        path = self.path(purpose, subject)
        if not path.exists():
            return []
        try:
            stored = read_sealed(path)
            if (stored["purpose"], stored["subject"]) != (purpose, subject):
                raise ValueError("it is of another sum")
            forms = stored.get("forms", [None] * len(stored["openings"]))
            return [Opening(sites, form) for sites, form in zip(stored["openings"], forms, strict=True)]
        except (ValueError, KeyError, TypeError):
            raise InputError(
                f"{path}, the record of a secure sum, is damaged. Restore it. If you delete it instead, the master can "
                "open that one sum again with other sites, and subtract."
            ) from None

    def _write(self, purpose: str, subject: str, openings: list[Opening]) -> None:
        content = {
            "purpose": purpose,
            "subject": subject,
            "openings": [opening.sites for opening in openings],
            "forms": [opening.form for opening in openings],
        }
        write_sealed(self.path(purpose, subject), content)

    def _only_others_have_changed(self, earlier: Opening, wanted: Opening) -> bool:
        """As when another site has new rows. This site's input then cancels in the difference of the two sums."""
        if self._own not in wanted.sites or earlier.sites.keys() != wanted.sites.keys():
            return False
        return earlier.sites != wanted.sites and earlier.sites[self._own] == wanted.sites[self._own]

    def _conflict(self, subject: str, earlier: Opening, wanted: Opening) -> str | None:
        before = earlier.sites
        sites = wanted.sites
        changed = {site for site, tag in sites.items() if tag != before.get(site)}
        if before.keys() != sites.keys():
            differences = {"without": before.keys() - sites.keys(), "with": sites.keys() - before.keys()}
            how = " and ".join(f"{word} {_listed(found)}" for word, found in differences.items() if found)
            exception = _name(subject, sorted(sites))
        elif before == sites:
            how = "with other figures, scales or bins"
            exception = _name(subject, sites, wanted.form)
        elif len(changed) < MIN_SITES:
            how = f"with another input from {_listed(changed)} alone"
            exception = _name(subject, sites)
        else:
            return None
        if (self._approved / exception).exists():
            return None
        write_file(self._asked, [exception.encode()])
        return f"the site has opened this sum before, and the master now asks for it {how}"

    def pledge(self, run: str, purpose: str, pledge: Pledge) -> None:
        """It takes the place of the run's last pledge for this purpose."""
        series = _name(run, purpose)
        with held(self._pledged):
            for old in self._pledged.glob(f"{series}-*.json"):
                old.unlink()
            write_sealed(self._pledged / f"{series}-{_name(pledge.attempt)}.json", pledge._asdict())

    def pledged(self, attempt: str) -> Pledge | None:
        """A damaged pledge counts as none. The sum then needs the other sites' shares, or a new attempt."""
        for path in self._pledged.glob(f"*-{_name(attempt)}.json"):
            with suppress(FileNotFoundError, ValueError, TypeError):
                pledge = Pledge(**read_sealed(path))
                return pledge._replace(opening=Opening(*pledge.opening))
        return None

    def approve(self) -> str | None:
        """Allow the sum that was last refused, if one was. Gives its name."""
        if not self._asked.exists():
            return None
        exception = self._asked.read_text(errors="replace")
        if not re.fullmatch("[0-9a-f]{32}", exception):
            raise InputError(f"{self._asked} is damaged. Delete it, and approve the job again if it is refused anew.")
        with writing(self._approved):
            self._approved.mkdir(exist_ok=True)
            self._asked.rename(self._approved / exception)
        return exception
