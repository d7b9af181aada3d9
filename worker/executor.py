"""The executor, which does the master's work on a worker: it trains, evaluates and counts.

Its trainer decides how a list of clients is trained, and its door decides what may be released. `parts.py`
chooses both. The executor alone takes a trained client's upload, checks it, adds it to the group's sum and stores the
client's state.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from fedloom.aggregation.formats import mismatch
from fedloom.aggregation.reducer import GroupSum
from fedloom.aggregation.work import OWN_MODELS
from fedloom.algorithm import ClientResult, check_load, check_tensors
from fedloom.errors import FedloomError, InputError, Interrupted, UnskippableError, explain, suggest, user_code
from fedloom.evaluation.evaluator import Evaluator, Scores
from fedloom.evaluation.metrics import Totals
from fedloom.model import torch_private
from fedloom.model.build import fingerprint, layers_digest
from fedloom.model.flat import FlatModel
from fedloom.model.load_check import start_checked
from fedloom.model.saved_check import SavedCheck
from fedloom.model.tensors import Recycler, Tensors, is_finite, prefixed
from fedloom.plan import Plan
from fedloom.privacy.releases import Subject, declare
from fedloom.protos import control_pb2 as pb
from fedloom.task import is_built_in
from fedloom.transport.channel import Disconnected
from fedloom.worker.door import Door, Released
from fedloom.worker.job import Workload
from fedloom.worker.rules import SiteRule
from fedloom.worker.trainers.batch_plan import BatchPlan
from fedloom.worker.trainers.client import LocalClient, tolerate_single_values
from fedloom.worker.trainers.serial import Trainer
from fedloom.worker.work import (
    ClientGroup,
    ClientOutput,
    MasterProxy,
    MeanDelta,
    PreparedClient,
    StackedDeltas,
    WorkOutput,
)

#: In a client's stored state: the batch at which `client.steps` goes on.
POSITION = "position"
_LONGEST_ERROR = 4000


class _GroupTotal(NamedTuple):
    """What a group's clients have given so far."""

    result: pb.Result
    totals: Totals
    sum: GroupSum


