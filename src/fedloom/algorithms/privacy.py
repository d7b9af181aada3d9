"""Client-level differential privacy (McMahan et al. 2018): secret sampling, clipped deltas, Gaussian noise."""

import hashlib
import hmac
import secrets
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedloom.algorithm import Server, Upload
from fedloom.algorithms import accounting
from fedloom.algorithms.aggregation import Mean
from fedloom.algorithms.weighting import Weight
from fedloom.config.job import Job
from fedloom.errors import Finished, InputError
from fedloom.model.flat import sendable
from fedloom.model.tensors import Tensors, memory_of
from fedloom.system.files import write_file

_SECRET_BYTES = 32
_DRAWS_AT_ONCE = 1 << 18
#: The sampling rate, the noise and the expected cohort, fixed in round 1.
_TERMS = "privacy-terms"


def _uniform(key: bytes, count: int) -> Tensor:
    """Numbers in (0, 1) from SHAKE-256. Workers know the job's seed, and torch's generator keeps 32 bits."""
    words = np.frombuffer(hashlib.shake_256(key).digest(8 * count), "<u8")
    return torch.from_numpy(((words >> 12) + 0.5) / 2**52)


def add_noise(total: Tensor, deviation: float, key: bytes) -> None:
    for index, part in enumerate(total.split(_DRAWS_AT_ONCE)):
        noise = torch.special.ndtri(_uniform(key + index.to_bytes(8, "little"), len(part)))
        part.copy_(noise.mul_(deviation).add_(part))


class Mechanism:
    """The master's half. Its secret and its ledger lie in `folder`, which a resume never rolls back."""

    def __init__(self, job: Job, folder: Path, rounds_done: int) -> None:
        assert job.privacy is not None
        self._job, self._settings = job, job.privacy
        self._ledger = accounting.Ledger(folder / "ledger")
        path = folder / "secret"
        if not rounds_done and not path.exists():
            folder.mkdir(mode=0o700, exist_ok=True)
            write_file(path, [secrets.token_bytes(_SECRET_BYTES)], mode=0o600)
        self._secret = path.read_bytes() if path.exists() else b""
        if len(self._secret) != _SECRET_BYTES or not all(map(self._ledger.covers, range(1, rounds_done + 1))):
            raise InputError(f"the secret or the ledger in {folder} is missing or damaged. Restore them to resume.")

    def _key(self, *purpose: object) -> bytes:
        return hmac.digest(self._secret, " ".join(map(str, purpose)).encode(), "sha256")

    def _terms(self, server: Server) -> tuple[accounting.Terms, float]:
        """The run's terms, and its expected cohort."""
        if _TERMS not in server.state:
            settings, wanted, clients = self._settings, self._job.clients_per_round, len(server.clients)
            rate = wanted / clients if isinstance(wanted, int) else wanted
            noise = settings.noise or accounting.noise_for(
                settings.epsilon or 0, rate, settings.delta, settings.rounds or 1
            )
            server.state[_TERMS] = torch.tensor([rate, noise, rate * clients], dtype=torch.float64)
        rate, noise, expected = server.state[_TERMS].tolist()
        return accounting.Terms(rate, noise), expected

    def affords(self, server: Server, round: int, digest: str | None = None) -> bool:
        budget, (terms, _) = self._settings.epsilon, self._terms(server)
        if not budget or self._ledger.covers(round, digest):
            return True
        return self._ledger.spent_after(round, terms, self._settings.delta) <= budget

    def select(self, server: Server) -> list[str]:
        if not self.affords(server, server.round):
            raise Finished("privacy budget")
        draws = _uniform(self._key("cohort", server.round), len(server.clients))
        chosen = (draws < self._terms(server)[0].rate).nonzero().view(-1)
        return [server.clients[index] for index in chosen.tolist()]

    def release(self, server: Server, total: Tensor) -> None:
        """Turn the sum of clipped deltas into the noisy mean, in place."""
        terms, expected = self._terms(server)
        # The same draws on another sum would give their difference away, and at another scale the sum itself.
        key = self._key(
            "noise", server.round, *terms, self._settings.clip, hashlib.sha256(memory_of(total)).hexdigest()
        )
        digest = self._key("ledger", key.hex()).hex()
        if not self.affords(server, server.round, digest):
            raise Finished("privacy budget")
        if not self._ledger.covers(server.round, digest):
            self._ledger.record(server.round, terms, digest)
        add_noise(total, terms.noise * self._settings.clip, key)
        total.div_(expected)
        server.log |= {"epsilon": self._ledger.spent(self._settings.delta), "noise": terms.noise}


class NoisyMean(Mean):
    """Takes clipped deltas. Buffers are not covered by the noise, so they never change."""

    def __init__(self, uploads: Mapping[str, Upload], mechanism: Mechanism, server: Server) -> None:
        self._mechanism, self._server = mechanism, server
        self._total = torch.zeros(uploads["parameters"].size, dtype=uploads["parameters"].dtype)

    def add(self, tensors: Tensors, weight: Weight) -> None:
        self._total += tensors["parameters"]

    def result(self) -> Tensors:
        self._mechanism.release(self._server, self._total)
        state, result = self._server.state, {"parameters": self._total}
        if "buffers" in state:
            result["buffers"] = sendable(state["buffers"])
        if "counters" in state:
            result["counters"] = state["counters"]
        return result
