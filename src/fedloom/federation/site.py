"""A site's folder: its key, its certificate, and its own settings."""

import json
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm

from fedloom.config.job import Tls
from fedloom.errors import InputError
from fedloom.federation import folders, identity
from fedloom.federation.audit import Audit
from fedloom.federation.policy import SiteSettings
from fedloom.system import keys
from fedloom.system.files import write_file
from fedloom.transport.addresses import split_address

_SETTINGS = """\
# A job says task.data: site:heart, and can name no other path here. Example: {heart: /srv/heart.csv}
data: {}
policy:
  approve: each     # or builtin: built-in tasks and algorithms need no approval
  min_examples: 10  # no upload, metric or statistic comes from fewer
  require: []       # secure_aggregation: take only jobs in which the master sees nothing but sums over sites
  peers: []         # the fingerprints of the sites with which this one will form such a sum
  max_epsilon: null # a privacy budget for each data set: only jobs with privacy.unit: example can then use it
"""


class SiteFolder:
    def __init__(self, folder: Path) -> None:
        if not (folder / "site.key").is_file():
            raise InputError(f"{folder} is not a site's folder, or is another user's. `fedloom site init` makes one.")
        self.folder = folder = folder.absolute()
        self.audit, self.log = Audit(folder), folder / "site.log"
        self.tls = Tls(ca=folder / "authority.pem", cert=folder / "certificate.pem", key=folder / "site.key")
        self.name, key = identity.read_request(folders.read_small(folder / "request.pem"))
        self.fingerprint = keys.fingerprint(key)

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
        with folders.intact(path := self.folder / "site.key"):
            return keys.read_key(folders.read_small(path))

    def _certificate(self, name: str) -> x509.Certificate:
        with folders.intact(self.folder / name):
            return x509.load_pem_x509_certificate(folders.read_small(self.folder / name))

    @property
    def address(self) -> str:
        if not (path := self.folder / "address").exists():
            raise InputError(f"{self.folder} has joined no federation. Run `fedloom site join` with its invitation.")
        return folders.read_small(path).decode(errors="replace").strip()

    @property
    def certificate(self) -> x509.Certificate:
        return self._certificate("certificate.pem")

    def join(self, invitation: Path) -> str:
        """Take the first certificate, or a renewed one. Gives the authority's fingerprint."""
        text = folders.read_small(invitation)
        try:
            content = json.loads(text)
            authority, own = (x509.load_pem_x509_certificate(content[k].encode()) for k in ("authority", "certificate"))
            own.verify_directly_issued_by(authority)
            identity.host_name(split_address(address := content["address"])[0])
        except (
            ValueError,
            KeyError,
            TypeError,
            AttributeError,
            RecursionError,
            InvalidSignature,
            UnsupportedAlgorithm,
        ):
            raise InputError(
                f"{invitation} is no invitation, or has been changed. Ask the coordinator for it."
            ) from None
        if (identity.name_of(own), keys.fingerprint(own.public_key())) != (self.name, self.fingerprint):
            raise InputError(f"{invitation} is for another site or key. Send the coordinator this site's request.pem.")
        if own.not_valid_after_utc < identity.now():
            raise InputError(
                f"{invitation} expired on {own.not_valid_after_utc:%F}. Ask the coordinator for a new one."
            )
        theirs, renewal = keys.fingerprint(authority.public_key()), (self.folder / "address").exists()
        # Approvals were given to one coordinator, and must not pass to another.
        if renewal and keys.fingerprint(self._certificate("authority.pem").public_key()) != theirs:
            raise InputError(f"{self.folder} belongs to another federation. Make a new site folder for this one.")
        expires = own.not_valid_after_utc.isoformat()
        self.audit.note("renewed" if renewal else "joined", address=address, federation=theirs, expires=expires)
        write_file(self.folder / "authority.pem", [identity.pem(authority)])
        write_file(self.folder / "certificate.pem", [identity.pem(own)])
        write_file(self.folder / "address", [f"{address}\n".encode()])
        return theirs
