"""Client-level differential privacy (McMahan et al. 2018): secret sampling, clipped deltas, Gaussian noise."""

import torch

from fedloom.aggregation import adaptive_clip
from fedloom.aggregation.client_account import TERMS
from fedloom.aggregation.client_privacy import ClientPrivacy, unchanged_buffers
from fedloom.aggregation.ledger import Mechanism
from fedloom.aggregation.part import DELTA, Uploads
from fedloom.aggregation.sums import Update
from fedloom.aggregation.transforms.clip import clip_norm
from fedloom.algorithm import Algorithm, Server
from fedloom.dpsgd import accountant
from fedloom.errors import Finished, InputError
from fedloom.model.noise import add_noise, cipher_for, digest, uniform
from fedloom.model.tensors import Tensors, memory_of


class NoisyMean(ClientPrivacy):
    def first_terms(self, clients: int) -> Mechanism:
        settings = self.settings
        wanted = self.job.clients_per_round
        rate = wanted / clients if isinstance(wanted, int) else wanted
        if rate > 1:
            raise InputError(f"clients_per_round is {wanted}, but the workers hold {clients} clients. Lower it.")
        noise = settings.noise
        if noise is None:
            noise = accountant.noise_for(settings.epsilon or 0, rate, settings.rounds or 1, settings.delta)
        return Mechanism(rate, noise)

    def select(self, server: Server, algorithm: Algorithm) -> list[str]:
        if not self.affords(server, server.round):
            raise Finished("privacy budget")
        draws = uniform(self.account.cohort_key(server.round), len(server.clients))
        chosen = (draws < self.terms(server).rate).nonzero().view(-1)
        return [server.clients[index] for index in chosen.tolist()]

    def begin(self, uploads: Uploads) -> None:
        self._total = torch.zeros(uploads[DELTA].size, dtype=uploads[DELTA].dtype)
        self._votes = 0.0

    def add(self, update: Update) -> None:
        delta = update.tensors[DELTA]
        was_clipped = clip_norm(delta, self.clip())
        self._total += delta
        self._votes += -0.5 if was_clipped else 0.5

    def finish(self, mean: Tensors, server: Server) -> Tensors:
        terms = self.terms(server)
        _, _, expected = server.state[TERMS].tolist()
        clip = self.clip()
        total = self._total
        del self._total
        # A simulation may stand for another cohort. Its means then get as much noise as that cohort's would.
        notional = self.settings.cohort or expected
        dilution = expected / notional

        # The same draws on another sum would give their difference away, and at another scale the sum itself.
        release = (clip, digest([memory_of(total)]) + cipher_for(len(total)))
        if self.adaptive is None:
            key = self.account.pay(server.round, terms, *release)
            add_noise(total, terms.noise * clip * dilution, key)
        else:
            deviations = adaptive_clip.split_noise(terms.noise, notional)
            key = self.account.pay(server.round, terms, *release, self._votes, *deviations)
            add_noise(total, deviations.deltas * clip * dilution, key)
            self.adapt_clip(server, adaptive_clip.noisy_share(self._votes, deviations.votes * dilution, expected, key))
        self.close_round(server)
        return {DELTA: total.div_(expected)} | unchanged_buffers(server.state)
