"""What the folders of a site and of a user have in common: a key, a request, and what an invitation has brought."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import ClassVar, Self

from cryptography import x509

from fedloom.config.run import Tls
from fedloom.errors import InputError
from fedloom.federation import folders, identity
from fedloom.federation.audit import Audit
from fedloom.system import keys
from fedloom.system.files import write_file
from fedloom.transport.addresses import split_address


class PartyFolder:
    role: ClassVar[identity.Role]

    def __init__(self, folder: Path) -> None:
        role = self.role
        if not self.is_one(folder):
            raise InputError(
                f"{folder} is not a {role}'s folder, or is another user's. `fedloom {role} init` makes one."
            )
        folder = folder.absolute()
        self.folder = folder
        self.audit = Audit(folder)
        self._key = folder / f"{role}.key"
        self._join_again = f"Restore it, or run `fedloom {role} join` with the {role}'s invitation again."
        self.tls = Tls(ca=folder / "authority.pem", cert=folder / "certificate.pem", key=self._key)
        with folders.intact(folder / "request.pem") as content:
            self.name, key, _ = identity.read_request(content)
        self.fingerprint = keys.fingerprint(key)

    @classmethod
    def is_one(cls, folder: Path) -> bool:
        return (folder / f"{cls.role}.key").is_file()

    @classmethod
    def _create(cls, folder: Path, name: str, files: Mapping[str, bytes]) -> Self:
        key = keys.new_key()
        request = identity.make_request(identity.check_name(name, cls.role), key, cls.role)
        folders.create(folder, {"request.pem": request, **files, f"{cls.role}.key": keys.key_pem(key)})
        made = cls(folder)
        made.audit.note("created", **{cls.role: name}, fingerprint=made.fingerprint)
        return made

    def key(self) -> keys.Key:
        with folders.intact(self._key) as content:
            key = keys.read_key(content)
            if keys.fingerprint(key.public_key()) != self.fingerprint:
                raise ValueError("it is not the key of request.pem")
        return key

    @property
    def address(self) -> str:
        path = self.folder / "address"
        if not path.exists():
            raise InputError(
                f"{self.folder} has joined no federation. Run `fedloom {self.role} join` with its invitation."
            )
        with folders.intact(path, self._join_again) as content:
            if not content.endswith(b"\n"):
                raise ValueError("it is cut short")
            address = content.decode().strip()
            identity.host_name(split_address(address)[0])
        return address

    @property
    def certificate(self) -> x509.Certificate:
        authority = folders.read_authority(self.folder / "authority.pem")
        with folders.intact(self.folder / "certificate.pem", self._join_again) as content:
            certificate = x509.load_pem_x509_certificate(content)
            certificate.verify_directly_issued_by(authority)
            if keys.fingerprint(certificate.public_key()) != self.fingerprint:
                raise ValueError("it is for another key")
        return certificate

    def expiry_warning(self) -> str | None:
        """None also before it has joined."""
        if not (self.folder / "address").exists():
            return None
        return identity.expiry_warning(self.name, self.certificate.not_valid_after_utc, self.role)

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
            raise InputError(
                f"{invitation} is for another {self.role} or key. Send the coordinator this {self.role}'s request.pem."
            )
        if own.not_valid_after_utc < identity.now():
            raise InputError(
                f"{invitation} expired on {own.not_valid_after_utc:%F}. Ask the coordinator for a new one."
            )
        theirs = keys.fingerprint(authority.public_key())
        known = self.folder / "authority.pem"
        renewal = known.exists() or (self.folder / "address").exists()
        # Approvals were given to one coordinator, and must not pass to another.
        if renewal and keys.fingerprint(folders.read_authority(known).public_key()) != theirs:
            raise InputError(
                f"{self.folder} belongs to another federation. Make a new {self.role} folder for this one."
            )
        confirm(f"the federation at {address}", theirs, renewal)
        expires = own.not_valid_after_utc.isoformat()
        self.audit.note("renewed" if renewal else "joined", address=address, federation=theirs, expires=expires)
        write_file(self.folder / "authority.pem", [identity.pem(authority)])
        write_file(self.folder / "certificate.pem", [identity.pem(own)])
        write_file(self.folder / "address", [f"{address}\n".encode()])
        return theirs
