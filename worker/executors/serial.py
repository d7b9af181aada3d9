"""The serial executor: it trains a group's clients one after another on one resident model, and evaluates."""

import contextlib
import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch

from fedloom.aggregation.combination import build_pipeline
from fedloom.aggregation.pipeline import GroupSum, mismatch
from fedloom.algorithm import Algorithm, ClientResult, check_load, check_tensors, replaces
from fedloom.errors import FedloomError, InputError, Interrupted, UnskippableError, explain, suggest, user_code
from fedloom.evaluation.evaluator import Evaluator, Scores
from fedloom.evaluation.metrics import Totals
from fedloom.model import torch_private
from fedloom.model.build import build_module, fingerprint, layers_digest
from fedloom.model.flat import FlatModel
from fedloom.model.load_check import start_checked
from fedloom.model.loader import Loader
from fedloom.model.saved_check import SavedCheck
from fedloom.model.seeding import seed_all
from fedloom.model.tensors import Recycler, Tensors, is_finite, prefixed, under
from fedloom.protos import control_pb2 as pb
from fedloom.task import is_built_in, overrides
from fedloom.transport.channel import Disconnected
from fedloom.worker.executors.capture import Compiled, Graphs
from fedloom.worker.executors.client import LocalClient, Plan, Resident, tolerate_single_values
from fedloom.worker.executors.own_loop import train_by_own_loop
from fedloom.worker.executors.personal import PersonalModels
from fedloom.worker.job import ServedJob

_Report = pb.ClientReport
#: In a client's stored state: the batch at which `client.steps` goes on.
POSITION = "position"


class Master(Protocol):
    """What work needs from the connection. Each method raises `Disconnected` once that is lost."""

    def begin(self, client: str) -> Tensors:
        """Say which client comes next, and get its stored state."""

    def store(self, client: str, state: Tensors) -> None: ...

    def stepped(self, client: LocalClient) -> None: ...

    def tick(self) -> None:
        """Called before each batch of an evaluation."""


class Outcome(NamedTuple):
    """Of a piece of work."""

    result: pb.Result
    totals: Totals
    upload: Tensors


class Trained(NamedTuple):
    """What a client's training leaves."""

    upload: Tensors
    state: Tensors
    optimizer: Tensors
    #: The metric that softmax weighting reads.
    score: float


class Member(NamedTuple):
    """A client of a group, ready to train."""

    client: LocalClient
    plan: Plan
    stored: Tensors
    report: _Report


class Group(NamedTuple):
    """A group in training, and what its clients have given so far."""

    work: pb.Work
    master: Master
    result: pb.Result
    sum: GroupSum
    totals: Totals