class Executor:
    """It lasts from one connection to the next, as long as the job stays the same."""

    def __init__(self, workload: Workload, plan: Plan, trainer: Trainer, rules: Sequence[SiteRule] = ()) -> None:
        self.workload = workload
        self.job = workload.job
        self.plan = plan
        self.trainer = trainer
        self.rules = rules
        self.door = Door(declare(self.job, may_shard=True), rules)
        self.fingerprint = fingerprint(self.model, workload.task, plan.algorithm.sends_weights)
        self.layers_digest = layers_digest(self.model.module)
        #: Where the master's tensors are received, and where uploads are summed.
        self.device = self.model.device
        #: The master's latest broadcast, which defines the global model.
        self.broadcast: Tensors = {}
        self.started = False
        self._memory = Recycler()
        attack = plan.adversary
        #: In a study of robustness, the clients whose deltas are changed here. Poisoned data comes with the task.
        self._attackers = attack.chosen_from(workload.ids) if attack and attack.needs else frozenset()
        self._checks_user_code = plan.has_room_for_second_model
        self._saved_check: SavedCheck | None = None
        self._checked_round = 0

    @property
    def model(self) -> FlatModel:
        return self.trainer.model

    @property
    def evaluator(self) -> Evaluator:
        return self.trainer.evaluator

    def start(self, tensors: Tensors) -> None:
        """Make the resident model the job's starting model."""
        for rule in self.rules:
            rule.start(tensors)
        with self.trainer.starting(tensors) as tensors:
            # If weights never travel, the master sends them only for `init`, and later rounds cannot fill a gap.
            needed = ("parameters",) if tensors and not self.plan.algorithm.sends_weights else ()
            self.model.load_named(tensors, "the master's starting model", needed)  # type: ignore[arg-type]
            self._saved_check = self._open_saved_check()
            with user_code("the task's start()"):
                start_checked(self.model, self.workload.task)
            self.model.settle()
            if self._saved_check:
                self._saved_check.check("the task's start()")
        self.started = True

    def _open_saved_check(self) -> SavedCheck | None:
        """None unless the user's own code is handed the model."""
        task = self.workload.task
        handlers = (task.start, task.train_client, type(self.plan.algorithm))
        if all(map(is_built_in, handlers)) or not self._checks_user_code:
            return None
        return SavedCheck(self.model, task, self.job.seed, self._sample_batch)

    def _sample_batch(self) -> Any:
        data = next(filter(len, map(self.workload.data, self.workload.ids)))
        indices = torch.arange(min(len(data), self.job.client.batch_size))
        (loaded,) = self.trainer.context.loader.load(data, [(indices, 0)])
        return loaded.batch

    def answer(self, work: pb.Work, master: MasterProxy) -> Released:
        """For a job without masks."""
        return self.door.release(work, self.run(work, master))

    def run(self, work: pb.Work, master: MasterProxy) -> WorkOutput:
        """Do one piece of work. Its output has yet to pass the door."""
        for rule in self.rules:
            rule.check_work(work)
        for rule in self.rules:
            master = rule.begin_work(work, master)
        if work.kind not in _HANDLERS:
            raise InputError(f"the master asks for a kind of work ({work.kind}) that this job does not have")
        if work.HasField("broadcast") and self._checks_user_code:
            check_load(self.plan.algorithm, self.model, self.broadcast)
        with self.trainer.working(work, self.broadcast, master) as master:
            output = _HANDLERS[work.kind](self, work, master)
        for rule in self.rules:
            rule.record(work, output)
        return output

    # Training

    def _train(self, work: pb.Work, master: MasterProxy) -> WorkOutput:
        group_sum = self.plan.group_sum(work.round, len(work.clients), self._memory)
        total = _GroupTotal(pb.Result(), Totals(), group_sum)
        prepare = partial(self._prepare, work, master, total.result)
        group = ClientGroup(work, master, prepare, guard=partial(self._guard_training, work.round))
        for trained in self.trainer.train(group):
            if isinstance(trained, MeanDelta):
                total.sum.add_mean(self._report_all(trained.clients, total), trained.delta)
            elif isinstance(trained, StackedDeltas):
                total.sum.add_rows(self._report_all(trained.clients, total), trained.deltas)
            else:
                self._add_client(trained, group, total)
            del trained  # frees its optimizer before the next client makes one
        if self._saved_check and self._checked_round != work.round:
            self._checked_round = work.round
            self.model.reset()
            self._saved_check.check("training")
        return WorkOutput(total.result, total.totals, total.sum.encode())

    def _prepare(self, work: pb.Work, master: MasterProxy, result: pb.Result, id: str) -> PreparedClient | None:
        stored = _begin(work, master, id)
        report = result.clients.add(client=id)
        with self._guard_training(work.round, report):
            data = self.workload.data(id)
            if len(data) == 0:
                report.outcome = pb.ClientReport.EMPTY
                return None
            batch_plan = self._plan_batches(work.round, id, data, int(stored.get(POSITION, 0)))
            for rule in self.rules:
                data = rule.filter_data(data, batch_plan)
            client = self.trainer.new_client(data, batch_plan, stored, master)
            prepared = PreparedClient(client, batch_plan, stored, report)
            for rule in self.rules:
                rule.before_training(prepared)
            return prepared
        return None

    def _plan_batches(self, round: int, id: str, data: Any, position: int) -> BatchPlan:
        skipped = 0
        while True:
            batch_plan = self.trainer.context.batch_plan(round, id, data, position + skipped)
            if not any(rule.skips_batch(batch_plan, skipped) for rule in self.rules):
                return batch_plan
            skipped += 1

    def _report_all(self, clients: Sequence[PreparedClient], total: _GroupTotal) -> list[ClientResult]:
        results = []
        for prepared in clients:
            self._check_trained(prepared)
            totals = prepared.client.totals()
            results.append(self._fill_report(prepared, totals))
            _add_metrics(prepared.client, totals, total)
        return results

    def _add_client(self, prepared: PreparedClient, group: ClientGroup, total: _GroupTotal) -> None:
        """Add the client whose trained weights are in the resident model, and store its state."""
        state = None
        with group.guard(prepared.report):
            if self._may_fuse(group.work) and self._add_fused(prepared, total):
                return
            output = self._accepted_output(prepared, group.master)
            whole_output = self.trainer.gather(prepared.client, output)
            if whole_output is not None:
                state = self._add_output(prepared, whole_output, total)
        if state is not None and self.plan.keeps_client_state:
            # The sum has the client's upload by now, so an error here cannot be skipped.
            with self._guard(None, _training(prepared.report, group.work.round), "client.batch_size"):
                group.master.store(prepared.client.id, state)

    def _may_fuse(self, work: pb.Work) -> bool:
        """Fusing saves passes over a CPU's memory. A group of one has no mean to add to."""
        return self.trainer.needs_only_mean_delta and len(work.clients) > 1 and self.model.device.type == "cpu"

    def _add_fused(self, prepared: PreparedClient, total: _GroupTotal) -> bool:
        """In one pass, take the client's delta, add it to the mean, and load the global weights for the next client.

        False, with nothing added, if the delta might not be finite.
        """
        self._check_trained(prepared)
        (weights,) = self.model.checked_runs()
        totals = prepared.client.totals()
        # With a finite square, the weights are too small for a difference to overflow.
        square = float(torch.dot(weights, weights))
        if not math.isfinite(square + totals.sums.get("loss", 0)):
            return False
        start = self.broadcast["parameters"]
        total.sum.add_difference(self._fill_report(prepared, totals), start, weights)
        self.trainer.note_loaded(start)
        _add_metrics(prepared.client, totals, total)
        return True

    def _accepted_output(self, prepared: PreparedClient, master: MasterProxy) -> ClientOutput:
        while True:
            output = self._take_output(prepared, master)
            if all(rule.accepts(prepared, output) for rule in self.rules):
                return output
            for rule in self.rules:
                rule.before_training(prepared)
            self.trainer.train_client(prepared.client, prepared.batch_plan, prepared.stored)

    def _take_output(self, prepared: PreparedClient, master: MasterProxy) -> ClientOutput:
        client, trainer = prepared.client, self.trainer
        optimizer = trainer.optimizer_state.export(client)
        if self.plan.adversary and client.id in self._attackers:
            self.plan.adversary.tamper_with_model(self.model, client.message, self.plan.uploads(client.round))
        # A user's upload() may run the model on the client's batches.
        with tolerate_single_values(self.model.module, prepared.batch_plan.has_single()):
            upload = {name: tensor.detach() for name, tensor in trainer.algorithm.upload(client).items()}
        self._check_trained(prepared)
        for part in self.plan.parts:
            part.check_upload(client, upload)
        state = prefixed("algorithm", client.state) | trainer.personal.local_state()
        if self.plan.keeps_position:
            state[POSITION] = torch.tensor(prepared.batch_plan.end)
        return ClientOutput(upload, state, optimizer, self._score(client.id, master))

    def _check_trained(self, prepared: PreparedClient) -> None:
        """Refuse what the algorithm did that would be lost or would reach the next client, and ask the site's rules."""
        client = prepared.client
        if client.state and not self.plan.algorithm.keeps_client_state:
            raise UnskippableError(
                f"the algorithm wrote client.state[{next(iter(client.state))!r}], which would be thrown away. "
                "Set keeps_client_state = True on its class, or use client.scratch for what need not last."
            )
        if self.job.client.clip and client.steps and client.clipped_at < 0:
            raise UnskippableError(
                "client.clip had no effect. Use client.backward() or client.optimizer, or remove the key."
            )
        check_tensors(client.state, "client.state")
        client.check_message()
        for rule in self.rules:
            rule.after_training(prepared)

    def _add_output(self, prepared: PreparedClient, output: ClientOutput, total: _GroupTotal) -> Tensors | None:
        """Gives the state to store, or None, with nothing added, if a value is not finite."""
        client = prepared.client
        totals = client.totals()
        kept, averaged = self.plan.optimizer_state.after(client.round, output.optimizer, self.device)
        upload = output.upload | averaged
        state = output.state | kept
        problem = mismatch(self.plan.format.of_model(client.chosen_model).uploads(client.round), upload)
        if problem:
            raise InputError(f"the algorithm's upload() does not fit its uploads(): {problem}")
        if self.plan.adversary and client.id in self._attackers:
            upload = self.plan.adversary.tamper(upload, self.plan.uploads(client.round))
        numbers = output.score / self.plan.weighting.temperature + totals.sums.get("loss", 0)
        tensors = (*upload.values(), *state.values())
        if not math.isfinite(numbers) or not all(map(is_finite, tensors)):
            prepared.report.outcome = pb.ClientReport.NOT_FINITE
            if self.door.masks(Subject.UPDATE):
                _add_names_alone(client, totals, total)
            return None
        state |= total.sum.add(self._fill_report(prepared, totals, output.score), upload, prepared.stored)
        _add_metrics(client, totals, total)
        return state

    def _fill_report(self, prepared: PreparedClient, totals: Totals, score: float = 0.0) -> ClientResult:
        client, report = prepared.client, prepared.report
        report.examples = client.examples
        report.steps = client.steps
        report.score = score
        report.model = client.chosen_model
        metrics = report.metrics
        for name, value in self.evaluator.values_of_client(totals).items():  # its `update` is twice as slow
            metrics[name] = value
        return ClientResult(client.id, client.examples, client.steps, score=score, model=client.chosen_model)

    def _score(self, client: str, master: MasterProxy) -> float:
        """The weighting metric of the model that the client just trained, on its own validation data."""
        metric = self.plan.weighting.metric
        if metric is None:
            return 0.0
        known = ["loss", *self.workload.metrics]
        if metric not in known:
            raise InputError(f"server.weighting.metric: the task has no metric '{metric}'. {suggest(metric, known)}")
        scores = self.evaluator.validate(client, self.workload.key(client), master.tick)
        values = scores.totals.values(self.workload.metrics)
        if metric not in values:
            raise InputError("softmax weighting needs validation data for every client. Define validation_data().")
        return values[metric]

    # The other kinds of work

    def _count(self, work: pb.Work, master: MasterProxy) -> WorkOutput:
        result = pb.Result()
        for client in work.clients:
            _begin(work, master, client)
            report = result.clients.add(client=client)
            with self._guard(report, f"counting the examples of the client {client!r}", "the client's size"):
                report.examples = len(self.workload.data(client))
        return WorkOutput(result, Totals(), {})

    def _test(self, work: pb.Work, master: MasterProxy) -> WorkOutput:
        scores = Scores()
        named = work.kind == pb.Work.TESTS
        test = self.evaluator.test_named if named else self.evaluator.test
        with self._guard(None, f"testing round {work.round}", "eval.batch_size"):
            self.trainer.load_global()
            if not any(rule.needs_whole_test for rule in self.rules):
                scores = test(work.shard, master.tick)
            elif work.shard == 0:  # the first shard answers for all
                scores = self.evaluator.test_all(master.tick, named)
        return _scored(pb.Result(), scores)

    def _validate(self, work: pb.Work, master: MasterProxy) -> WorkOutput:
        if self.trainer.validates_together:
            scores = self._validate_together(work, master)
            if scores is not None:
                return _scored(pb.Result(), scores)
        return self._validate_each(work, master)

    def _validate_together(self, work: pb.Work, master: MasterProxy) -> Scores | None:
        """None after an error. Validating the clients one by one then finds the one at fault."""

        def begin(client: str) -> object:
            _begin(work, master, client)
            return self.workload.key(client)

        try:
            self.trainer.load_global()
            return self.evaluator.validate_all(list(work.clients), begin, master.tick)
        except (Disconnected, Interrupted):
            raise
        except (Exception, SystemExit) as error:
            if torch_private.is_out_of_memory(error):
                raise _failure(error, f"validating round {work.round}", "eval.batch_size") from error
            return None

    def _validate_each(self, work: pb.Work, master: MasterProxy) -> WorkOutput:
        """Score the global model, or for personal work each client's own, on each client's held-out data."""
        result = pb.Result()
        scores = Scores()
        for client in work.clients:
            stored = _begin(work, master, client)
            report = pb.ClientReport(client=client)
            with self._guard(report, f"validating the client {client!r} in round {work.round}", "eval.batch_size"):
                self.trainer.load_global()
                if work.kind in OWN_MODELS:
                    data = partial(self.workload.data, client)
                    self.trainer.personal.load(client, work.round, self.broadcast, stored, data, master.tick)
                scores.add(self._score_client(work.kind, client, master))
            if report.outcome == pb.ClientReport.RAISED:
                result.clients.append(report)
        return _scored(result, scores)

    def _score_client(self, kind: pb.Work.Kind, client: str, master: MasterProxy) -> Scores:
        if kind == pb.Work.HOLDOUT:
            return self.evaluator.score_client("holdout", client, self.workload.holdout_data(client), master.tick)
        if kind == pb.Work.PERSONAL_TEST:
            return self.evaluator.score_client("test", client, self.workload.own_test_data(client), master.tick)
        return self.evaluator.validate(client, self.workload.key(client), master.tick)

    # Errors

    def _guard_training(self, round: int, report: pb.ClientReport) -> AbstractContextManager[None]:
        return self._guard(report, _training(report, round), "client.batch_size")

    @contextmanager
    def _guard(self, report: pb.ClientReport | None, doing: str, size_key: str) -> Iterator[None]:
        """An error ends the run. With `round.on_error: skip`, a client's error only goes into its report."""
        try:
            yield
        except (Disconnected, Interrupted):
            raise
        except (Exception, SystemExit) as error:
            failure = _failure(error, doing, size_key)
            if report is None or not self._may_skip(error):
                raise failure from error
            report.outcome = pb.ClientReport.RAISED
            report.error = str(failure)[-_LONGEST_ERROR:].encode(errors="replace").decode()

    def _may_skip(self, error: BaseException) -> bool:
        """Not if other clients may have caused the error, or if it may spoil them."""
        if not self.plan.skips_errors:
            return False
        if isinstance(error, UnskippableError | SystemExit | torch.AcceleratorError):  # a GPU's error lasts
            return False
        # An earlier client may have taken the memory, and under privacy one client must not decide another's fate.
        return not (self.plan.private and torch_private.is_out_of_memory(error))


