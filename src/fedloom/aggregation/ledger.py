"""What a run with client-level privacy has released. It outlives checkpoints, and the run's copies share it."""

import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from fedloom.dpsgd import accountant
from fedloom.dpsgd.accountant import History, Steps
from fedloom.errors import InputError
from fedloom.system.files import read_sealed, write_sealed, writing
from fedloom.system.locks import exclusive_lock
from fedloom.system.state_folder import LEDGER

_MARK_DIGITS = 64


class Mechanism(NamedTuple):
    """One look at a Poisson sample, through Gaussian noise."""

    rate: float
    noise: float

    def together_with(self, other: "Mechanism | None") -> "Mechanism":
        """A round's releases share one sample, so they are a single look with less noise."""
        if other is None:
            return self
        return Mechanism(max(self.rate, other.rate), (self.noise**-2 + other.noise**-2) ** -0.5)


class NoisyRound(NamedTuple):
    round: int
    terms: Mechanism
    #: A keyed hash of the sum and its noise, by which a replay is told from a new release.
    mark: str


def damaged(path: Path) -> InputError:
    return InputError(
        f"{path} is missing or damaged, so the privacy that has been spent is not known. Restore it, or start again "
        "with --overwrite."
    )


class RunLedger:
    """A line for each distinct release. The file `end` has the size and the checksum of the lines that count."""

    def __init__(self, folder: Path) -> None:
        """Changes nothing."""
        self.path = folder / LEDGER
        self._end_file = folder / "end"
        self._read()

    def _read_end(self) -> dict[str, int] | None:
        try:
            return read_sealed(self._end_file)
        except FileNotFoundError:  # nothing has been added since the ledger was made or moved
            return None
        except (OSError, ValueError, TypeError):
            raise damaged(self._end_file) from None

    def _read(self) -> None:
        end = self._read_end()
        content = self.path.read_bytes() if self.path.exists() else b""
        if end:
            content = content[: end["size"]]  # a crash came before the rest was released
        self._end = {"size": len(content), "checksum": zlib.crc32(content)}
        if end and end != self._end:
            raise damaged(self.path)
        self.releases: list[NoisyRound] = []
        #: Each round's releases, taken together.
        self.rounds: dict[int, Mechanism] = {}
        self._marks: set[str] = set()
        for line in content.decode(errors="replace").splitlines():
            try:
                round, rate, noise, mark = line.split()
                release = NoisyRound(int(round), Mechanism(float(rate), float(noise)), mark)
            except ValueError:
                continue  # a line that a crash cut short was never released
            if not (0 < release.terms.rate <= 1 and release.terms.noise > 0):
                raise damaged(self.path)
            if len(mark) == _MARK_DIGITS:
                self._add(release)

    def _add(self, release: NoisyRound) -> None:
        self.releases.append(release)
        self.rounds[release.round] = release.terms.together_with(self.rounds.get(release.round))
        self._marks.add(release.mark)

    def covers(self, round: int, mark: str | None = None) -> bool:
        return round in self.rounds and (mark is None or mark in self._marks)

    def history(self, after: int = 0) -> History:
        return _history(terms for round, terms in self.rounds.items() if round > after)

    def history_with(self, round: int, terms: Mechanism) -> History:
        """What the history would be after one more release."""
        rounds = self.rounds | {round: terms.together_with(self.rounds.get(round))}
        return _history(rounds.values())

    @contextmanager
    def held(self) -> Iterator[None]:
        """Inside, the ledger is up to date, and no copy of the run adds to it."""
        with writing(self.path), exclusive_lock(self.path.with_name("lock")):
            size = self.path.stat().st_size if self.path.exists() else 0
            if size != self._end["size"]:
                self._read()
            yield

    def record(self, releases: Iterable[NoisyRound]) -> None:
        """Inside `held`. They are safe on disk on return."""
        text = b""
        for release in releases:
            text += f"\n{release.round} {release.terms.rate!r} {release.terms.noise!r} {release.mark}".encode()
            self._add(release)
        with self.path.open("ab") as file:
            file.truncate(self._end["size"])
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        self._end = {"size": self._end["size"] + len(text), "checksum": zlib.crc32(text, self._end["checksum"])}
        write_sealed(self._end_file, self._end)


def _history(rounds: Iterable[Mechanism]) -> History:
    return accountant.history_of(Steps(terms.rate, terms.noise, 1) for terms in rounds)