class Executor:
    """It lasts from one connection to the next."""

    def __init__(self, served: ServedJob, device: torch.device) -> None:
        job, task = served.job, served.task
        self.served, self.job, self.algorithm = served, job, served.algorithm
        with user_code("preparing the model"):
            self.model = FlatModel(build_module(task, job.seed), device, job.client.local)
        self.fingerprint = fingerprint(self.model, task, self.algorithm.sends_weights)
        self.layers_digest = layers_digest(self.model.module)
        self.pipeline = build_pipeline(job, self.algorithm, lambda: self.model.layout)
        self.evaluator = Evaluator(job, task, self.model)
        compiled = Compiled(self.model.module, job.client) if job.client.compile else None
        graphs = Graphs(self.model) if job.client.cuda_graphs and device.type == "cuda" else None
        loader = Loader(task, device, job.cluster.loader_workers)
        extra_loss = self.algorithm.extra_loss if replaces(self.algorithm, "extra_loss") else None
        self._resident = Resident(job, task, served.metrics, self.model, loader, compiled, graphs, extra_loss)
        self._optimizer_state, self._memory = self.pipeline.optimizer_state, Recycler()
        #: The master's latest broadcast, and the device on which its tensors are received and summed.
        self.message: Tensors = {}
        self.inbox = device
        self.started = False
        self._saved_check: SavedCheck | None = None
        self._checked_round = 0
        #: The master's name for the run.
        self.run = ""

    def start(self, tensors: Tensors) -> None:
        """Become the job's starting model."""
        needed = ("parameters",) if tensors and not self.algorithm.sends_weights else ()
        self.model.load_named(tensors, "the master's starting model", needed)  # type: ignore[arg-type]
        self._saved_check = self._open_saved_check()
        with user_code("the task's start()"):
            start_checked(self.model, self.served.task)
        self.model.settle()
        if self._saved_check:
            self._saved_check.check("the task's start()")
        self.personal = PersonalModels(self._resident, self.algorithm)
        self.started = True

    def _open_saved_check(self) -> SavedCheck | None:
        """None unless the user's own code is handed the model."""
        task = self.served.task
        handlers = (task.start, task.train_client, type(self.algorithm))
        built_in = all(map(is_built_in, handlers))
        if built_in or self.job.cluster.parallel:
            return None
        return SavedCheck(self.model, task, self.job.seed, self._sample_batch)

    def _sample_batch(self) -> Any:
        data: Any = next(filter(len, map(self.served.data, self.served.ids)))  # type: ignore[arg-type]
        indices = torch.arange(min(len(data), self.job.client.batch_size))
        (loaded,) = self._resident.loader.load(data, [(indices, 0)])
        return loaded.batch

    def carry_out(self, work: pb.Work, master: Master) -> Outcome:
        if work.HasField("broadcast") and not self.job.cluster.parallel:
            check_load(self.algorithm, self.model, self.message)
        if work.kind == pb.Work.COUNT:
            return self._count(work, master)
        return self._train_group(work, master) if work.kind == pb.Work.TRAIN else self._evaluate(work, master)

    def _train_group(self, work: pb.Work, master: Master) -> Outcome:
        uploads = GroupSum(self.pipeline, work.round, len(work.clients), self._memory)
        self._train_members(group := Group(work, master, pb.Result(), uploads, Totals()))
        if self._saved_check and self._checked_round != work.round:
            self._checked_round = work.round
            self.model.reset()
            self._saved_check.check("training")
        return Outcome(group.result, group.totals, uploads.encode())

    def _train_members(self, group: Group) -> None:
        for id in group.work.clients:
            if member := self._enrol(id, group):
                self._train_alone(member, group)
            del member  # with its optimizer, before the next one is made

    def _enrol(self, id: str, group: Group) -> Member | None:
        """None for a client that has no examples, or that is skipped for an error."""
        work, master = group.work, group.master
        stored = master.begin(id) if work.announce else {}  # asked for when clients have state, or may hang
        with self._training(report := group.result.clients.add(client=id), group):
            if len(data := self.served.data(id)):  # type: ignore[arg-type]
                plan = self._plan(work.round, id, data, int(stored.get(POSITION, 0)))
                return Member(self._client(data, plan, master), plan, stored, report)
            report.outcome = _Report.EMPTY
        return None

    def _training(self, report: _Report, group: Group) -> contextlib.AbstractContextManager[None]:
        return self._guarded(report, f"the client {report.client!r} in round {group.work.round}", "client.batch_size")

    def _train_alone(self, member: Member, group: Group) -> None:
        with self._training(member.report, group):
            self._add(member, self._train(member.client, member.plan, member.stored, group.master), group)

    def _add(self, member: Member, trained: Trained, group: Group) -> None:
        if own := self._hand_in(member.client, trained, member.report, group.sum, group.master):
            group.totals.add(own)
            for name, count in member.client.counts.items():
                group.result.counts[name] += count

    def _plan(self, round: int, client: str, data: object, position: int) -> Plan:
        return self._resident.plan(round, client, data, position)

    def _client(self, data: object, plan: Plan, master: Master) -> LocalClient:
        return LocalClient(self._resident, self.message, data, plan, master.stepped)

    def _load_global(self) -> None:
        self.model.reset()
        self.algorithm.load(self.model, self.message)

    def _train(self, client: LocalClient, plan: Plan, stored: Tensors, master: Master) -> Trained:
        module, algorithm = self.model.module, self.algorithm
        seed_all(plan.seed, self.model.device)
        self._load_global()
        self.personal.load_local(stored)
        self.model.set_training(True)
        client.state = under("algorithm", stored)
        versions = {name: torch_private.version(tensor) for name, tensor in client.message.items()}
        with tolerate_single_values(module) if plan.has_single() else contextlib.nullcontext():
            self._optimizer_state.before(client, stored)
            if overrides(self.served.task, "train_client"):
                train_by_own_loop(client, self._resident, plan, master.stepped)
            else:
                algorithm.train(client)
            optimizer = self._optimizer_state.export(client)
            upload = self._upload(client)
        check_conduct(algorithm, client, versions)
        return self._trained(client, plan, upload, optimizer, master)

    def _upload(self, client: LocalClient) -> Tensors:
        return {name: tensor.detach() for name, tensor in self.algorithm.upload(client).items()}

    def _trained(self, client: LocalClient, plan: Plan, upload: Tensors, optimizer: Tensors, master: Master) -> Trained:
        """The resident model must hold the client's trained weights."""
        for part in self.pipeline.parts:
            part.check_upload(client, upload)
        state = prefixed("algorithm", client.state) | self.personal.local_state()
        if self.pipeline.keeps_position:
            state[POSITION] = torch.tensor(plan.end)
        return Trained(upload, state, optimizer, self._score(client.id, master))

    def _hand_in(
        self, client: LocalClient, trained: Trained, report: _Report, group: GroupSum, master: Master
    ) -> Totals | None:
        """Store the client's state, add its upload to the group's and give its totals, unless a value is not finite."""
        pipeline, totals = self.pipeline, client.totals()
        kept, averaged = pipeline.optimizer_state.after(client.round, trained.optimizer, self.inbox)
        upload, state = trained.upload | averaged, trained.state | kept
        if problem := mismatch(pipeline.uploads(client.round), upload):
            raise InputError(f"the algorithm's upload() does not fit its uploads(): {problem}")
        finite = math.isfinite(trained.score / pipeline.weighting.temperature + totals.sums.get("loss", 0))
        if not (finite and all(map(is_finite, (*upload.values(), *state.values())))):
            report.outcome = _Report.NOT_FINITE
            return None
        if pipeline.keeps_client_state:
            master.store(client.id, state)
        group.add(self._report(client, totals, report, trained.score), upload)
        return totals

    def _report(self, client: LocalClient, totals: Totals, report: _Report, score: float = 0.0) -> ClientResult:
        report.examples, report.steps, report.score = client.examples, client.steps, score
        # A summed metric, such as AUC, may have no value on one client, so it is computed only when asked for.
        report.metrics.update(totals.values(self.served.metrics if self.job.eval.per_client else {}))
        return ClientResult(client.id, client.examples, client.steps, score=score)

    def _score(self, client: str, master: Master) -> float:
        """The weighting metric of the model that the client just trained, on its own validation data."""
        metric, metrics = self.pipeline.weighting.metric, self.served.metrics
        if metric is None:
            return 0.0
        if metric not in (known := ["loss", *metrics]):
            raise InputError(f"server.weighting.metric: the task has no metric '{metric}'. {suggest(metric, known)}")
        values = self.evaluator.validate(client, self.served.key(client), master.tick).totals.values(metrics)
        if metric not in values:
            raise InputError("softmax weighting needs validation data for every client. Define validation_data().")
        return values[metric]

    def _count(self, work: pb.Work, master: Master) -> Outcome:
        result = pb.Result()
        for client in work.clients:
            if work.announce:
                master.begin(client)
            report = result.clients.add(client=client)
            with self._guarded(report, f"counting the examples of the client {client!r}", "the client's size"):
                report.examples = len(self.served.data(client))  # type: ignore[arg-type]
        return Outcome(result, Totals(), {})

    def _evaluate(self, work: pb.Work, master: Master) -> Outcome:
        result, scores = pb.Result(), Scores()
        if work.kind == pb.Work.TEST:
            with self._guarded(None, f"testing round {work.round}", "eval.batch_size"):
                self._load_global()
                scores = self.evaluator.test(work.shard, master.tick)
        for client in work.clients:
            stored = master.begin(client) if work.announce else {}
            report = _Report(client=client)
            with self._guarded(report, f"validating the client {client!r} in round {work.round}", "eval.batch_size"):
                self._load_global()
                if work.kind == pb.Work.PERSONAL:
                    self.personal.load(client, stored, partial(self.served.data, client), master.tick)
                scores.add(self.evaluator.validate(client, self.served.key(client), master.tick))
            if report.outcome == _Report.RAISED:
                result.clients.append(report)
        for client, values in scores.by_client.items():
            result.clients.add(client=client, metrics=values)
        return Outcome(result, scores.totals, {})

    @contextlib.contextmanager
    def _guarded(self, report: _Report | None, doing: str, size_key: str) -> Iterator[None]:
        """An error ends the run. With `round.on_error: skip`, a client's error only goes into its report."""
        try:
            yield
        except (Disconnected, Interrupted):
            raise
        except (Exception, SystemExit) as error:
            failure = _failure(error, doing, size_key)
            if report is None or self.job.round.on_error != "skip" or self._reaches_others(error):
                raise failure from error
            report.outcome, report.error = _Report.RAISED, str(failure)[-4000:].encode(errors="replace").decode()

    def _reaches_others(self, error: BaseException) -> bool:
        """Whether the error may come of other clients, or may spoil them, so that skipping it would not do."""
        # A GPU's error lasts. Memory may have been taken by an earlier client, which privacy cannot allow.
        lasting = isinstance(error, UnskippableError | SystemExit | torch.AcceleratorError)
        return lasting or (self.pipeline.private and torch_private.is_out_of_memory(error))


