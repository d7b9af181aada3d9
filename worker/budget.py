"""The site rule for `privacy.unit: example`. Each client's round is paid for in the site's ledger before it trains.

Its batches and its noise follow from the site's secret and from all that the master can choose. So an exact replay
gives the same upload and costs nothing, and any other request gets new noise and is charged.
"""

import itertools
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

from fedloom.aggregation.transforms.codec import RESIDUAL
from fedloom.dpsgd import accountant, rules
from fedloom.dpsgd.account import Account
from fedloom.dpsgd.held_out import tests_on_training_data
from fedloom.dpsgd.ledger import Ledger, Release
from fedloom.dpsgd.persons import Persons, other_unit
from fedloom.dpsgd.settings import task_settings, terms_of, training_settings
from fedloom.dpsgd.spending import DpSgd
from fedloom.errors import UnskippableError, user_code
from fedloom.model.loader import Loader
from fedloom.model.noise import digest, key_for, pieces_of
from fedloom.model.tensors import Tensors, memory_of, prefixed, tensors_in
from fedloom.protos import control_pb2 as pb
from fedloom.task import is_built_in, overrides
from fedloom.worker.job import Workload
from fedloom.worker.rules import SiteRule
from fedloom.worker.trainers.private_client import PrivateClient
from fedloom.worker.work import ClientOutput, MasterProxy, PreparedClient, WorkOutput

#: In a client's stored state: the mark of its last release. By it, a site notices that its ledger is not the run's.
_LAST_MARK = "privacy-mark"
_HASHED_AT_ONCE = 64
_MANY_CLIENTS = 1000

log = logging.getLogger("fedloom")


class RequestDigests:
    """What identifies the job and the data in the key of a client's noise. Stored ledgers depend on each of them."""

    def __init__(self, workload: Workload, task: dict[str, Any]) -> None:
        """`task` has the task's keys without its paths."""
        job = workload.job
        self._workload = workload
        self._data_digests: dict[str, str] = {}
        self.task = json.dumps([job.seed, task_settings(job, task)], sort_keys=True)
        self.training = training_settings(job)
        self.unit = workload.unit
        #: A digest of the job's other keys.
        self.terms = terms_of(job)

    def data(self, client: str) -> str:
        if client not in self._data_digests:
            self._data_digests[client] = self.of(self._workload.data(client))
        return self._data_digests[client]

    def of(self, data: Any) -> str:
        return digest(self._pieces_of_data(data))

    def _pieces_of_data(self, data: Any) -> Iterator[bytes | memoryview]:
        """The tensors that the model would get. A change in anything else shows when a replay's result differs."""
        if len(data) == 0:
            return
        if isinstance(data, Persons):
            yield from pieces_of({"persons": data.owners})
            data = data.rows
        task = self._workload.task
        batch_size = 1 if overrides(task, "collate") else _HASHED_AT_ONCE
        draws = ((indices, 0) for indices in torch.arange(len(data)).split(batch_size))
        loader = Loader(task, torch.device("cpu"), self._workload.job.cluster.loader_workers)
        for loaded in loader.load(data, draws):
            yield from pieces_of({str(place): tensor for place, tensor in enumerate(tensors_in(loaded.batch))})


class Budget(Protocol):
    """The limits that a site's releases are held to. A plain worker has other ones than a federation's site."""

    ledger: Ledger

    def label(self, release: Release) -> Release:
        """The release, with the fields that say which accounts it is charged to."""

    def overdrawn(self, release: Release) -> UnskippableError | None:
        """Why a limit does not allow the release, if one does not. The ledger is held meanwhile."""

    def refusal(self, error: UnskippableError) -> UnskippableError:
        """The error to raise for one whose text tells nothing of the data, and so may reach the master."""


def overdrawn_in_run(ledger: Ledger, dp_sgd: DpSgd, release: Release) -> UnskippableError | None:
    """The error if the client's releases in this run, up to this one, exceed `privacy.epsilon`."""
    limit = dp_sgd.settings.epsilon
    assert limit
    spent = accountant.epsilon((one.steps for one in ledger.of_client(release)), dp_sgd.settings.delta)
    if spent <= limit:
        return None
    if release.after:
        cure = f"To keep the model so far, run the job again with rounds={release.round - 1}"
    else:
        cure = "Raise it or privacy.noise, or take fewer steps in a round"
    told = "more" if dp_sgd.hides_sizes else f"{spent:.4g}"  # the figure would give the client's size away
    return UnskippableError(f"privacy.epsilon is {limit:g}, and this round would spend {told}. {cure}.")


def exceeds(ledger: Ledger, account: Account, split: str, release: Release, limit: float, delta: float) -> bool:
    """Whether the release would take the account past the limit. A replay is free."""
    if release.mark in ledger.releases:
        return False
    return not account.affords(split, release.client, release.steps, limit, delta)


