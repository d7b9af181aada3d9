"""Under DP-SGD, figures on validation and test data get noise, and are paid for in the site's ledger.

Held-out examples are in no client's training, so in the ledger they are a client of their own, which may spend the
whole ε too. As in training, the noise follows from the site's secret and the request, so an exact replay is free.
"""

import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property, partial
from typing import Any

import torch
from torch.utils.data import ConcatDataset, Dataset

from fedloom.dpsgd import accountant
from fedloom.dpsgd.ledger import TEST_DATA, VALIDATION_DATA, Release
from fedloom.dpsgd.persons import all_rows, row_weights
from fedloom.dpsgd.traces import Traces
from fedloom.evaluation.evaluator import Evaluator, Scores, Tick, chosen_clients
from fedloom.evaluation.metrics import Totals
from fedloom.model.devices import autocast
from fedloom.model.loader import size_of
from fedloom.model.noise import digest, pieces_of
from fedloom.model.seeding import derive, seed_all
from fedloom.model.streams import seeded
from fedloom.model.tensors import Tensors
from fedloom.privacy.figures import BoundedFigures, in_range, unbounded
from fedloom.protos import control_pb2 as pb
from fedloom.system.text import some_of
from fedloom.task import is_built_in, overrides
from fedloom.worker.budget import Budget, RequestDigests
from fedloom.worker.payment import Overdrawn, pay_for
from fedloom.worker.rules import SiteRule
from fedloom.worker.trainers.private import PrivateTrainer
from fedloom.worker.work import MasterProxy, WorkOutput

_EVALUATIONS = (pb.Work.VALIDATION, pb.Work.PERSONAL, pb.Work.TEST)

log = logging.getLogger("fedloom")


