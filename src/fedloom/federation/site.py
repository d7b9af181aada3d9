"""A site's folder: its key, its certificate, and its own settings."""

import errno
import os
import shutil
from contextlib import suppress
from pathlib import Path

from fedloom.errors import FedloomError
from fedloom.federation import folders
from fedloom.federation.migrate import migrate_site
from fedloom.federation.party import PartyFolder
from fedloom.federation.policy import SiteSettings
from fedloom.system.files import write_file

#: What the master hears, after the site's name.
NO_ROOM = "cannot write its files, since its disk is full or failing. Its operator must make room."
#: A site stops working when its disk has less than 1% free and less than so many bytes, so no master can fill it.
_RESERVE = 256 << 20
_SETTINGS = """\
# A job says task.data: site:heart, and can name no other path here. Example: {heart: /srv/heart.csv}
# A data set may have a policy of its own: {scans: {path: /srv/scans, policy: {min_examples: 20}}}
data: {}
policy:
  approve: each     # or builtin: built-in tasks and algorithms need no approval
  min_examples: 10  # the fewest rows behind an upload or a figure; a count, and no guarantee of privacy
  monthly_runs: 5   # how many runs of a job one approval allows in 30 days
  require: []       # secure_aggregation: take only jobs whose uploads leave under masks
  peers: []         # the fingerprints of the sites with which this one forms secure sums; implies secure_aggregation
  max_epsilon: null # a privacy budget for each data set: only jobs with privacy.unit: example or person can use it
  person: null      # the column with each patient's id: take only jobs with privacy.unit: person by that column
"""


class SiteFolder(PartyFolder):
    role = "site"

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.log = self.folder / "site.log"
        migrate_site(self.folder)

    @classmethod
    def create(cls, folder: Path, name: str) -> "SiteFolder":
        return cls._create(folder, name, {"site.yaml": _SETTINGS.encode()})

    def settings(self) -> SiteSettings:
        return folders.read_settings(self.folder / "site.yaml", SiteSettings)

    def make_private(self) -> None:
        """The log and the metrics tell of the data. A folder that another user owns, such as a volume, stays open."""
        for path in (self.folder, self.folder / "runs", self.folder / "state", self.folder / "jobs"):
            with suppress(OSError):
                path.chmod(0o700)

    def check_room(self) -> None:
        """Raises if the disk is nearly full."""
        disk = shutil.disk_usage(self.folder)
        if disk.free < min(disk.total // 100, _RESERVE):
            raise FedloomError(f"cannot write {self.folder}: its disk has only {disk.free:,} bytes free. Make room.")

    def check_writable(self) -> None:
        """Raises where the disk has room that this user cannot take, as under a quota."""
        probe = self.folder / ".probe"
        write_file(probe, [bytes(4096)])
        probe.unlink()

    def blames_disk(self, error: str) -> bool:
        """Whether the text of an error points to a full or failing disk."""
        signs = (f"cannot write {self.folder}", os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT))
        return any(sign in error for sign in signs)

    def note_error(self, job: str, error: str, kind: str, reference: str) -> bool:
        """Put a job's error in the audit. False if the disk is at fault, so that the log may lack it too."""
        try:
            self.audit.note("error", job=job, kind=kind, reference=reference)
        except FedloomError:
            return False
        return not self.blames_disk(error)