def reserve(budget: Budget, release: Release) -> tuple[Release, UnskippableError | None]:
    """The release as it is recorded, or else why a limit does not allow it. The ledger must be held."""
    known = budget.ledger.releases.get(release.mark)
    if known:
        release = release._replace(approval=known.approval)
    overdrawn = budget.overdrawn(release)
    if not overdrawn:
        budget.ledger.record(release)
    return release, overdrawn


def loose_delta(workload: Workload, dp_sgd: DpSgd, key: str, delta: float) -> str:
    """Why the δ under this key is too large for the site's number of examples. Empty if it is not."""
    clients = len(workload.ids)
    if clients > _MANY_CLIENTS and delta * max(workload.sizes) * clients < 0.1:
        return ""  # it is far below the limit by the sizes that are known, so lazy clients need not all be made
    sizes = (len(workload.data(client)) for client in workload.ids)
    return rules.loose_delta(key, delta, sizes, hidden=dp_sgd.hides_sizes) or ""


class FolderBudget:
    """Outside a federation, `privacy.epsilon` limits all runs in the site's folder, since the master names the runs."""

    def __init__(self, folder: Path, seed: int, dp_sgd: DpSgd, digests: RequestDigests) -> None:
        self.ledger = Ledger(folder)
        self._seed = seed
        self._dp_sgd = dp_sgd
        # Under one split, an example stays in one client. Of all that decides that, a master chooses only the seed.
        self._split = f"{seed} {digest([digests.task.encode()])[:32]}"
        self._unit = digests.unit
        self._account: Account | None = None

    def label(self, release: Release) -> Release:
        return release._replace(split=self._split, unit=self._unit)

    def overdrawn(self, release: Release) -> UnskippableError | None:
        privacy = self._dp_sgd.settings
        if not privacy.epsilon:
            return None
        error = overdrawn_in_run(self.ledger, self._dp_sgd, release)
        if error:
            return error
        if self._account is None:
            self._account = self._open_account(release.run)
        if other := other_unit(self._account.units, self._unit):
            return UnskippableError(
                f"privacy.epsilon holds for all the runs of a site's folder together, and those were for each {other}. "
                "Keep that unit, or begin a new account with another cluster.site_dir."
            )
        if exceeds(self.ledger, self._account, self._split, release, privacy.epsilon, privacy.delta):
            return UnskippableError(
                f"privacy.epsilon is {privacy.epsilon:g} for all the runs of a site's folder together, and this "
                "round would spend more. To spend more on the same data, give privacy.noise and a larger "
                "privacy.epsilon, or begin a new account with another cluster.site_dir."
            )
        return None

    def _open_account(self, run: str) -> Account:
        def split_of(release: Release) -> str:
            # Other sites of this run may share the folder, with other keys for their tasks.
            seed = release.split.partition(" ")[0]
            if release.run == run and seed in ("", str(self._seed)):
                return self._split
            return release.split or f"run {release.run}"

        return self.ledger.account(split_of)

    def refusal(self, error: UnskippableError) -> UnskippableError:
        return error


class _Reserved(NamedTuple):
    """The release that has been paid for, for the client in training."""

    release: Release
    #: The key of the request. Each attempt's noise and mark follow from it.
    request_key: bytes
    attempt: int


