"""A site's record of the sums that it has opened, over all runs and restarts.

Replays are exact, so two sums on one model that differ in a site or two would give those sites away by subtraction.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from filelock import FileLock

from fedloom.errors import InputError
from fedloom.secure.messages import MIN_SITES
from fedloom.system.files import read_sealed, sync, write_file, write_sealed, writing

#: Each site's fingerprint, with the tag of its input.
Sites = Mapping[str, str]


def _name(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def _listed(fingerprints: set[str]) -> str:
    return ", ".join(f"{one:.19}" for one in sorted(fingerprints)[:5]) + (" and more" if len(fingerprints) > 5 else "")


class Openings:
    def __init__(self, folder: Path, job: str = "job") -> None:
        """`job` says whose approval grants what is refused here."""
        self.folder, self._asked, self._approved = folder / "opened", folder / f"asked-{job}", folder / "approved"

    def objection(self, purpose: str, subject: str, sites: Sites, record: bool) -> str | None:
        """Why this sum must not be opened, if it must not. `subject` names the data and the model."""
        path = self.folder / f"{_name(purpose, subject)}.json"
        with writing(self.folder):
            for folder in [folder for folder in (self.folder.parent, self.folder) if not folder.exists()]:
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                sync(folder.parent)
            with FileLock(self.folder / ".lock"):  # replicas share the folder
                if sites in (earlier := self._read(path)):
                    return None
                for other in earlier:
                    if reason := self._conflict(subject, other, sites):
                        return reason
                if record:
                    write_sealed(path, {"purpose": purpose, "subject": subject, "openings": [*earlier, sites]})
        return None

    def _read(self, path: Path) -> list[Sites]:
        try:
            return read_sealed(path)["openings"] if path.exists() else []
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{path}, a record of secure sums, is damaged. Restore it, or delete it.") from None

    def _conflict(self, subject: str, earlier: Sites, sites: Sites) -> str | None:
        if earlier.keys() != sites.keys():
            differences = {"without": earlier.keys() - sites.keys(), "with": sites.keys() - earlier.keys()}
            how = " and ".join(f"{word} {_listed(found)}" for word, found in differences.items() if found)
            wish = _name(subject, sorted(sites))
        elif len(changed := {site for site, tag in sites.items() if tag != earlier[site]}) < MIN_SITES:
            how, wish = f"with another input from {_listed(changed)} alone", _name(subject, sites)
        else:
            return None
        if (self._approved / wish).exists():
            return None
        write_file(self._asked, [wish.encode()])
        return f"the site has opened this sum before, and the master now asks for it {how}"

    def approve(self) -> str | None:
        """Allow the sum that was last refused, if one was. Gives its name."""
        if not self._asked.exists():
            return None
        with writing(self._approved):
            self._approved.mkdir(exist_ok=True)
            return self._asked.rename(self._approved / self._asked.read_text()).name
