"""The executor for `privacy.unit: example`. Each client's round is in the site's ledger before any of it leaves.

Its batches and its noise follow from the site's secret and from all that the master can choose. So an exact replay
gives the same upload and costs nothing, and any other request gets new noise and is charged.
"""

import itertools
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from fedloom.dpsgd import accountant, rules
from fedloom.dpsgd.ledger import Ledger, Release
from fedloom.errors import UnskippableError
from fedloom.model.loader import Loader
from fedloom.model.noise import digest, key_for, pieces_of
from fedloom.model.tensors import Tensors, memory_of, prefixed, tensors_in
from fedloom.protos import control_pb2 as pb
from fedloom.task import overrides
from fedloom.worker.executors.client import LocalClient, Plan
from fedloom.worker.executors.private_client import PrivateClient
from fedloom.worker.executors.serial import Executor, Master, Outcome, Trained

#: In a client's stored state: the mark of its last release. By it, a site notices that its ledger is not the run's.
_AFTER = "privacy-mark"
_HASHED_AT_ONCE = 64

log = logging.getLogger("fedloom")


class PrivateExecutor(Executor):
    def __init__(self, *arguments: Any, folder: Path, task: dict[str, Any]) -> None:
        """`folder` is for the secret and the ledger, and `task` has the task's keys without its paths."""
        super().__init__(*arguments)
        job = self.job
        assert job.privacy is not None
        self._privacy, self._ledger, self._data_digests = job.privacy, Ledger(folder), dict[str, str]()
        self._task_settings = json.dumps([job.seed, task], sort_keys=True)
        # Without defaults, so that a key which a later release adds changes no stored run's noise.
        chosen = job.model_dump(mode="json", include={"client", "privacy"}, exclude_defaults=True)
        chosen.get("client", {}).pop("state_at", None)
        algorithm = job.algorithm.name.rpartition(":")[2], job.algorithm.options
        self._settings = json.dumps([chosen.get("client", {}), chosen["privacy"], algorithm], sort_keys=True)
        self._warned: set[str] = set()

    def start(self, tensors: Tensors) -> None:
        self._start_digest = digest(pieces_of(tensors))  # of the frozen tensors, and those that clients keep
        super().start(tensors)
        rules.check_layers(self.model.module)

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
        with self._ledger.held():
            if after and after not in self._ledger.releases:
                raise UnskippableError(
                    f"the ledger in {self._ledger.folder} lacks this client's earlier rounds. Point cluster.site_dir "
                    "at the site's folder, which its replicas must share, or restore that."
                )
            attempt = next(n for n in itertools.count() if _mark(base, n + 1) not in self._ledger.releases)
        while True:
            client.begin(key_for(base, "attempt", attempt))
            trained = super()._train(client, plan, {name: tensor.clone() for name, tensor in stored.items()}, master)
            client.check_buffers()
            parts = prefixed("upload", trained.upload) | prefixed("state", trained.state)
            output = key_for(base, "output", digest(pieces_of(parts | prefixed("optimizer", trained.optimizer))))
            mark = _mark(base, attempt)
            if self._pay(self._release(client, mark, output.hex()[:32], after)):
                break
            # Two results under one noise would give away their difference, however small.
            log.warning("client %r does not repeat its round %d exactly, so it pays again", client.id, client.round)
            attempt += 1
        if client.dropped and client.id not in self._warned:
            self._warned.add(client.id)
            log.warning(
                "client %r: %d gradients of single examples in round %d were not finite, and count as zero. Check its "
                "data and the learning rate. Privacy keeps this from the master",
                *(client.id, client.dropped, client.round),
            )
        return trained._replace(state=trained.state | {_AFTER: torch.tensor([*bytes.fromhex(mark)], dtype=torch.uint8)})

    def _release(self, client: PrivateClient, mark: str, output: str, after: str) -> Release:
        return Release(mark, output, after, self.run, client.round, client.id, client.cost)

    def _pay(self, release: Release) -> bool:
        """False, with nothing recorded, if the same noise has been released with another result."""
        ledger = self._ledger
        with ledger.held():
            known = ledger.releases.get(release.mark)
            if known and known.output != release.output:
                return False
            if reason := self._overdrawn(release):
                raise self._refusal(reason)
            ledger.record(release)
            # A resumed run replays rounds that the ledger has already, and its lines must not show those early.
            so_far = (one.steps for one in ledger.of_client(release) if one.round <= release.round)
            self._epsilon = max(self._epsilon, accountant.epsilon(so_far, self._privacy.delta))
            following = ledger.following.get(release.mark)
            if following is None or following.steps != release.steps:  # a fork may have gone on at another cost
                following = release._replace(mark="next", after=release.mark)
            self._exhausted |= bool(self._overdrawn(following._replace(run=self.run)))
        return True

    def _overdrawn(self, release: Release) -> str:
        """Why a budget does not allow this release, if it does not."""
        budget, steps = self._privacy.epsilon, (one.steps for one in self._ledger.of_client(release))
        if not budget or (spent := accountant.epsilon(steps, self._privacy.delta)) <= budget:
            return ""
        cure = f"To keep the model so far, run the job again with rounds={release.round - 1}"
        cure = cure if release.after else "Raise it or privacy.noise, or take fewer steps in a round"
        return f"privacy.epsilon is {budget:g}, and this round would spend {spent:.4g}. {cure}."

    def _refusal(self, reason: str) -> Exception:
        return UnskippableError(reason)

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


def _mark(base: bytes, attempt: int) -> str:
    return key_for(base, "mark", attempt).hex()[:32]
