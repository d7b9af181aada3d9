"""A site's secret, and its record of all that DP-SGD has released there. Replicas share both, under a lock.

Each line begins with a *seal*: a keyed checksum of that line and all before it. An *anchor* is a file that holds the
last seal, so that a ledger which has lost lines is noticed. A *mark* is the id of a release.
"""

import json
import os
import re
import secrets
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from fedloom.dpsgd.account import Account
from fedloom.dpsgd.accountant import Steps
from fedloom.errors import UnskippableError
from fedloom.model.noise import key_for
from fedloom.system.files import sync, write_file, writing
from fedloom.system.locks import exclusive_lock
from fedloom.system.state_folder import LEDGER, SECRET, SECRET_BYTES

_SEAL_DIGITS = 16
_NO_LINE = "0" * _SEAL_DIGITS
#: Held-out data counts as a client of its own, whose name begins with one of these.
VALIDATION_DATA = "validation data of "
TEST_DATA = "test data beside "


class DataSource(NamedTuple):
    """A site's data set. Its budget stays with it if either its name or its place changes."""

    name: str
    path: str

    def overlaps(self, other: "DataSource") -> bool:
        if self.name == other.name:
            return True
        if not (self.path and other.path):
            return False
        return Path(self.path).is_relative_to(other.path) or Path(other.path).is_relative_to(self.path)


class Release(NamedTuple):
    """One client's training in one round, or some figures with noise."""

    #: Its id. Releases with one mark have the same batches and the same noise.
    mark: str
    #: A digest of the result. It is empty until the client has trained.
    output: str
    #: The mark of the release that the client's state came from.
    after: str
    run: str
    round: int
    client: str
    steps: Steps
    #: In a federation: the data sets that the job reads.
    sources: tuple[DataSource, ...] = ()
    #: A name for the way that the job cuts the data into clients.
    split: str = ""
    #: In a federation: the approval that paid for it.
    approval: str = ""
    #: A digest of the job's other settings. The lines of a ledger that was stored without anchors have none.
    terms: str = ""
    #: What its ε is for. Empty for each example.
    unit: str = ""


#: The split under which an account counts a release, or None if the release is not that account's.
SplitOf = Callable[[Release], str | None]


def damaged(path: Path, problem: str = "is missing or damaged") -> UnskippableError:
    return UnskippableError(
        f"{path} {problem}, so the privacy that has been spent is not known. Restore it as it was after the last "
        "round. A site with a new folder would begin a new account, which lacks what its data has already given away."
    )


def _anchors_of(folder: Path) -> tuple[Path, Path]:
    """The second lies beside the folder, so it shows if the whole folder is lost or comes back from an old backup."""
    return folder / "seal", folder.with_name(f"{folder.name}.seal")