class PrivacyLedgerRule(SiteRule):
    def __init__(self, workload: Workload, dp_sgd: DpSgd, digests: RequestDigests, budget: Budget) -> None:
        self._run = workload.run
        self._dp_sgd = dp_sgd
        self._delta = dp_sgd.settings.delta
        self._digests = digests
        self._budget = budget
        self._ledger = budget.ledger
        self._first_attempt = 0
        self._forget_spending(0)
        with self._ledger.held():  # it raises for damage, which is best known before the worker joins
            pass
        with user_code("counting the examples"):
            reason = loose_delta(workload, dp_sgd, "privacy.delta", self._delta)
        if reason:
            raise budget.refusal(UnskippableError(reason))
        if is_built_in(type(workload.task)) and tests_on_training_data(workload.task):
            reason = (
                "task.test: it holds a file that task.data trains on, or a copy of one, whose examples would spend two "
                "budgets. Test on other data."
            )
            raise budget.refusal(UnskippableError(reason))

    def start(self, tensors: Tensors) -> None:
        self._start_digest = digest(pieces_of(tensors))  # it covers the frozen tensors, and those that clients keep

    def begin_work(self, work: pb.Work, master: MasterProxy) -> MasterProxy:
        if work.round != self._round:  # work that has broken off was never released
            self._forget_spending(work.round)
        self._first_attempt = 0
        return master

    def _forget_spending(self, round: int) -> None:
        """What the next release tells of its clients' accounts."""
        self._round = round
        self._epsilon = 0.0
        self._exhausted = False

    def before_training(self, prepared: PreparedClient) -> None:
        """Pay for the round, and give the client its key. A failure or a delay then tells nothing for free."""
        client = prepared.client
        assert isinstance(client, PrivateClient)
        request_key = self._request_key(client, prepared.stored)
        wanted = self._wanted_release(client, prepared.stored)
        with self._ledger.held():
            self._check_past(wanted)
            request_key = self._under_same_terms(request_key, wanted)
            attempt = self._latest_attempt(request_key)
            release = self._reserve(wanted._replace(mark=mark_of(request_key, attempt)))
        self._reserved = _Reserved(release, request_key, attempt)
        client.begin(key_for(request_key, "attempt", attempt))

    def _request_key(self, client: PrivateClient, stored: Tensors) -> bytes:
        digests = self._digests
        # What compression has lost of earlier deltas has no effect on the training.
        stored = {name: tensor for name, tensor in stored.items() if name != RESIDUAL}
        given = digest(pieces_of(prefixed("message", client.message) | prefixed("stored", stored)))
        request = [digests.task, digests.training, self._start_digest, given, digests.data(client.id)]
        return self._ledger.key("training", json.dumps([*request, client.round, client.id]))

    def _wanted_release(self, client: PrivateClient, stored: Tensors) -> Release:
        """Its mark and its output are yet to come."""
        after = bytes(memory_of(stored[_LAST_MARK])).hex() if _LAST_MARK in stored else ""
        cost = self._dp_sgd.cost_in(client.round, client.examples)
        release = Release("", "", after, self._run, client.round, client.id, cost, terms=self._digests.terms)
        return self._budget.label(release)

    def _check_past(self, release: Release) -> None:
        if release.after and release.after not in self._ledger.releases:
            raise UnskippableError(
                f"{self._ledger.path} lacks this client's earlier rounds. Restore it. Outside a federation, point "
                "cluster.site_dir at the site's folder, which its replicas must share."
            )

    def _under_same_terms(self, request_key: bytes, release: Release) -> bytes:
        """A request at another cost or with other settings is no replay, and gets noise of its own.

        Otherwise only its result could tell, and whether two results are equal would test the data with no noise.
        """
        first = self._ledger.releases.get(mark_of(request_key, 0))
        if first is None or (first.steps == release.steps and first.terms in ("", release.terms)):
            return request_key
        return key_for(request_key, "terms", release.terms, *release.steps)

    def _latest_attempt(self, request_key: bytes) -> int:
        attempts = itertools.count(self._first_attempt)
        return next(one for one in attempts if mark_of(request_key, one + 1) not in self._ledger.releases)

    def _reserve(self, release: Release) -> Release:
        """The ledger must be held."""
        release, overdrawn = reserve(self._budget, release)
        if overdrawn:
            raise self._budget.refusal(overdrawn)
        return release

    def accepts(self, prepared: PreparedClient, output: ClientOutput) -> bool:
        """Two results under one noise would give away their difference, so a replay that differs trains again."""
        release, request_key, attempt = self._reserved
        tensors = prefixed("upload", output.upload)
        tensors |= prefixed("state", output.state)
        tensors |= prefixed("optimizer", output.optimizer)
        output_digest = key_for(request_key, "output", digest(pieces_of(tensors))).hex()[:32]
        if not self._settle(release._replace(output=output_digest), self._dp_sgd.round_cost(prepared.client.examples)):
            log.warning(
                "client %r does not repeat its round %d exactly, so it pays again", release.client, release.round
            )
            self._first_attempt = attempt + 1
            return False
        self._first_attempt = 0
        output.state[_LAST_MARK] = torch.tensor([*bytes.fromhex(release.mark)], dtype=torch.uint8)
        return True

    def _settle(self, release: Release, next_cost: accountant.Steps) -> bool:
        """False, with nothing recorded, if the same noise has been released with another result."""
        ledger = self._ledger
        with ledger.held():
            if ledger.releases[release.mark].output not in ("", release.output):
                return False
            ledger.record(release)
            # A resumed run replays rounds that the ledger has already, and its lines must not show those early.
            so_far = (one.steps for one in ledger.of_client(release) if one.round <= release.round)
            self._epsilon = max(self._epsilon, accountant.epsilon(so_far, self._delta))
            following = ledger.following.get((release.mark, next_cost))
            if following is None:
                following = release._replace(mark="next", after=release.mark, steps=next_cost)
            if self._budget.overdrawn(following._replace(run=self._run)):
                self._exhausted = True
        return True

    def release(self, work: pb.Work, output: WorkOutput) -> WorkOutput:
        output.result.epsilon = self._epsilon
        output.result.budget_spent = self._exhausted
        self._forget_spending(work.round)
        return output._replace(noisy=True) if work.kind == pb.Work.TRAIN else output


def mark_of(request_key: bytes, attempt: int) -> str:
    """The id of a release in the ledger."""
    return key_for(request_key, "mark", attempt).hex()[:32]