def check_conduct(algorithm: Algorithm, client: LocalClient, versions: dict[str, int]) -> None:
    """Refuse what would be lost, or would reach the worker's next client. `versions` are the message's."""
    if client.state and not algorithm.keeps_client_state:
        raise UnskippableError(
            f"the algorithm wrote client.state[{next(iter(client.state))!r}], which would be thrown away. "
            "Set keeps_client_state = True on its class, or use client.scratch for what need not last."
        )
    if algorithm.job.client.clip and client.steps and client.clipped_at < 0:
        raise UnskippableError(
            "client.clip had no effect. Use client.backward() or client.optimizer, or remove the key."
        )
    check_tensors(client.state, "client.state")
    for name, version in versions.items():
        if name not in client.message or torch_private.version(client.message[name]) != version:
            raise UnskippableError(f"the algorithm changed client.message[{name!r}], which clients share. Clone it.")


def _failure(error: Exception | SystemExit, doing: str, size_key: str) -> FedloomError:
    if torch_private.is_out_of_memory(error):
        return FedloomError(
            f"{doing} ran out of memory. Lower {size_key} (client.accumulate keeps a training step's size), "
            "set client.autocast: bf16, or put fewer workers on the device."
        )
    return type(error)(f"{doing}: {error}") if isinstance(error, FedloomError) else explain(error, doing)