class Ledger:
    """A line for each release before its training, and one after it.

    A line's seal covers the lines before it, and fits only the secret that it was made with.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path = folder / LEDGER
        self._anchors = _anchors_of(folder)
        self._read_to = 0
        self._seal = ""
        self._seals = {_NO_LINE}
        self._lines: list[Release] = []
        #: By mark. An exact replay in another run has a line of its own, but is the same release.
        self.releases: dict[str, Release] = {}
        #: The newest release that follows the one with this mark, at this cost. A fork may follow at another cost.
        self.following: dict[tuple[str, Steps], Release] = {}
        self._by_client: dict[tuple[str, str], dict[str, Release]] = defaultdict(dict)
        self._by_source: dict[DataSource, set[str]] = defaultdict(set)
        self._accounts: list[tuple[Account, SplitOf]] = []
        with writing(folder):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        self._lock = exclusive_lock(folder / "lock")
        try:
            self._lock.acquire()
        except OSError as error:
            raise UnskippableError(
                f"cannot lock {folder}: {error.strerror}. A ledger needs a file system with locks, so that replicas "
                "lose no line. Keep it on another, by cluster.site_dir or FEDLOOM_STATE."
            ) from None
        try:
            with writing(folder):
                self._secret = self._find_secret()
        finally:
            self._lock.release()

    @staticmethod
    def is_anchored(folder: Path) -> bool:
        return any(anchor.exists() for anchor in _anchors_of(folder))

    def _find_secret(self) -> bytes:
        path = self.folder / SECRET
        if not path.exists():
            if self.is_anchored(self.folder) and not self.path.exists():
                raise damaged(self.path)
            if any(file.exists() and file.stat().st_size for file in (self.path, *self._anchors)):
                raise damaged(path)
            write_file(self.path, [], 0o600)
            write_file(path, [secrets.token_bytes(SECRET_BYTES)], 0o600)
            for parent in self.folder.parents[:2]:
                sync(parent)
        secret = path.read_bytes()
        if len(secret) != SECRET_BYTES:
            raise damaged(path)
        return secret

    def key(self, *purpose: object) -> bytes:
        return key_for(self._secret, *purpose)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Inside, the record is up to date and nobody else adds to it. Afterwards it is safe on disk."""
        with writing(self.path), self._lock:
            if not self.path.exists():
                raise damaged(self.path)
            if self.path.stat().st_size < self._read_to:
                raise damaged(self.path, "has lost its last lines")
            anchored = self._read_anchors()
            with self.path.open("r+b") as self._file:
                self._catch_up(anchored)
                # Anchors are made before the first line, so that a ledger with lines and no anchor shows a loss.
                if not anchored:
                    anchored = self._move_anchors(anchored)
                yield
                self._file.flush()
                os.fsync(self._file.fileno())  # also for a replay: the line's writer may have died before its own
            self._move_anchors(anchored)

    def _catch_up(self, anchored: dict[Path, str]) -> None:
        """Read the lines that others have added. The file is repaired only once the anchors show it to be whole."""
        self._file.seek(self._read_to)
        ended = True
        for line in self._file.readlines():
            seal, _, text = line.decode(errors="replace").rstrip("\n").partition(" ")
            if seal == self._seal_for(text):
                fields = json.loads(text)
                fields["steps"] = Steps(*fields["steps"])
                fields["sources"] = tuple(DataSource(*source) for source in fields["sources"])
                self._add(Release(**fields), seal)
                self._read_to += len(line)
                ended = line.endswith(b"\n")
            elif line.endswith(b"\n"):
                raise damaged(self.path, f"or {self.folder / SECRET} is missing or damaged")
        for anchor, seal in anchored.items():
            if seal not in self._seals:
                raise damaged(self.path, f"has lost its last lines, as {anchor} shows")
        if not anchored:
            self._check_never_anchored()
        # A line past the anchors that is not whole was cut short by a crash, so nothing was trained under it.
        self._file.seek(self._read_to)
        self._file.truncate(self._read_to)
        if not ended:
            self._read_to += self._file.write(b"\n")

    def _check_never_anchored(self) -> None:
        """Only a new ledger, or one that was stored before there were anchors, may be without a whole anchor."""
        for anchor in self._anchors:
            if anchor.exists():
                raise damaged(anchor)
        if self._lines and self._lines[-1].terms:  # a line with terms was written beside anchors
            raise damaged(self._anchors[0])
        if self._read_to < self.path.stat().st_size:
            raise UnskippableError(
                f"{self.path} ends inside a line. If it has been cut short, restore it. If a crash or a full disk "
                "broke off that line, delete the line."
            )

    def _read_anchors(self) -> dict[Path, str]:
        """The seal in each anchor that is whole."""
        texts = {anchor: anchor.read_text(errors="replace") for anchor in self._anchors if anchor.exists()}
        return {anchor: text for anchor, text in texts.items() if re.fullmatch(f"[0-9a-f]{{{_SEAL_DIGITS}}}", text)}

    def _move_anchors(self, anchored: dict[Path, str]) -> dict[Path, str]:
        seal = self._seal or _NO_LINE
        for anchor in self._anchors:
            if anchor not in anchored:
                write_file(anchor, [seal.encode()], 0o600)
            elif anchored[anchor] != seal:
                # A write of so few bytes is atomic, and faster than replacing the file.
                with anchor.open("r+b", buffering=0) as file:
                    file.write(seal.encode())
                    os.fsync(file.fileno())
        return dict.fromkeys(self._anchors, seal)

    def _seal_for(self, text: str) -> str:
        return self.key("seal", self._seal, text).hex()[:_SEAL_DIGITS]

    def _add(self, release: Release, seal: str) -> None:
        self._seal = seal
        self._seals.add(seal)
        self._lines.append(release)
        first = self.releases.get(release.mark, release)
        self.releases[release.mark] = first._replace(output=first.output or release.output)
        self.following[release.after, release.steps] = release
        self._by_client[release.run, release.client][release.mark] = release
        for source in release.sources:
            self._by_source[source].add(release.mark)
        for account, split_of in self._accounts:
            _charge(account, split_of, release)

    def record(self, release: Release) -> None:
        """Call it inside `held`. A release that the ledger has already is not written again."""
        in_run = release.mark in self._by_client[release.run, release.client]
        in_sources = all(release.mark in self._by_source[source] for source in release.sources)
        if in_run and in_sources and release.output in ("", self.releases[release.mark].output):
            return
        text = json.dumps(release._asdict())
        seal = self._seal_for(text)
        self._read_to += self._file.write(f"{seal} {text}\n".encode())
        self._add(release, seal)

    def of_client(self, release: Release) -> list[Release]:
        """This release, its client's others in the run, and those of any run that the client's state comes from."""
        found = self._by_client[release.run, release.client] | {release.mark: release}
        mark = release.after
        while mark:
            earlier = found.setdefault(mark, self.releases[mark])
            mark = earlier.after
        return list(found.values())

    def in_run(self, run: str, client: str) -> list[Release]:
        return list(self._by_client[run, client].values())

    def account(self, split_of: SplitOf) -> Account:
        """An account of the releases to which `split_of` gives a split. Later releases are charged to it too."""
        account = Account()
        for release in self._lines:
            _charge(account, split_of, release)
        self._accounts.append((account, split_of))
        return account


def _charge(account: Account, split_of: SplitOf, release: Release) -> None:
    split = split_of(release)
    if split is not None:
        account.charge(release.mark, split, release.client, release.steps)
        account.units.add(release.unit)


def releases_in(folder: Path) -> list[Release]:
    return list(snapshot(folder).releases.values())


def snapshot(folder: Path) -> Ledger:
    """The ledger as it is now, for reading. It is made from a copy, since opening one writes to its folder."""
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch) / folder.name
        copy.mkdir()
        # The anchors come first, since a ledger that is in use may be ahead of them, but never behind.
        for path in (*_anchors_of(folder), folder / SECRET, folder / LEDGER):
            if path.exists():
                shutil.copyfile(path, scratch / path.relative_to(folder.parent))
        try:
            ledger = Ledger(copy)
            with ledger.held():
                return ledger
        except UnskippableError as error:
            raise UnskippableError(str(error).replace(scratch, str(folder.parent))) from None