_HANDLERS: dict[int, Callable[[Executor, pb.Work, MasterProxy], WorkOutput]] = {
    pb.Work.TRAIN: Executor._train,
    pb.Work.COUNT: Executor._count,
    pb.Work.TEST: Executor._test,
    pb.Work.VALIDATION: Executor._validate,
    pb.Work.PERSONAL: Executor._validate_each,
    pb.Work.PERSONAL_TEST: Executor._validate_each,
    pb.Work.HOLDOUT: Executor._validate_each,
    pb.Work.TESTS: Executor._test,
}


def _begin(work: pb.Work, master: MasterProxy, client: str) -> Tensors:
    """The client's stored state. The master wants each client announced only if clients have state, or may hang."""
    return master.begin(client) if work.announce else {}


def _add_metrics(client: LocalClient, totals: Totals, total: _GroupTotal) -> None:
    total.totals.add(totals)
    for name, count in client.counts.items():
        total.result.counts[name] += count


def _add_names_alone(client: LocalClient, totals: Totals, total: _GroupTotal) -> None:
    """The master hears which figures a site has for a secure sum. That must not tell it that this client diverged."""
    zeros = dict.fromkeys(totals.sums, 0.0)
    total.totals.add(Totals(0.0, zeros, {name: torch.zeros_like(one) for name, one in totals.stats.items()}, zeros))
    for name in client.counts:
        total.result.counts[name] += 0


def _scored(result: pb.Result, scores: Scores) -> WorkOutput:
    for client, values in scores.by_client.items():
        result.clients.add(client=client, metrics=values)
    return WorkOutput(result, scores.totals, {})


def _training(report: pb.ClientReport, round: int) -> str:
    return f"the client {report.client!r} in round {round}"


def _failure(error: Exception | SystemExit, doing: str, size_key: str) -> FedloomError:
    if torch_private.is_out_of_memory(error):
        return FedloomError(
            f"{doing} ran out of memory. Lower {size_key} (client.accumulate keeps a training step's size), "
            "set client.autocast: bf16, or put fewer workers on the device."
        )
    if isinstance(error, FedloomError):
        return type(error)(f"{doing}: {error}")
    return explain(error, doing)
