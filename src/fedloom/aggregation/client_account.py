"""Where the master's random numbers for client-level privacy come from, and what its rounds have cost."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

import torch

from fedloom.aggregation.ledger import Mechanism, NoisyRound, RunLedger, damaged
from fedloom.aggregation.part import Forking
from fedloom.aggregation.reducer import RunAccess
from fedloom.config.job import Job
from fedloom.config.training import Privacy
from fedloom.dpsgd import accountant
from fedloom.dpsgd.accountant import History, Steps
from fedloom.errors import Finished
from fedloom.model.noise import key_for
from fedloom.model.tensors import Tensors
from fedloom.system.state_folder import SECRET, SECRET_BYTES, find_privacy_folder, privacy_folder

# Names in the server's state.
#: The sampling rate, the noise and the expected cohort, fixed in round 1.
TERMS = "privacy-terms"
#: A mark of the secret, the ε spent, and the number of releases: by these a checkpoint knows its secret and ledger.
SEAL = "privacy-seal"
#: A simulation's rounds so far, as rows of a rate, a noise and a count. A fork may go on with other terms.
_SIMULATED_ROUNDS = "privacy-simulated-rounds"

#: Gives the ε of a history at a δ.
Accountant = Callable[[History, float], float]

log = logging.getLogger("fedloom")


class ClientAccount(ABC):
    """In each method, `state` is the server's."""

    #: The name of its ε in a metrics line.
    figure: str

    def __init__(self, job: Job, settings: Privacy, epsilon_of: Accountant) -> None:
        self._job = job
        self._settings = settings
        self._epsilon_of = epsilon_of

    @abstractmethod
    def open(self, run: RunAccess) -> None:
        """Changes nothing if it refuses the run."""

    @abstractmethod
    def copy_into_fork(self, fork: Forking) -> None:
        """Copy what is kept beside the checkpoints."""

    @abstractmethod
    def cohort_key(self, round: int) -> bytes:
        """The key of the round's sample."""

    @abstractmethod
    def affords(self, state: Tensors, round: int, terms: Mechanism) -> bool:
        """Whether the budget lets this round begin."""

    @abstractmethod
    def pay(self, round: int, terms: Mechanism, *release: object) -> bytes:
        """Gives the key of a release's noise, or raises `Finished`. `release` is all that tells it from any other."""

    @abstractmethod
    def close_round(self, state: Tensors, terms: Mechanism) -> float:
        """Note in the state that the round counts. Gives the ε so far."""


class SecretAccount(ClientAccount):
    """Its secret and its ledger lie in the state folder, which a resume never rolls back."""

    figure = "epsilon"

    def open(self, run: RunAccess) -> None:
        if run.rounds_done:  # check it before anything is moved
            _read_ledger(self._job, find_privacy_folder(run.folder / "privacy"), run.rounds_done, run.state)
        folder = privacy_folder(run.folder / "privacy")
        self._secret, self.ledger = _read_ledger(self._job, folder, run.rounds_done, run.state)

    def copy_into_fork(self, fork: Forking) -> None:
        """The fork gets what was spent up to its round, and a secret of its own: it must share no sample or noise."""
        first_folder = find_privacy_folder(fork.first_folder / "privacy")
        _, first = _read_ledger(fork.first_job, first_folder, fork.round, fork.state)
        ledger = RunLedger(privacy_folder(fork.folder / "privacy"))
        with ledger.held():
            ledger.record(release for release in first.releases if release.round <= fork.round)

    def cohort_key(self, round: int) -> bytes:
        return key_for(self._secret, "cohort", round)

    def affords(self, state: Tensors, round: int, terms: Mechanism) -> bool:
        return self.ledger.covers(round) or self._has_room(round, terms)

    def _has_room(self, round: int, terms: Mechanism) -> bool:
        budget = self._settings.epsilon
        return not budget or self._epsilon_of(self.ledger.history_with(round, terms), self._settings.delta) <= budget

    def pay(self, round: int, terms: Mechanism, *release: object) -> bytes:
        key = key_for(self._secret, "noise", round, *terms, *release)
        mark = key_for(self._secret, "ledger", key.hex()).hex()
        with self.ledger.held():
            if not self.ledger.covers(round, mark):
                if not self._has_room(round, terms):
                    raise Finished("privacy budget")
                self.ledger.record([NoisyRound(round, terms, mark)])
        return key

    def close_round(self, state: Tensors, terms: Mechanism) -> float:
        spent = self._epsilon_of(self.ledger.history(), self._settings.delta)
        state[SEAL] = torch.tensor([_mark_of(self._secret), spent, len(self.ledger.releases)], dtype=torch.float64)
        return spent


class SimulatedAccount(ClientAccount):
    """For `privacy.seed`. Anyone can compute its noise, so it protects nobody, and needs no secret and no ledger."""

    figure = "simulated_epsilon"

    def key(self, *purpose: object) -> bytes:
        """The job's seed is in it too, so that a sweep over that seed gets independent runs."""
        return key_for(f"simulation {self._settings.seed} {self._job.seed}".encode(), *purpose)

    def open(self, run: RunAccess) -> None:
        log.warning("with privacy.seed, this run is a simulation: anyone can take its noise off, so it is not private")

    def copy_into_fork(self, fork: Forking) -> None:
        """The checkpoint has all."""

    def cohort_key(self, round: int) -> bytes:
        return self.key("cohort", round)

    def affords(self, state: Tensors, round: int, terms: Mechanism) -> bool:
        budget = self._settings.epsilon
        return not budget or self._epsilon_of(self._history_with(state, terms), self._settings.delta) <= budget

    def pay(self, round: int, terms: Mechanism, *release: object) -> bytes:
        """The draws do not depend on the sum, so runs that differ in other keys meet the same noise."""
        return self.key("noise", round)

    def close_round(self, state: Tensors, terms: Mechanism) -> float:
        history = self._history_with(state, terms)
        spent = self._epsilon_of(history, self._settings.delta)
        state[_SIMULATED_ROUNDS] = torch.tensor(history, dtype=torch.float64)
        return spent

    def _history_with(self, state: Tensors, terms: Mechanism) -> History:
        rows = state[_SIMULATED_ROUNDS].tolist() if _SIMULATED_ROUNDS in state else []
        earlier = [Steps(rate, noise, int(count)) for rate, noise, count in rows]
        return accountant.history_of([*earlier, Steps(terms.rate, terms.noise, 1)])


def _mark_of(secret: bytes) -> int:
    return int.from_bytes(key_for(secret, "seal")[:4])


def _read_ledger(job: Job, folder: Path, rounds_done: int, state: Tensors) -> tuple[bytes, RunLedger]:
    """The secret and the ledger. Raises unless they are those that the checkpoint with this `state` was made with."""
    secret = (folder / SECRET).read_bytes()
    seal = state[SEAL].tolist() if SEAL in state else []
    if len(secret) != SECRET_BYTES or (seal and seal[0] != _mark_of(secret)):
        raise damaged(folder / SECRET)
    ledger = RunLedger(folder)
    releases = seal[2] if seal else 0
    if len(ledger.releases) < releases or not all(map(ledger.covers, range(1, rounds_done + 1))):
        raise damaged(ledger.path)
    if TERMS in state:  # a ledger that has just been moved has no checksum yet
        rate, noise, _ = state[TERMS].tolist()
        first = job.fork.round + 1 if job.fork else 1
        for round in range(first, rounds_done + 1):
            if ledger.rounds[round].rate < rate or ledger.rounds[round].noise > noise:
                raise damaged(ledger.path)
    return secret, ledger
