"""Client-level privacy with no trusted master: the sites clip, and each adds a share of the noise under its masks.

A round is one secure sum, at a scale that follows from public numbers, and nothing of the clients travels beside it.
The master knows the cohort, so a sample makes no round cheaper. `worker/noisy_sum.py` is a site's half.
"""

import logging
import secrets
from collections.abc import Sequence
from functools import cached_property, partial

from fedloom.aggregation.absences import Absences
from fedloom.aggregation.client_privacy import ClientPrivacy, unchanged_buffers
from fedloom.aggregation.ledger import Mechanism
from fedloom.aggregation.noise_in_shares import SLOTS, Clipping, RoundNoise
from fedloom.aggregation.part import DELTA, Part, Uploads
from fedloom.aggregation.reducers.secure import KEY, SecureMean
from fedloom.aggregation.secure_sums import SecureSums
from fedloom.aggregation.transforms.codec import Codec
from fedloom.aggregation.work import Asker, Request, Sum
from fedloom.algorithm import Algorithm, ClientResult, Server, Updates
from fedloom.errors import FedloomError, Finished
from fedloom.privacy import skellam
from fedloom.secure import messages
from fedloom.secure.figures import Unmasked
from fedloom.system.text import some_of

log = logging.getLogger("fedloom")


class MaskedNoisyMean(ClientPrivacy, SecureMean):
    epsilon_of = staticmethod(skellam.epsilon)

    @cached_property
    def _absences(self) -> Absences:
        return Absences()

    def compress_with(self, codec: Codec) -> None:
        """The noise needs all 32 bits, so only downloads can be compressed."""

    def check_uploads(self, uploads: Uploads) -> None:
        Part.check_uploads(self, uploads)

    def first_terms(self, clients: int) -> Mechanism:
        return Mechanism(rate=1.0, noise=skellam.noise_of(self.settings))

    def select(self, server: Server, algorithm: Algorithm) -> list[str]:
        if not self.affords(server, server.round):
            raise Finished("privacy budget")
        self._terms = self.terms(server)
        return super().select(server, algorithm)

    def orders(self, cohort: int) -> bytes:
        return Clipping(bound=self.clip(), cohort=cohort).model_dump_json().encode()

    def collect(self, round: int, requests: Sequence[Request], sites: Asker) -> Sum:
        [request] = requests
        delta = self.format.uploads(round)[DELTA]
        noise = RoundNoise(self.settings, Clipping.model_validate_json(request.work[0].step), delta.size)
        sums = self._sums(round, request, sites)
        unmasked = sums.run(partial(self._unmask, round, sums, noise))
        total = sums.total()
        absent = some_of([work.site.ids[0] for work in total.missing])
        if unmasked is None:
            raise FedloomError(
                f"round {round} has {len(sums.members)} sites, and {KEY} needs {self.min_sites}. Missing: the site "
                f"or sites of {absent}. Bring them back or raise round.timeout, then run the job again to resume."
            )
        if self._absences.news(total):
            log.warning("round %d closed without the site or sites of %s", round, absent)
        mean, self._share = noise.read(unmasked, delta.dtype)
        self._tensors = {DELTA: mean}
        total.clients = [ClientResult(client, 0, 0) for result in total.results for client in result.work.clients]
        return total

    def _unmask(self, round: int, sums: SecureSums, noise: RoundNoise) -> Unmasked:
        if any(result.message.budget_spent for result in sums.total().results):
            log.warning("a site has spent its privacy.epsilon or its budget, in this run and in earlier ones together")
            raise Finished("privacy budget")

        def pay() -> None:
            """The sites draw new noise for each upload, so no attempt is a free replay of another."""
            self.run.check_folder()
            self.account.pay(round, self._terms, secrets.token_hex(16))

        settled = noise.settled(max(len(sums.members), self.min_sites), self.min_sites)
        return sums.unmask(messages.DELTA, SLOTS, noise.words, settled, before_uploads=pay)

    def updates(self, total: Sum, server: Server) -> Updates | None:
        tensors = self._tensors
        self._tensors = {}
        if self.adaptive:
            self.adapt_clip(server, self._share)
        self.close_round(server)
        return Updates([], tensors | unchanged_buffers(server.state))
