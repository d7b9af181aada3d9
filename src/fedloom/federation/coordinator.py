"""The coordinator's folder: the authority's key, and the list of sites."""

import copy
import json
from collections.abc import Callable, Collection, Mapping
from datetime import datetime, timedelta
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from fedloom.config import yamlfile
from fedloom.config.section import Section
from fedloom.errors import InputError, suggest
from fedloom.federation import folders, identity
from fedloom.federation.audit import Audit
from fedloom.federation.migrate import migrate_federation
from fedloom.system import keys
from fedloom.system.files import read_sealed, write_sealed
from fedloom.transport.addresses import split_address


class FederationSettings(Section):
    address: str
    """Where the sites dial."""
    data: dict[str, Path] = Field(default_factory=dict)
    """The master's own copy of what a job calls `site:NAME`, where it needs one, as it does of a pretrained model."""


class MemberSite(BaseModel):
    model_config = ConfigDict(extra="forbid")

    fingerprint: str
    #: When its newest certificate does.
    expires: datetime
    removed: bool = False

    @property
    def state(self) -> str:
        if self.removed:
            return "removed"
        return "expired" if self.expires < identity.now() else "member"


_MEMBERS = TypeAdapter(dict[str, MemberSite])


def _check_address(address: str) -> None:
    host, port = split_address(address)
    if not port or host in ("0.0.0.0", "::"):
        raise InputError(f"no site could dial {address}. Give the name and the port by which they reach this host.")
    identity.host_name(host)


def _write_members(folder: Path, members: dict[str, MemberSite]) -> None:
    content = _MEMBERS.dump_python(dict(sorted(members.items())), mode="json")
    write_sealed(folder / folders.MEMBERS, {folders.MEMBERS_KEY: content}, indent=1)


def _check_unique(name: str, fingerprint: str, present: Mapping[str, str]) -> None:
    """`present` has the fingerprint of each site that has not been removed."""
    for other, known in present.items():
        if other == name and known == fingerprint:  # a renewal
            continue
        if known == fingerprint or other.lower() == name.lower():
            shared = "key" if known == fingerprint else "name"
            raise InputError(
                f"the site {other} already has this {shared}. If the request is to take its place, first run "
                f"`fedloom federation remove` on {other}."
            )


class Federation:
    def __init__(self, folder: Path) -> None:
        if not (folder / "federation.yaml").is_file():
            raise InputError(f"{folder} is not a federation's folder. `fedloom federation init` makes one.")
        self.folder = folder.absolute()
        self.audit = Audit(self.folder)
        self.settings = folders.read_settings(folder / "federation.yaml", FederationSettings)
        certificate = folders.read_authority(folder / "authority.pem")
        self.certificate = identity.pem(certificate)
        with folders.intact(folder / "authority.key") as content:
            self.authority = identity.Authority(keys.read_key(content))
            if self.authority.fingerprint != keys.fingerprint(certificate.public_key()):
                raise ValueError("it is not the key of authority.pem")
        try:
            _check_address(self.settings.address)
        except InputError as error:
            raise InputError(f"{folder / 'federation.yaml'}: address: {error}") from None
        migrate_federation(self.folder)
        self._only: frozenset[str] = frozenset()

    def only(self, sites: Collection[str]) -> "Federation":
        """The federation as a job sees it that names these `sites`. If it names none, it has all."""
        known = self.members()
        for name in sites:
            if name not in known:
                raise InputError(f"sites: the federation has no site named {name!r:.80}. {suggest(name, known)}")
        narrowed = copy.copy(self)
        narrowed._only = frozenset(sites)
        return narrowed

    def leaves_out(self, name: str) -> bool:
        return bool(self._only) and name not in self._only

    @classmethod
    def create(cls, folder: Path, address: str) -> "Federation":
        _check_address(address)
        key = keys.new_key()
        files = {
            "authority.key": keys.key_pem(key),
            "authority.pem": identity.pem(identity.Authority(key).own_certificate()),
            folders.MEMBERS: b"{}",
            "federation.yaml": yamlfile.dump({"address": address, "data": {}}).encode(),
        }
        folders.create(folder, files)
        _write_members(folder, {})
        made = cls(folder)
        made.audit.note("created", address=address, fingerprint=made.authority.fingerprint)
        return made

    def members(self) -> dict[str, MemberSite]:
        """The sites by name, with those that were removed."""
        path = self.folder / folders.MEMBERS
        try:
            members = _MEMBERS.validate_python(read_sealed(path)[folders.MEMBERS_KEY])
        except (OSError, *folders.DAMAGE):
            raise InputError(f"{path} is damaged or cannot be read. Restore it from a backup.") from None
        return {name: member for name, member in members.items() if not self.leaves_out(name)}

    def names(self) -> list[str]:
        """The names of the sites that have not been removed."""
        return [name for name, member in self.members().items() if not member.removed]

    def fingerprints(self) -> dict[str, str]:
        """Of the sites that have not been removed, by name."""
        return {name: member.fingerprint for name, member in self.members().items() if not member.removed}

    def add(
        self,
        request: Path,
        invitation: Path,
        life: timedelta = identity.SITE_LIFE,
        confirm: Callable[[str, str, bool], None] = lambda whose, fingerprint, known: None,
    ) -> tuple[str, MemberSite]:
        """Let a site in, or renew its certificate. Gives its name. `confirm` may raise, before anything is written."""
        name, key = identity.read_request(folders.read_small(request))
        earlier = self.members().get(name)
        renewal = earlier is not None and not earlier.removed and earlier.fingerprint == keys.fingerprint(key)
        confirm(f"the site {name}", keys.fingerprint(key), renewal)
        certificate = self.authority.for_site(name, key, life)
        member = MemberSite(fingerprint=keys.fingerprint(key), expires=certificate.not_valid_after_utc)
        if invitation.exists() and b'"authority"' not in folders.read_small(invitation):
            raise InputError(f"{invitation} exists, and is no invitation. Choose another name for --out.")
        with folders.locked(self.folder / ".lock"):
            members = self.members()
            present = {other: known.fingerprint for other, known in members.items() if not known.removed}
            _check_unique(name, member.fingerprint, present)
            content = {
                "address": self.settings.address,
                "authority": self.certificate.decode(),
                "certificate": identity.pem(certificate).decode(),
            }
            try:
                invitation.write_text(json.dumps(content, indent=1))
            except OSError as error:
                raise InputError(f"cannot write {invitation}: {error.strerror}. Choose another --out.") from None
            event = "renewed" if name in present else "added"
            self.audit.note(event, site=name, fingerprint=member.fingerprint, expires=member.expires.isoformat())
            _write_members(self.folder, members | {name: member})
        return name, member

    def remove(self, name: str) -> None:
        with folders.locked(self.folder / ".lock"):
            members = self.members()
            if name not in members:
                raise InputError(f"the federation has no site named {name!r:.80}. {suggest(name, members)}")
            if not members[name].removed:
                members[name].removed = True
                self.audit.note("removed", site=name, fingerprint=members[name].fingerprint)
                _write_members(self.folder, members)


def why_shut_out(members: Mapping[str, MemberSite], name: str, fingerprint: str) -> str | None:
    """Why the holder of a certificate that the authority has signed may not take part, if it may not."""
    member = members.get(name)
    if member is None or member.fingerprint != fingerprint:
        return f"the federation knows no site {name} with this key. Ask the coordinator for an invitation."
    if member.removed:
        return f"the site {name} has been removed from the federation"
    if member.state == "expired":
        return identity.expiry_warning(name, member.expires)
    return None