class NoisyFigures(SiteRule):
    """It gives the trainer an evaluator that has no exact figures, and pays for what that one measures."""

    def __init__(self, trainer: PrivateTrainer, digests: RequestDigests, budget: Budget) -> None:
        self._trainer = trainer
        self._workload = trainer.workload
        self._dp_sgd = trainer.dp_sgd
        self._digests = digests
        self._budget = budget
        self._epsilon = 0.0
        self.figures = BoundedFigures(self._workload.task, self._workload.metrics, trainer.model.module)
        trainer.evaluator = _NoisyEvaluator(trainer, self)

    def begin_work(self, work: pb.Work, master: MasterProxy) -> MasterProxy:
        self._work = work
        return master

    def totals(self, holder: str, client: str, data: Any, measure: Callable[[], Tensors]) -> Totals:
        """Noisy totals, or none if a budget does not allow them.

        `holder` names the data in the ledger. The training of `client` decides the noise, if the job derives none.
        """
        round = self._work.round
        kinds = len(set(self._trainer.plan.scored_sections) - {"test"}) if holder.startswith(VALIDATION_DATA) else 1
        cost = self._dp_sgd.evaluation_cost(round, len(self._workload.data(client)), kinds)
        request = self._request(data)
        while cost.count:
            wanted = Release("", "", "", self._workload.run, round, holder, cost, terms=self._digests.terms)
            try:
                sums, key = pay_for(self._budget, wanted, request, measure)
            except Overdrawn:
                cost = cost._replace(count=cost.count // 2)  # what is left may pay for rougher figures
                continue
            self._note_spent(wanted)
            return self.figures.with_noise(sums, len(data), cost.noise / cost.count**0.5, key)
        log.warning("round %d has no figures on the %s, since its privacy budget is spent", round, holder)
        return Totals()

    def _request(self, data: Any) -> str:
        digests = self._digests
        module = self._trainer.model.module
        weights = digest(pieces_of(dict(module.named_parameters()) | dict(module.named_buffers())))
        settings = [digests.task, digests.training, self._workload.job.eval.batch_size]
        return json.dumps([*settings, self._work.kind, self._start_digest, weights, digests.of(data)])

    def start(self, tensors: Tensors) -> None:
        self._start_digest = digest(pieces_of(tensors))  # a task may keep the starting model, as a reference

    def _note_spent(self, release: Release) -> None:
        ledger = self._budget.ledger
        with ledger.held():
            # A resumed run replays rounds that the ledger has already, and its lines must not show those early.
            so_far = [one.steps for one in ledger.in_run(release.run, release.client) if one.round <= release.round]
        self._epsilon = max(self._epsilon, accountant.epsilon(so_far, self._dp_sgd.settings.delta))

    def release(self, work: pb.Work, output: WorkOutput) -> WorkOutput:
        if work.kind not in _EVALUATIONS:
            return output
        output.result.epsilon = self._epsilon
        self._epsilon = 0.0
        return output._replace(noisy=True)


class _NoisyEvaluator(Evaluator):
    def __init__(self, trainer: PrivateTrainer, payer: NoisyFigures) -> None:
        super().__init__(trainer.job, trainer.workload.task, trainer.model)
        self._exact = trainer.evaluator
        self._workload = trainer.workload
        self._plan = trainer.plan
        self._payer = payer
        self._has_warned = False

    @cached_property
    def test_data(self) -> Dataset | Mapping[str, Dataset] | None:
        return self._exact.test_data

    def test(self, index: int, tick: Tick = lambda: None) -> Scores:
        """The first shard answers for all, since each answer has noise of its own."""
        if index or (data := self.test_data) is None:
            return Scores()
        if self._workload.unit:
            log.warning("test data at a site gets no figures, since it may have rows of the persons who are trained on")
            return Scores()
        parts: list[Any] = [data]
        if isinstance(data, Mapping):
            keys = {str(key): key for key in data}
            parts = [data[keys[client]] for client in chosen_clients(self._job, sorted(keys))]
        parts = [part for part in parts if size_of(part, "test_data()")]
        if not parts:
            return Scores()
        first = self._workload.ids[0]  # it tells apart the sites that share a ledger
        return Scores(self._noisy(TEST_DATA + first, first, ConcatDataset(parts), tick))

    def _score(self, kind: str, clients: Sequence[str], data_of: Callable[[str], Dataset | None], tick: Tick) -> Scores:
        scores = Scores()
        for client in clients:
            data = self._workload.validation_data(client)
            if data is None or not len(data):
                continue
            totals = self._noisy(VALIDATION_DATA + client, client, data, tick)
            scores.totals.add(totals)
            if self._plan.records_each_client and totals.count:
                scores.by_client[client] = in_range(totals.values(self._metrics), self._task, self._metrics)
        return scores

    def _noisy(self, holder: str, client: str, data: Any, tick: Tick) -> Totals:
        if not self._has_warned and (left_out := unbounded(self._task, self._metrics)):
            self._has_warned = True
            log.warning("the sites leave out %s, since no noise could hide one example in it", some_of(left_out))
        return self._payer.totals(holder, client, data, partial(self._bounded_sums, data, tick))

    @torch.no_grad()
    def _bounded_sums(self, data: Any, tick: Tick) -> Tensors:
        weights = row_weights(data)
        sums: Tensors = {}
        for rows, output, target in self._passes(all_rows(data), tick):
            self._payer.figures.add(sums, output, target, weights[rows])
        return sums

    def _passes(self, data: Any, tick: Tick) -> Iterator[tuple[torch.Tensor, Any, Any]]:
        """Each example goes through the model alone, unless the model is known to keep a batch's examples apart."""
        model = self._model
        task = self._task
        keeps_apart = is_built_in(type(task)) and not overrides(task, "collate")
        parts = torch.arange(len(data)).split(self._job.eval.batch_size if keeps_apart else 1)
        seeds = [derive(self._job.seed, "noisy figures", int(rows[0])) for rows in parts]
        model.reset()
        model.set_training(False)
        traces = Traces(model.module)
        with closing(self._loader.load(data, zip(parts, seeds, strict=True))) as batches:
            for rows, seed, loaded in zip(parts, seeds, batches, strict=True):
                tick()
                seed_all(seed, model.device)
                with model.buffers_kept(), seeded(self._streams, seed), autocast(self._job, model.device):
                    yield rows, *task.forward(model.module, loaded.batch)
                traces.wipe()
