"""The executor for `privacy.unit: example`. Each client's round is paid for in the site's ledger before it trains.

Its batches and its noise follow from the site's secret and from all that the master can choose. So an exact replay
gives the same upload and costs nothing, and any other request gets new noise and is charged.
"""

import itertools
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedloom.config.job import FREE_KEYS
from fedloom.config.jobfile import flatten
from fedloom.dpsgd import accountant, rules, samples
from fedloom.dpsgd.account import Account
from fedloom.dpsgd.held_out import tests_on_training_data
from fedloom.dpsgd.ledger import Ledger, Release
from fedloom.errors import UnskippableError, user_code
from fedloom.model.loader import Loader
from fedloom.model.noise import digest, key_for, pieces_of
from fedloom.model.tensors import Tensors, memory_of, prefixed, tensors_in
from fedloom.protos import control_pb2 as pb
from fedloom.task import is_built_in, overrides
from fedloom.worker.executors.client import LocalClient, Plan
from fedloom.worker.executors.private_client import PrivateClient
from fedloom.worker.executors.private_trial import Trial, TrialClient, Tried
from fedloom.worker.executors.serial import Executor, Master, Outcome, Trained

#: In a client's stored state: the mark of its last release. By it, a site notices that its ledger is not the run's.
_AFTER = "privacy-mark"
_HASHED_AT_ONCE = 64
_TRIED_CLIENTS = 4
_TRIED_EXAMPLES = 64
_MANY_CLIENTS = 1000
#: The keys that are in the noise's key already, and those that cannot change a client's training.
_NO_TERMS = ("task", "algorithm", "client", "privacy", "init", "server.aggregate", *FREE_KEYS)

log = logging.getLogger("fedloom")


