"""What the reducers of client-level privacy share, whether the master adds the noise or the sites do."""

from collections.abc import Callable
from pathlib import Path

import torch

from fedloom.aggregation import adaptive_clip
from fedloom.aggregation.client_account import TERMS, Accountant, ClientAccount, SecretAccount, SimulatedAccount
from fedloom.aggregation.formats import UploadFormat
from fedloom.aggregation.ledger import Mechanism
from fedloom.aggregation.part import Forking, Need
from fedloom.aggregation.reducer import Reducer, RunAccess
from fedloom.algorithm import Client, Server
from fedloom.config.job import Job
from fedloom.config.training import AdaptiveClip, Aggregate, Privacy
from fedloom.dpsgd import accountant
from fedloom.errors import InputError
from fedloom.model.flat import FlatModel, sendable
from fedloom.model.tensors import Tensors


class ClientPrivacy(Reducer):
    """It keeps the account and the clipping bound, and refuses what no noise on the deltas would cover."""

    key = "privacy"
    needs = Need.DELTAS | Need.SINGLE_DELTAS | Need.EQUAL_WEIGHTS | Need.NO_OTHER_UPLOADS
    reduces = ("mean",)
    epsilon_of: Accountant = staticmethod(accountant.epsilon)

    def __init__(self, job: Job, format: UploadFormat, settings: Privacy) -> None:
        super().__init__(job, format, Aggregate(), bound=None)
        self.settings = settings
        self.adaptive = settings.clip if isinstance(settings.clip, AdaptiveClip) else None
        self.account: ClientAccount
        if settings.is_simulated:
            self.account = SimulatedAccount(job, settings, self.epsilon_of)
        else:
            self.account = SecretAccount(job, settings, self.epsilon_of)

    def check_model(self, model: Callable[[], FlatModel]) -> None:
        kept = {tensor.data_ptr() for tensor in model().named("local").values()}
        for name, layer in model().module.train().named_modules():
            statistics = getattr(layer, "running_mean", None)
            if layer.training and statistics is not None and statistics.data_ptr() not in kept:
                raise InputError(
                    f"privacy does not cover the statistics of the layer '{name}'. Use GroupNorm or LayerNorm."
                )
            tallies = [getattr(layer, tally) for tally in getattr(layer, "fedloom_tallies", ())]
            if any(sums.numel() and sums.data_ptr() not in kept for sums in tallies):
                raise InputError(
                    "client-level privacy does not cover the sums by which csv scales its columns. Give each numeric "
                    "column's [centre, spread] in task.scale, or set task.standardize: false."
                )

    def check_upload(self, client: Client, upload: Tensors) -> None:
        if not all(torch.equal(upload[role], kept) for role, kept in unchanged_buffers(client.message).items()):
            raise InputError("privacy does not cover buffers, and training changed one. Make it persistent=False.")

    def check_new_run(self) -> None:
        super().check_new_run()
        if self.settings.delta < accountant.LEAST_DELTA:
            raise InputError(f"privacy.delta is too small to account for. Set it to {accountant.LEAST_DELTA:g}.")

    def open(self, run: RunAccess) -> None:
        super().open(run)
        self.account.open(run)

    def copy_into_fork(self, fork: Forking) -> list[Path]:
        self.account.copy_into_fork(fork)
        return super().copy_into_fork(fork)

    def first_terms(self, clients: int) -> Mechanism:
        """The terms for a roster of so many clients. The run keeps them from its first round on."""
        raise NotImplementedError

    def terms(self, server: Server) -> Mechanism:
        if TERMS not in server.state:
            clients = len(server.clients)
            self.settings.check_delta(clients)
            rate, noise = self.first_terms(clients)
            server.state[TERMS] = torch.tensor([rate, noise, rate * clients], dtype=torch.float64)
        rate, noise, _ = server.state[TERMS].tolist()
        return Mechanism(rate, noise)

    def affords(self, server: Server, round: int) -> bool:
        return self.account.affords(server.state, round, self.terms(server))

    def exhausted(self, server: Server, round: int) -> bool:
        return round > 1 and not self.affords(server, round)

    def opening_line(self) -> dict[str, float]:
        line = {self.account.figure: 0.0}
        if self.adaptive:
            line["clip"] = self.adaptive.start
        return line

    def clip(self) -> float:
        """The bound on the deltas' norms in the round that is open, or that comes next."""
        return float(self.run.state.get(adaptive_clip.BOUND, self.settings.bound))

    def adapt_clip(self, server: Server, share: float) -> None:
        """`share` of the round's cohort was within the bound, as the noisy votes have it."""
        assert self.adaptive is not None
        server.log["clip"] = self.clip()
        bound = adaptive_clip.next_bound(self.adaptive, self.clip(), share)
        server.state[adaptive_clip.BOUND] = torch.tensor(bound, dtype=torch.float64)

    def close_round(self, server: Server) -> None:
        terms = self.terms(server)
        spent = self.account.close_round(server.state, terms)
        server.log |= {self.account.figure: spent, "noise": terms.noise}


def unchanged_buffers(model: Tensors) -> Tensors:
    """The uploads that leave a model's buffers as they are. The noise does not cover them."""
    buffers = {"buffers": sendable(model["buffers"])} if "buffers" in model else {}
    return buffers | ({"counters": model["counters"]} if "counters" in model else {})
