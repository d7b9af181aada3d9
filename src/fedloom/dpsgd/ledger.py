"""A site's secret, and its record of all that DP-SGD has released there. Replicas share both, under a lock."""

import json
import os
import secrets
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from fedloom.dpsgd import accountant
from fedloom.dpsgd.accountant import Steps
from fedloom.errors import UnskippableError
from fedloom.model.noise import key_for
from fedloom.system.files import sync, write_file, writing

_SECRET_BYTES = 32


class Source(NamedTuple):
    """A site's data set. Its budget stays with it if either its name or its place changes."""

    name: str
    path: str

    def overlaps(self, other: "Source") -> bool:
        if self.name == other.name or not (self.path and other.path):
            return self.name == other.name
        return Path(self.path).is_relative_to(other.path) or Path(other.path).is_relative_to(self.path)


class Release(NamedTuple):
    """One client's training in one round."""

    #: Stands for its batches and its noise, and `output` for what came of them.
    mark: str
    output: str
    #: The mark of the release that the client's state came from.
    after: str
    run: str
    round: int
    client: str
    steps: Steps
    #: In a federation: the data sets that the job reads, and a name for the way that it cuts them into clients.
    sources: tuple[Source, ...] = ()
    split: str = ""


class Ledger:
    """A line for each release. Its seal covers the lines before it, and fits only the secret that it was made with."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._path = folder, folder / "ledger"
        self._read_to, self._seal = 0, ""
        #: By mark. An exact replay in another run has a line of its own, but is the same release.
        self.releases: dict[str, Release] = {}
        #: By a release's mark, the newest that went on from it.
        self.following: dict[str, Release] = {}
        self._by_client: dict[tuple[str, str], dict[str, Release]] = defaultdict(dict)
        self._by_source: dict[Source, dict[str, Release]] = defaultdict(dict)
        secret = folder / "secret"
        with writing(folder):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            self._lock = FileLock(folder / "lock")
            with self._lock:
                if not secret.exists() and not (self._path.exists() and self._path.stat().st_size):
                    write_file(self._path, [], 0o600)
                    write_file(secret, [secrets.token_bytes(_SECRET_BYTES)], 0o600)
                    for parent in folder.parents[:2]:
                        sync(parent)
                self._secret = secret.read_bytes() if secret.exists() else b""
        if len(self._secret) != _SECRET_BYTES:
            raise self._damaged()

    def _damaged(self) -> UnskippableError:
        return UnskippableError(
            f"the secret or the ledger in {self.folder} is missing or damaged, so the privacy that has been spent is "
            "not known. Restore them."
        )

    def key(self, *purpose: object) -> bytes:
        return key_for(self._secret, *purpose)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Inside, the record is up to date and nobody else adds to it. Afterwards it is safe on disk."""
        with writing(self._path), self._lock:
            if not self._path.exists() or self._path.stat().st_size < self._read_to:
                raise self._damaged()
            with self._path.open("r+b") as self._file:
                self._catch_up()
                yield
                self._file.flush()
                os.fsync(self._file.fileno())  # also for a replay: the line's writer may have died before its own

    def _catch_up(self) -> None:
        self._file.seek(self._read_to)
        for line in self._file.readlines():
            seal, _, text = line.decode(errors="replace").rstrip("\n").partition(" ")
            if seal == self._seal_for(text):
                fields = json.loads(text)
                sources = tuple(Source(*source) for source in fields["sources"])
                self._add(Release(**fields | {"steps": Steps(*fields["steps"]), "sources": sources}), seal)
                self._read_to += len(line) + (0 if line.endswith(b"\n") else self._file.write(b"\n"))
            elif line.endswith(b"\n"):
                raise self._damaged()
            else:  # a crash cut it short, so it was never released
                self._file.truncate(self._file.seek(self._read_to))

    def _seal_for(self, text: str) -> str:
        return self.key("seal", self._seal, text).hex()[:16]

    def _add(self, release: Release, seal: str) -> None:
        self._seal = seal
        self.releases.setdefault(release.mark, release)
        self.following[release.after] = release
        self._by_client[release.run, release.client][release.mark] = release
        for source in release.sources:
            self._by_source[source].setdefault(release.mark, release)

    def record(self, release: Release) -> None:
        """Inside `held`."""
        in_sources = all(release.mark in self._by_source[source] for source in release.sources)
        if not (in_sources and release.mark in self._by_client[release.run, release.client]):
            seal = self._seal_for(text := json.dumps(release._asdict()))
            self._read_to += self._file.write(f"{seal} {text}\n".encode())
            self._add(release, seal)

    def of_client(self, release: Release) -> list[Release]:
        """This one, all of its client's in its run, and those of any run that its state goes back to."""
        found, mark = self._by_client[release.run, release.client] | {release.mark: release}, release.after
        while mark:
            mark = found.setdefault(mark, self.releases[mark]).after
        return list(found.values())

    def spent(self, source: Source, delta: float, more: Iterable[Release] = ()) -> float:
        """The data set's ε over all jobs, with `more` as if they had been recorded."""
        found: dict[str, Release] = {}
        for other, releases in self._by_source.items():
            if source.overlaps(other):
                found = releases | found
        splits: dict[str, dict[str, list[Steps]]] = defaultdict(lambda: defaultdict(list))
        for release in ({release.mark: release for release in more} | found).values():
            splits[release.split][release.client].append(release.steps)
        histories = (map(accountant.history_of, splits[split].values()) for split in sorted(splits))
        return accountant.epsilon_of_data(histories, delta)