class PrivateExecutor(Executor):
    def __init__(self, *arguments: Any, folder: Path, task: dict[str, Any]) -> None:
        """`folder` is for the secret and the ledger, and `task` has the task's keys without its paths."""
        super().__init__(*arguments)
        job = self.job
        assert job.privacy is not None
        self._privacy = job.privacy
        self._ledger = Ledger(folder)
        with self._ledger.held():  # it raises for damage, which is best known before the worker joins
            pass
        self._data_digests: dict[str, str] = {}
        self._task_settings = json.dumps([job.seed, task], sort_keys=True)
        # Without defaults, so that a key which a later release adds changes no stored run's noise.
        chosen = job.model_dump(mode="json", include={"client", "privacy"}, exclude_defaults=True)
        chosen.get("client", {}).pop("state_at", None)
        algorithm = job.algorithm.name.rpartition(":")[2], job.algorithm.options
        self._settings = json.dumps([chosen.get("client", {}), chosen["privacy"], algorithm], sort_keys=True)
        others = flatten(job.model_dump(mode="json", exclude_defaults=True))
        left_out = tuple(f"{key}." for key in _NO_TERMS)
        terms = {key: value for key, value in others.items() if not f"{key}.".startswith(left_out)}
        self._terms = digest([json.dumps(terms, sort_keys=True).encode()])[:16]
        self._warned: set[str] = set()
        self._padding_rows: dict[int, int] = {}
        self._tried_round = 0
        with user_code("counting the examples"):
            self._check_delta("privacy.delta", self._privacy.delta)
        if self._built_in:
            self._check_test_files()

    @property
    def _built_in(self) -> bool:
        return is_built_in(type(self.served.task))

    @property
    def _may_try_real_examples(self) -> bool:
        return True

    def _check_delta(self, key: str, delta: float) -> None:
        served = self.served
        if len(served.ids) > _MANY_CLIENTS and delta * max(served.sizes) * len(served.ids) < 0.1:
            return  # it is far below by the sizes that are known, so lazy clients need not all be made
        sizes = (len(served.data(client)) for client in served.ids)  # type: ignore[arg-type]
        reason = rules.loose_delta(key, delta, sizes, hidden=self.job.secure)
        if reason:
            raise self._refusal(UnskippableError(reason))

    def _check_test_files(self) -> None:
        if tests_on_training_data(self.served.task):
            reason = (
                "task.test: it holds a file that task.data trains on, or a copy of one, and no noise would cover the "
                "figures on that. Test on other data."
            )
            raise self._refusal(UnskippableError(reason))

    def start(self, tensors: Tensors) -> None:
        self._start_digest = digest(pieces_of(tensors))  # of the frozen tensors, and those that clients keep
        own = [parameter.detach().clone() for parameter in self.model.trained]
        super().start(tensors)
        rules.check_layers(self.model.module)
        with user_code("trying the task on single examples"), self._holding(own):
            self._try_task()

    @contextmanager
    def _holding(self, weights: list[Tensor]) -> Iterator[None]:
        """Inside, the model has these weights, and `weights` the model's."""

        def swap() -> None:
            for parameter, other in zip(self.model.trained, weights, strict=True):
                held = parameter.detach().clone()
                parameter.detach().copy_(other)
                other.copy_(held)

        swap()
        try:
            yield
        finally:
            swap()

    def _try_task(self) -> None:
        """On the first clients that have examples, so that every replica finds the same."""
        all_data: Iterator[Any] = map(self.served.data, self.served.ids)
        tried = list(itertools.islice(filter(len, all_data), 1 if self._built_in else _TRIED_CLIENTS))
        if not tried:
            return
        trial = Trial(self._resident)
        (example,) = samples.read(tried[0], 1)
        if self._built_in:  # its loss is known to be a mean over examples, and no example changes its way
            self._padding_rows = trial.padding_rows(example)
        elif self._may_try_real_examples:
            trial.on_real([one for data in tried for one in samples.read(data, _TRIED_EXAMPLES // len(tried))])
            self._padding_rows = trial.padding_rows(example)
        else:
            trial.on_made_up(example)
            for made_up in samples.made_up(example):
                self._padding_rows = self._padding_rows or trial.padding_rows(made_up[0])

    def _try_extra_loss(self, plan: Plan, stored: Tensors, master: Master) -> None:
        """In each round, since it may act only from the second on."""
        if self._resident.extra_loss and self._tried_round != plan.round:
            client = TrialClient(self._resident, self.message, self.served.data(plan.client), plan, master.tick)
            client.begin(b"", {})
            with suppress(Tried):
                Executor._train(self, client, plan, _copied(stored), master)
            self._tried_round = plan.round

    def carry_out(self, work: pb.Work, master: Master) -> Outcome:
        self._epsilon, self._exhausted = 0.0, False
        outcome = super().carry_out(work, master)
        outcome.result.epsilon, outcome.result.budget_spent = self._epsilon, self._exhausted
        return outcome

    def _client(self, data: object, plan: Plan, master: Master) -> LocalClient:
        return PrivateClient(self._resident, self.message, data, plan, master.tick)

    def _train(self, client: LocalClient, plan: Plan, stored: Tensors, master: Master) -> Trained:
        assert isinstance(client, PrivateClient)
        after = bytes(memory_of(stored[_AFTER])).hex() if _AFTER in stored else ""
        given = digest(pieces_of(prefixed("message", self.message) | prefixed("stored", stored)))
        request = self._task_settings, self._settings, self._start_digest, given, self._data_digest(client.id)
        base = self._ledger.key("training", json.dumps([*request, client.round, client.id]))
        self._try_extra_loss(plan, stored, master)
        wanted = self._release(client, after)
        least = 0
        while True:
            with self._ledger.held():
                self._check_past(wanted)
                base = self._under_same_terms(base, wanted)
                attempt = next(n for n in itertools.count(least) if _mark(base, n + 1) not in self._ledger.releases)
                release = self._reserve(wanted._replace(mark=_mark(base, attempt)))
            client.begin(key_for(base, "attempt", attempt), self._padding_rows)
            trained = super()._train(client, plan, _copied(stored), master)
            client.check_buffers()
            parts = prefixed("upload", trained.upload) | prefixed("state", trained.state)
            output = key_for(base, "output", digest(pieces_of(parts | prefixed("optimizer", trained.optimizer))))
            if self._settle(release._replace(output=output.hex()[:32])):
                break
            # Two results under one noise would give away their difference, however small.
            log.warning("client %r does not repeat its round %d exactly, so it pays again", client.id, client.round)
            least = attempt + 1
        if client.dropped and client.id not in self._warned:
            self._warned.add(client.id)
            log.warning(
                "client %r: %d gradients of single examples in round %d were not finite, and count as zero. Check its "
                "data and the learning rate. Privacy keeps this from the master",
                *(client.id, client.dropped, client.round),
            )
        mark = torch.tensor([*bytes.fromhex(release.mark)], dtype=torch.uint8)
        return trained._replace(state=trained.state | {_AFTER: mark})

    def _release(self, client: PrivateClient, after: str) -> Release:
        """Its mark and its output are yet to come."""
        split = self._split
        return Release("", "", after, self.run, client.round, client.id, client.cost, split=split, terms=self._terms)

    def _check_past(self, release: Release) -> None:
        if release.after and release.after not in self._ledger.releases:
            raise UnskippableError(
                f"{self._ledger.path} lacks this client's earlier rounds. Restore it. Outside a federation, point "
                "cluster.site_dir at the site's folder, which its replicas must share."
            )

    def _under_same_terms(self, base: bytes, release: Release) -> bytes:
        """A request at another cost or with other settings is no replay, and gets noise of its own.

        Else only its result could tell, and whether two results are equal would be a test of the data with no noise.
        """
        first = self._ledger.releases.get(_mark(base, 0))
        if first is None or (first.steps == release.steps and first.terms in ("", release.terms)):
            return base
        return key_for(base, "terms", release.terms, *release.steps)

    def _reserve(self, release: Release) -> Release:
        """Inside the ledger's `held`. From here on it is paid for, so a failure or a delay tells nothing for free."""
        known = self._ledger.releases.get(release.mark)
        if known:
            release = release._replace(approval=known.approval)
        overdrawn = self._overdrawn(release)
        if overdrawn:
            raise self._refusal(overdrawn)
        self._ledger.record(release)
        return release

    def _settle(self, release: Release) -> bool:
        """False, with nothing recorded, if the same noise has been released with another result."""
        ledger = self._ledger
        with ledger.held():
            if ledger.releases[release.mark].output not in ("", release.output):
                return False
            ledger.record(release)
            # A resumed run replays rounds that the ledger has already, and its lines must not show those early.
            so_far = (one.steps for one in ledger.of_client(release) if one.round <= release.round)
            self._epsilon = max(self._epsilon, accountant.epsilon(so_far, self._privacy.delta))
            following = ledger.following.get((release.mark, release.steps))
            following = following or release._replace(mark="next", after=release.mark)
            self._exhausted |= self._overdrawn(following._replace(run=self.run)) is not None
        return True

    def _overdrawn(self, release: Release) -> UnskippableError | None:
        """Why a budget does not allow this release, if it does not."""
        budget = self._privacy.epsilon
        if not budget:
            return None
        delta = self._privacy.delta
        spent = accountant.epsilon((one.steps for one in self._ledger.of_client(release)), delta)
        if spent > budget:
            cure = f"To keep the model so far, run the job again with rounds={release.round - 1}"
            cure = cure if release.after else "Raise it or privacy.noise, or take fewer steps in a round"
            told = "more" if self.job.secure else f"{spent:.4g}"  # the figure would give the client's size away
            return UnskippableError(f"privacy.epsilon is {budget:g}, and this round would spend {told}. {cure}.")
        if self._exceeds(self._account, release, budget, delta):
            return self._spent_by_other_runs()
        return None

    def _exceeds(self, account: Account, release: Release, limit: float, delta: float) -> bool:
        """A replay is free."""
        if release.mark in self._ledger.releases:
            return False
        return not account.affords(self._split, release.client, release.steps, limit, delta)

    @cached_property
    def _split(self) -> str:
        """Under one name, an example stays in one client. Of all that decides that, a master chooses only the seed."""
        return f"{self.job.seed} {digest([self._task_settings.encode()])[:32]}"

    @cached_property
    def _account(self) -> Account:
        """What `privacy.epsilon` limits: all runs in the folder, since the master names them."""

        def split_of(release: Release) -> str:
            # Other sites of this run may share the folder, with other keys for their tasks.
            if release.run == self.run and release.split.partition(" ")[0] in ("", str(self.job.seed)):
                return self._split
            return release.split or f"run {release.run}"

        return self._ledger.account(split_of)

    def _spent_by_other_runs(self) -> UnskippableError:
        return UnskippableError(
            f"privacy.epsilon is {self._privacy.epsilon:g} for all the runs of a site's folder together, and this "
            "round would spend more. To spend more on the same data, give privacy.noise and a larger privacy.epsilon, "
            "or begin a new account with another cluster.site_dir."
        )

    def _refusal(self, error: UnskippableError) -> UnskippableError:
        """The error to raise for one whose text tells nothing of the data."""
        return error

    def _data_digest(self, client: str) -> str:
        if client not in self._data_digests:
            self._data_digests[client] = digest(self._pieces_of_data(self.served.data(client)))
        return self._data_digests[client]

    def _pieces_of_data(self, data: Any) -> Iterator[bytes | memoryview]:
        """The tensors that the model would get. A change in anything else shows when a replay's result differs."""
        task = self.served.task
        rows = torch.arange(len(data)).split(1 if overrides(task, "collate") else _HASHED_AT_ONCE) if len(data) else ()
        loader = Loader(task, torch.device("cpu"), self.job.cluster.loader_workers)
        for loaded in loader.load(data, ((part, 0) for part in rows)):
            yield from pieces_of({str(at): tensor for at, tensor in enumerate(tensors_in(loaded.batch))})


def _copied(stored: Tensors) -> Tensors:
    return {name: tensor.clone() for name, tensor in stored.items()}


def _mark(base: bytes, attempt: int) -> str:
    return key_for(base, "mark", attempt).hex()[:32]
