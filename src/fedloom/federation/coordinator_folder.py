"""The coordinator's folder: the authority's key, and the lists of sites and users."""

import copy
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from datetime import datetime, timedelta
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from fedloom.config import yamlfile
from fedloom.config.components import SITE
from fedloom.config.section import Count, Seconds, Section
from fedloom.errors import InputError, suggest
from fedloom.federation import folders, identity
from fedloom.federation.audit import Audit
from fedloom.federation.identity import Role
from fedloom.federation.migrate import migrate_federation
from fedloom.system import keys
from fedloom.system.files import read_sealed, write_sealed
from fedloom.system.locks import lock_open_file
from fedloom.transport.addresses import join_address, split_address


class FederationSettings(Section):
    address: str
    """Where the sites dial."""
    data: dict[str, Path] = Field(default_factory=dict)
    """The master's own copy of what a job calls `site:NAME`, where it needs one, as it does of a pretrained model."""
    max_job_mb: Count = 256
    """The most MiB of files in one submission."""
    max_runs: Annotated[Count, Field(le=1000)] = 100
    """The most runs that may wait or run."""
    max_runs_per_user: Count = 50
    heartbeat_timeout: Seconds = 30.0
    """Stands for `cluster.heartbeat_timeout` in every submitted job."""
    confine: bool = True
    """Whether a submitted job's master is kept from the federation's key and from other runs."""


class MemberRecord(BaseModel):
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


#: The file that lists the members of each role, and its key in that file.
_LISTS: dict[Role, tuple[str, str]] = {
    "site": (folders.MEMBERS, folders.MEMBERS_KEY),
    "user": ("users.json", "all users"),
}
_SERVING = ".serve.lock"
_MEMBERS = TypeAdapter(dict[str, MemberRecord])


def _check_address(address: str) -> None:
    host, port = split_address(address)
    if not port or host in ("0.0.0.0", "::"):
        raise InputError(f"no site could dial {address}. Give the name and the port by which they reach this host.")
    identity.host_name(host)


def everywhere(address: str) -> str:
    """Where to listen, so that sites which dial `address` get through. It may be a proxy's or a firewall's."""
    host, port = split_address(address)
    try:
        local = ip_address(host).is_loopback
    except ValueError:
        local = host == "localhost"
    return address if local else join_address("0.0.0.0", port)


def _write_members(folder: Path, members: dict[str, MemberRecord], role: Role = "site") -> None:
    file, key = _LISTS[role]
    write_sealed(folder / file, {key: _MEMBERS.dump_python(dict(sorted(members.items())), mode="json")}, indent=1)


def _check_unique(name: str, fingerprint: str, role: Role, everyone: Mapping[Role, Mapping[str, MemberRecord]]) -> None:
    for others_role, members in everyone.items():
        for other, known in members.items():
            is_renewal = (others_role, other, known.fingerprint) == (role, name, fingerprint)
            if known.removed or is_renewal:
                continue
            if known.fingerprint == fingerprint or other.lower() == name.lower():
                shared = "key" if known.fingerprint == fingerprint else "name"
                raise InputError(
                    f"the {others_role} {other} already has this {shared}. If the request is to take its place, first "
                    f"run `fedloom federation remove` on {other}."
                )


class Membership(ABC):
    """A federation as a master needs it: its sites, its settings and its audit, but not its key."""

    def __init__(self, folder: Path, settings: FederationSettings, audit: Audit, submitter: str = "") -> None:
        """`submitter` is the user whose job the master offers."""
        self.folder = folder
        self.settings = settings
        self.audit = audit
        self.submitter = submitter
        self._only: frozenset[str] = frozenset()

    @abstractmethod
    def _all_members(self) -> dict[str, MemberRecord]: ...

    def only(self, sites: Collection[str]) -> Self:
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

    def about(self, **always: Any) -> Self:
        """The same federation, with these fields in each line that it adds to the audit."""
        marked = copy.copy(self)
        marked.audit = self.audit.about(**always)
        return marked

    def members(self) -> dict[str, MemberRecord]:
        """The sites by name, with those that were removed."""
        return {name: member for name, member in self._all_members().items() if not self.leaves_out(name)}

    def names(self) -> list[str]:
        """The names of the sites that have not been removed."""
        return [name for name, member in self.members().items() if not member.removed]

    def fingerprints(self) -> dict[str, str]:
        """Of the sites that have not been removed, by name."""
        return {name: member.fingerprint for name, member in self.members().items() if not member.removed}


