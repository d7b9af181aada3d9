"""Client-level differential privacy (McMahan et al. 2018): secret sampling, clipped deltas, Gaussian noise."""

from collections.abc import Callable
from pathlib import Path

import torch

from fedloom.aggregation.formats import UploadFormat
from fedloom.aggregation.ledger import Mechanism, NoisyRound, RunLedger, damaged
from fedloom.aggregation.part import DELTA, Forking, Need, Uploads
from fedloom.aggregation.reducer import Reducer, RunAccess
from fedloom.aggregation.sums import Update
from fedloom.aggregation.transforms.clip import clip_norm
from fedloom.algorithm import Algorithm, Client, Server
from fedloom.config.job import Job
from fedloom.config.training import Aggregate, Privacy
from fedloom.dpsgd import accountant
from fedloom.errors import Finished, InputError
from fedloom.model.flat import FlatModel, sendable
from fedloom.model.noise import add_noise, digest, key_for, uniform
from fedloom.model.tensors import Tensors, memory_of
from fedloom.system.state_folder import SECRET, SECRET_BYTES, find_privacy_folder, privacy_folder

#: The sampling rate, the noise and the expected cohort, fixed in round 1.
TERMS = "privacy-terms"
#: A mark of the secret, the ε spent, and the number of releases: by these a checkpoint knows its secret and ledger.
SEAL = "privacy-seal"


class NoisyMean(Reducer):
    """Its secret and its ledger lie in the state folder, which a resume never rolls back."""

    key = "privacy"
    needs = Need.DELTAS | Need.SINGLE_DELTAS | Need.EQUAL_WEIGHTS | Need.NO_OTHER_UPLOADS
    reduces = ("mean",)

    def __init__(self, job: Job, format: UploadFormat, settings: Privacy) -> None:
        super().__init__(job, format, Aggregate(), bound=None)
        self._settings = settings

    def check_model(self, model: Callable[[], FlatModel]) -> None:
        kept = {tensor.data_ptr() for tensor in model().named("local").values()}
        for name, layer in model().module.train().named_modules():
            statistics = getattr(layer, "running_mean", None)
            if layer.training and statistics is not None and statistics.data_ptr() not in kept:
                raise InputError(
                    f"privacy does not cover the statistics of the layer '{name}'. Use GroupNorm or LayerNorm."
                )

    def check_upload(self, client: Client, upload: Tensors) -> None:
        if not all(torch.equal(upload[role], kept) for role, kept in _unchanged(client.message).items()):
            raise InputError("privacy does not cover buffers, and training changed one. Make it persistent=False.")

    def check_new_run(self) -> None:
        if self._settings.delta < accountant.LEAST_DELTA:
            raise InputError(f"privacy.delta is too small to account for. Set it to {accountant.LEAST_DELTA:g}.")

    def open(self, run: RunAccess) -> None:
        super().open(run)
        if run.rounds_done:  # check it before anything is moved
            _read_ledger(self.job, find_privacy_folder(run.folder / "privacy"), run.rounds_done, run.state)
        folder = privacy_folder(run.folder / "privacy")
        self._secret, self.ledger = _read_ledger(self.job, folder, run.rounds_done, run.state)

    def copy_into_fork(self, fork: Forking) -> list[Path]:
        """The fork gets what was spent up to its round, and a secret of its own: it must share no sample or noise."""
        first_folder = find_privacy_folder(fork.first_folder / "privacy")
        _, first = _read_ledger(fork.first_job, first_folder, fork.round, fork.state)
        ledger = RunLedger(privacy_folder(fork.folder / "privacy"))
        with ledger.held():
            ledger.record(release for release in first.releases if release.round <= fork.round)
        return []

    def _key(self, *purpose: object) -> bytes:
        return key_for(self._secret, *purpose)

    def _terms(self, server: Server) -> tuple[Mechanism, float]:
        """The run's terms, and its expected cohort."""
        if TERMS not in server.state:
            settings = self._settings
            wanted = self.job.clients_per_round
            clients = len(server.clients)
            settings.check_delta(clients)
            rate = wanted / clients if isinstance(wanted, int) else wanted
            if rate > 1:
                raise InputError(f"clients_per_round is {wanted}, but the workers hold {clients} clients. Lower it.")
            noise = settings.noise
            if noise is None:
                noise = accountant.noise_for(settings.epsilon or 0, rate, settings.rounds or 1, settings.delta)
            server.state[TERMS] = torch.tensor([rate, noise, rate * clients], dtype=torch.float64)
        rate, noise, expected = server.state[TERMS].tolist()
        return Mechanism(rate, noise), expected

    def _affords(self, server: Server, round: int, mark: str | None = None) -> bool:
        budget = self._settings.epsilon
        terms, _ = self._terms(server)
        if not budget or self.ledger.covers(round, mark):
            return True
        return self.ledger.spent_after(round, terms, self._settings.delta) <= budget

    def opening_line(self) -> dict[str, float]:
        return {"epsilon": 0.0}

    def exhausted(self, server: Server, round: int) -> bool:
        return round > 1 and not self._affords(server, round)

    def select(self, server: Server, algorithm: Algorithm) -> list[str]:
        if not self._affords(server, server.round):
            raise Finished("privacy budget")
        draws = uniform(self._key("cohort", server.round), len(server.clients))
        chosen = (draws < self._terms(server)[0].rate).nonzero().view(-1)
        return [server.clients[index] for index in chosen.tolist()]

    def begin(self, uploads: Uploads) -> None:
        self._total = torch.zeros(uploads[DELTA].size, dtype=uploads[DELTA].dtype)

    def add(self, update: Update) -> None:
        delta = update.tensors[DELTA]
        clip_norm(delta, self._settings.clip)
        self._total += delta

    def finish(self, mean: Tensors, server: Server) -> Tensors:
        terms, expected = self._terms(server)
        total = self._total
        del self._total
        # The same draws on another sum would give their difference away, and at another scale the sum itself.
        key = self._key("noise", server.round, *terms, self._settings.clip, digest([memory_of(total)]))
        mark = self._key("ledger", key.hex()).hex()
        with self.ledger.held():
            if not self._affords(server, server.round, mark):
                raise Finished("privacy budget")
            if not self.ledger.covers(server.round, mark):
                self.ledger.record([NoisyRound(server.round, terms, mark)])
        add_noise(total, terms.noise * self._settings.clip, key)
        spent = self.ledger.spent(self._settings.delta)
        server.state[SEAL] = torch.tensor(
            [_mark_of(self._secret), spent, len(self.ledger.releases)], dtype=torch.float64
        )
        server.log |= {"epsilon": spent, "noise": terms.noise}
        return {DELTA: total.div_(expected)} | _unchanged(server.state)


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


def _unchanged(model: Tensors) -> Tensors:
    """The uploads that leave a model's buffers as they are. The noise does not cover them."""
    buffers = {"buffers": sendable(model["buffers"])} if "buffers" in model else {}
    return buffers | ({"counters": model["counters"]} if "counters" in model else {})
