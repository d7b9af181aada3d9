"""A site's half of client-level privacy under masks: it clips its clients' deltas, and adds a share of the noise.

It takes the master for a liar. What it says beside the masked sum follows from the work and from its ledger alone.
"""

import logging
import secrets
from pathlib import Path

import numpy as np

from fedloom.aggregation.client_account import SimulatedAccount
from fedloom.aggregation.ledger import Mechanism, NoisyRound, RunLedger
from fedloom.aggregation.masked_noisy_mean import MaskedNoisyMean
from fedloom.aggregation.noise_in_shares import CLIENTS, Clipping, RoundNoise
from fedloom.aggregation.part import DELTA
from fedloom.aggregation.work import trained_clients
from fedloom.config.training import Privacy
from fedloom.privacy import skellam
from fedloom.protos import control_pb2 as pb
from fedloom.secure.client import SumBudget
from fedloom.secure.figures import Figure, Misfit, pack
from fedloom.secure.messages import Terms
from fedloom.system.files import writing
from fedloom.worker.executor import Executor
from fedloom.worker.work import MasterProxy

log = logging.getLogger("fedloom")


class SpentSums:
    """A site's ledger of its uploads, over all runs. With `privacy.epsilon`, it is the site's own limit."""

    def __init__(self, folder: Path, settings: Privacy, site_budget: SumBudget | None = None) -> None:
        with writing(folder):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        self._ledger = RunLedger(folder)
        self._settings = settings
        self._site_budget = site_budget
        self._terms = Mechanism(rate=1.0, noise=skellam.noise_of(settings))

    def _has_room(self) -> bool:
        history = self._ledger.history_with(len(self._ledger.releases) + 1, self._terms)
        budget = self._settings.epsilon
        return not budget or skellam.epsilon(history, self._settings.delta) <= budget

    def has_room(self) -> bool:
        if self._site_budget and not self._site_budget.has_room(self._terms.noise):
            return False
        with self._ledger.held():
            return self._has_room()

    def pay(self) -> None:
        with self._ledger.held():
            if not self._has_room():
                raise Misfit("another upload would spend more than privacy.epsilon. Run the job again to end the run")
            if self._site_budget:
                self._site_budget.pay(self._terms.noise)
            self._ledger.record([NoisyRound(len(self._ledger.releases) + 1, self._terms, secrets.token_hex(32))])


class NoisySum:
    """What a site adds to one round's sum."""

    def __init__(self, reducer: MaskedNoisyMean, work: pb.Work, folder: Path, budget: SumBudget | None = None) -> None:
        """`folder` is for the site's ledger. Raises `Misfit` for work that does not fit the job."""
        if work.kind != pb.Work.TRAIN or not work.clients:
            raise Misfit("under client-level privacy, the site gives nothing but the noisy sum of its clients' deltas")
        try:
            clipping = Clipping.model_validate_json(work.step)
        except ValueError:
            raise Misfit("the master's work has no bound for the deltas") from None
        size = reducer.format.uploads(work.round)[DELTA].size
        self._noise = RoundNoise(reducer.settings, clipping, size)
        self._sum = skellam.ClippedSum(size, self._noise.bound, self._noise.vote)
        self._work = work
        self._ledger = None
        self._simulated_key = b""
        if isinstance(reducer.account, SimulatedAccount):
            self._simulated_key = reducer.account.key("share", work.round, *work.clients[:1])
        else:
            self._ledger = SpentSums(folder, reducer.settings, budget)

    def is_affordable(self) -> bool:
        return self._ledger is None or self._ledger.has_room()

    def train(self, executor: Executor, master: MasterProxy) -> None:
        """A client that is empty, diverges or raises adds nothing, and only the site's own log says so."""
        work = self._work
        size = executor.plan.group_size(work.round) or 1
        for at in range(0, len(work.clients), size):
            piece = pb.Work(
                kind=work.kind, round=work.round, announce=work.announce, clients=work.clients[at : at + size]
            )
            output = executor.run(piece, master)
            for index in range(len(trained_clients(output.result))):
                self._sum.add(output.upload[f"{index}/{DELTA}"])
            for report in output.result.clients:
                if report.outcome in (pb.ClientReport.RAISED, pb.ClientReport.NOT_FINITE):
                    log.warning("the client %r adds nothing: %s", report.client, report.error or "it has diverged")

    def encode(self, terms: Terms) -> np.ndarray:
        """Each upload is paid for, and has new noise. Noise that two sums shared would cancel in their difference."""
        scale, mean = self._noise.share(terms)
        words = pack(terms, {CLIENTS: Figure("whole", len(self._work.clients))}, self._noise.words)
        if self._ledger:
            self._ledger.pay()
        self._sum.write(words[terms.head :], scale, mean, self._simulated_key or secrets.token_bytes(32))
        return words