class Federation(Membership):
    def __init__(self, folder: Path) -> None:
        if not (folder / "federation.yaml").is_file():
            raise InputError(f"{folder} is not a federation's folder. `fedloom federation init` makes one.")
        settings = folders.read_settings(folder / "federation.yaml", FederationSettings)
        super().__init__(folder.absolute(), settings, Audit(folder.absolute()))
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

    def _read(self, role: Role) -> dict[str, MemberRecord]:
        file, key = _LISTS[role]
        path = self.folder / file
        if role == "user" and not path.exists():  # it is made with the first user
            return {}
        try:
            return _MEMBERS.validate_python(read_sealed(path)[key])
        except (OSError, *folders.DAMAGE):
            raise InputError(f"{path} is damaged or cannot be read. Restore it from a backup.") from None

    def _all_members(self) -> dict[str, MemberRecord]:
        return self._read("site")

    def users(self) -> dict[str, MemberRecord]:
        """By name, with those that were removed."""
        return self._read("user")

    def own_data(self) -> dict[str, Path]:
        """The setting `data`, with real paths."""
        return {name: (self.folder / path.expanduser()).resolve() for name, path in self.settings.data.items()}

    def site_names(self) -> dict[str, str]:
        """The `site:NAME` for which each path under `data` stands, as a run's job has that path."""
        return {str(path): SITE + name for name, path in self.own_data().items()}

    def serving(self) -> AbstractContextManager[None]:
        """Held by `fedloom federation serve`. Raises BlockingIOError if another process has it."""
        return folders.locked(self.folder / _SERVING, wait=False)

    def is_served(self) -> bool:
        try:
            with (self.folder / _SERVING).open("rb") as file:
                lock_open_file(file, shared=True, wait=False)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def everyone(self) -> dict[Role, dict[str, MemberRecord]]:
        return {role: self._read(role) for role in _LISTS}

    def expiry_warnings(self) -> list[str]:
        warnings = [
            identity.expiry_warning(name, member.expires, role)
            for role, members in self.everyone().items()
            for name, member in members.items()
            if not member.removed
        ]
        return [warning for warning in warnings if warning]

    def add(
        self,
        request: Path,
        invitation: Path,
        life: timedelta = identity.SITE_LIFE,
        confirm: Callable[[str, str, bool], None] = lambda whose, fingerprint, known: None,
    ) -> tuple[str, Role, MemberRecord]:
        """Let a site or a user in, or renew a certificate. `confirm` may raise, before anything is written."""
        name, key, role = identity.read_request(folders.read_small(request))
        earlier = self._read(role).get(name)
        renewal = earlier is not None and not earlier.removed and earlier.fingerprint == keys.fingerprint(key)
        confirm(f"the {role} {name}", keys.fingerprint(key), renewal)
        certificate = self.authority.for_member(name, role, key, life)
        member = MemberRecord(fingerprint=keys.fingerprint(key), expires=certificate.not_valid_after_utc)
        if invitation.exists() and b'"authority"' not in folders.read_small(invitation):
            raise InputError(f"{invitation} exists, and is no invitation. Choose another name for --out.")
        with folders.locked(self.folder / ".lock"):
            everyone = self.everyone()
            _check_unique(name, member.fingerprint, role, everyone)
            members = everyone[role]
            content = {
                "address": self.settings.address,
                "authority": self.certificate.decode(),
                "certificate": identity.pem(certificate).decode(),
            }
            try:
                invitation.write_text(json.dumps(content, indent=1))
            except OSError as error:
                raise InputError(f"cannot write {invitation}: {error.strerror}. Choose another --out.") from None
            event = "renewed" if name in members and not members[name].removed else "added"
            self.audit.note(event, **{role: name}, fingerprint=member.fingerprint, expires=member.expires.isoformat())
            _write_members(self.folder, members | {name: member}, role)
        return name, role, member

    def remove(self, name: str) -> Role:
        with folders.locked(self.folder / ".lock"):
            everyone = self.everyone()
            # A name that one role has given up may be in use by the other.
            roles = sorted(
                (role for role in everyone if name in everyone[role]), key=lambda r: everyone[r][name].removed
            )
            if not roles:
                known = [other for members in everyone.values() for other in members]
                raise InputError(f"the federation has no site named {name!r:.80}, and no user. {suggest(name, known)}")
            role = roles[0]
            member = everyone[role][name]
            if not member.removed:
                member.removed = True
                self.audit.note("removed", **{role: name}, fingerprint=member.fingerprint)
                _write_members(self.folder, everyone[role], role)
        return role


def why_shut_out(members: Mapping[str, MemberRecord], name: str, fingerprint: str, role: Role = "site") -> str | None:
    """Why the holder of a certificate that the authority has signed may not take part, if it may not."""
    member = members.get(name)
    if member is None or member.fingerprint != fingerprint:
        return f"the federation knows no {role} {name} with this key. Ask the coordinator for an invitation."
    if member.removed:
        return f"the {role} {name} has been removed from the federation"
    if member.state == "expired":
        return identity.expiry_warning(name, member.expires, role)
    return None
