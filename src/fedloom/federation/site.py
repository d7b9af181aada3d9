"""A site's folder: its key, its certificate, and its own settings."""

import errno
import json
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from cryptography import x509

from fedloom.config.run import Tls
from fedloom.errors import FedloomError, InputError
from fedloom.federation import folders, identity
from fedloom.federation.audit import Audit
from fedloom.federation.migrate import migrate_site
from fedloom.federation.policy import SiteSettings
from fedloom.system import keys
from fedloom.system.files import write_file
from fedloom.transport.addresses import split_address

#: What the master hears, after the site's name.
NO_ROOM = "cannot write its files, since its disk is full or failing. Its operator must make room."
#: A site stops working when its disk has less than 1% free and less than so many bytes, so no master can fill it.
_RESERVE = 256 << 20
_JOIN_AGAIN = "Restore it, or run `fedloom site join` with the site's invitation again."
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


class SiteFolder:
    def __init__(self, folder: Path) -> None:
        if not (folder / "site.key").is_file():
            raise InputError(f"{folder} is not a site's folder, or is another user's. `fedloom site init` makes one.")
        folder = folder.absolute()
        self.folder = folder
        self.audit = Audit(folder)
        self.log = folder / "site.log"
        self.tls = Tls(ca=folder / "authority.pem", cert=folder / "certificate.pem", key=folder / "site.key")
        with folders.intact(folder / "request.pem") as content:
            self.name, key = identity.read_request(content)
        self.fingerprint = keys.fingerprint(key)
        migrate_site(folder)

    @classmethod
    def create(cls, folder: Path, name: str) -> "SiteFolder":
        key = keys.new_key()
        request = identity.make_request(identity.check_name(name), key)
        folders.create(folder, {"request.pem": request, "site.yaml": _SETTINGS.encode(), "site.key": keys.key_pem(key)})
        made = cls(folder)
        made.audit.note("created", site=name, fingerprint=made.fingerprint)
        return made

    def settings(self) -> SiteSettings:
        return folders.read_settings(self.folder / "site.yaml", SiteSettings)

    def key(self) -> keys.Key:
        with folders.intact(self.folder / "site.key") as content:
            key = keys.read_key(content)
            if keys.fingerprint(key.public_key()) != self.fingerprint:
                raise ValueError("it is not the key of request.pem")
        return key

    @property
    def address(self) -> str:
        path = self.folder / "address"
        if not path.exists():
            raise InputError(f"{self.folder} has joined no federation. Run `fedloom site join` with its invitation.")
        with folders.intact(path, _JOIN_AGAIN) as content:
            if not content.endswith(b"\n"):
                raise ValueError("it is cut short")
            address = content.decode().strip()
            identity.host_name(split_address(address)[0])
        return address

    @property
    def certificate(self) -> x509.Certificate:
        authority = folders.read_authority(self.folder / "authority.pem")
        with folders.intact(self.folder / "certificate.pem", _JOIN_AGAIN) as content:
            certificate = x509.load_pem_x509_certificate(content)
            certificate.verify_directly_issued_by(authority)
            if keys.fingerprint(certificate.public_key()) != self.fingerprint:
                raise ValueError("it is for another key")
        return certificate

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

    def join(
        self, invitation: Path, confirm: Callable[[str, str, bool], None] = lambda whose, fingerprint, known: None
    ) -> str:
        """Take the first certificate, or a renewed one. Gives the authority's fingerprint.

        `confirm` may raise, before anything is written.
        """
        text = folders.read_small(invitation)
        try:
            content = json.loads(text)
            authority = x509.load_pem_x509_certificate(content["authority"].encode())
            own = x509.load_pem_x509_certificate(content["certificate"].encode())
            authority.verify_directly_issued_by(authority)
            own.verify_directly_issued_by(authority)
            address = content["address"]
            identity.host_name(split_address(address)[0])
        except folders.DAMAGE:
            raise InputError(
                f"{invitation} is no invitation, or has been changed. Ask the coordinator for it."
            ) from None
        if (identity.name_of(own), keys.fingerprint(own.public_key())) != (self.name, self.fingerprint):
            raise InputError(f"{invitation} is for another site or key. Send the coordinator this site's request.pem.")
        if own.not_valid_after_utc < identity.now():
            raise InputError(
                f"{invitation} expired on {own.not_valid_after_utc:%F}. Ask the coordinator for a new one."
            )
        theirs = keys.fingerprint(authority.public_key())
        known = self.folder / "authority.pem"
        renewal = known.exists() or (self.folder / "address").exists()
        # Approvals were given to one coordinator, and must not pass to another.
        if renewal and keys.fingerprint(folders.read_authority(known).public_key()) != theirs:
            raise InputError(f"{self.folder} belongs to another federation. Make a new site folder for this one.")
        confirm(f"the federation at {address}", theirs, renewal)
        expires = own.not_valid_after_utc.isoformat()
        self.audit.note("renewed" if renewal else "joined", address=address, federation=theirs, expires=expires)
        write_file(self.folder / "authority.pem", [identity.pem(authority)])
        write_file(self.folder / "certificate.pem", [identity.pem(own)])
        write_file(self.folder / "address", [f"{address}\n".encode()])
        return theirs
