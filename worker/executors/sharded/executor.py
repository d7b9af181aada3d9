"""The executor of a worker whose model is spread over ranks. Each has one, and rank 0 has the others do as it does."""

import copy
import gc
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import nn

from fedloom.aggregation.combination import build_pipeline
from fedloom.aggregation.pipeline import GroupSum
from fedloom.algorithm import Algorithm, replaces
from fedloom.config.job import Job
from fedloom.errors import InputError, user_code
from fedloom.evaluation.metrics import Totals
from fedloom.model.optimizers import ELEMENTWISE
from fedloom.model.tensors import Tensors, prefixed, under
from fedloom.program import Program
from fedloom.protos import control_pb2 as pb
from fedloom.task import is_built_in
from fedloom.transport.channel import Disconnected
from fedloom.worker.executors.client import LocalClient, Plan
from fedloom.worker.executors.personal import PersonalModels
from fedloom.worker.executors.serial import Executor, Master, Outcome, Trained
from fedloom.worker.executors.sharded.fsdp import Fsdp
from fedloom.worker.executors.sharded.model import ShardedModel, Strategy
from fedloom.worker.executors.sharded.passes import PortionLoader, ShardedClient, ShardedEvaluator
from fedloom.worker.executors.sharded.ranks import Ranks
from fedloom.worker.executors.sharded.slices import Slices
from fedloom.worker.executors.sharded.sockets import Follower, Leader
from fedloom.worker.executors.sharded.tensor import TensorParallel
from fedloom.worker.job import ServedJob

_ON_WORKERS = ("load", "train", "step", "gradient", "extra_loss", "upload", "uploads")


def check(job: Job, algorithm: Algorithm) -> None:
    """Refuse what cannot run on a slice of the model."""
    if not algorithm.sends_weights:
        raise InputError(
            f"cluster.parallel: {job.algorithm.name} makes the whole model on each worker's device. Drop one."
        )
    if job.client.local or job.eval.finetune or replaces(algorithm, "personalize"):
        raise InputError("cluster.parallel does not work with personal models. Give each worker a whole model.")
    for method in _ON_WORKERS:
        if not is_built_in(getattr(algorithm, method)):
            raise InputError(
                f"cluster.parallel: {type(algorithm).__name__} has its own {method}(), which expects whole tensors "
                "where a rank holds slices. Use a built-in algorithm, or one that changes the master's methods alone."
            )
    for key, optimizer in job.client.optimizers().items():
        if optimizer.name not in ELEMENTWISE:
            raise InputError(
                f"{key}: with cluster.parallel, a rank steps on slices of dense tensors, which {optimizer.name} "
                f"cannot. Choose from: {', '.join(ELEMENTWISE)}."
            )
    if job.client.compile or job.client.cuda_graphs:
        raise InputError("cluster.parallel works with neither client.compile nor client.cuda_graphs. Remove them.")
    if job.client.lockstep:
        raise InputError("client.lockstep needs a whole model for each client. Remove it, or cluster.parallel.")
    if job.round.on_error == "skip":
        raise InputError(
            "cluster.parallel: an error in one rank leaves the others waiting, so the worker cannot skip the client. "
            "Remove round.on_error."
        )


class Relay:
    """When the connection is lost, all ranks give up at the same point, so they are in step for the next one."""

    def __init__(self, ranks: Ranks, slices: Slices, master: Master) -> None:
        self._ranks, self._slices, self._master = ranks, slices, master
        self._end: Disconnected | None = None

    def _on_rank_0(self, call: Callable[[], Any]) -> Any:
        try:
            return None if self._ranks.rank or self._end else call()
        except Disconnected as end:
            self._end = end

    def together(self, call: Callable[[], Any] = lambda: None) -> Any:
        """Call on rank 0, and then raise on all ranks if the connection is lost."""
        result = self._on_rank_0(call)
        if any(self._ranks.poll(self._end is not None)):
            raise self._end or Disconnected()
        return result

    def begin(self, client: str) -> Tensors:
        return self._slices.scatter(self.together(lambda: self._master.begin(client)))

    def store(self, client: str, state: Tensors) -> None:
        # Only rank 0 knows whether a client counts, so the others cannot wait for it here.
        self._on_rank_0(lambda: self._master.store(client, state))

    def stepped(self, client: LocalClient) -> None:
        self.together(lambda: self._master.stepped(client))

    def tick(self) -> None:
        self.together(lambda: self._master.tick())


OPEN, START, WORK = b"o", b"s", b"w"


def _modules_in(value: Any, depth: int = 3) -> Iterator[nn.Module]:
    if isinstance(value, nn.Module):
        yield value
    elif depth:
        inner = value if isinstance(value, list | tuple | Mapping) else getattr(value, "__dict__", ())
        for item in inner.values() if isinstance(inner, Mapping) else inner:
            yield from _modules_in(item, depth - 1)


class ShardedExecutor(Executor):
    """The model is built, checked and started whole in host memory. Then each rank moves its slice to its device.

    The algorithm trains on slices. Rank 0 gathers what it gives, and sums a group's uploads in host memory.
    """

    model: ShardedModel

    def __init__(self, ranks: Ranks, leader: Leader | None, own: Program, settings: str, index: int) -> None:
        self.ranks, self._leader = ranks, leader or Leader([])
        gc.collect()  # FSDP's cycles hold on to an earlier executor's model
        with self._all_ranks(OPEN + json.dumps([settings, index]).encode()):
            served = ServedJob(own, settings, index)
            check(served.job, served.algorithm)
            super().__init__(served, torch.device("cpu"))
            self._strategy([self.model.module])  # refuses a model before the master sends its weights
            self._compare_ranks()
        #: This rank's slices of `message`.
        self._own_message: Tensors = {}

    @contextmanager
    def _all_ranks(self, order: bytes) -> Iterator[None]:
        self._leader.order(order)
        if self.ranks.rank:
            yield
        else:
            with self._leader.together():
                yield

    def _strategy(self, models: list[nn.Module]) -> Strategy:
        if self.job.cluster.parallel == "fsdp":
            return Fsdp(models, self.job, self.ranks)
        return TensorParallel(models, self.ranks)

    def _compare_ranks(self) -> None:
        held = json.dumps([self.job.cluster.parallel, self.fingerprint, self.served.ids, self.served.sizes])
        if len(set(self.ranks.exchange(hashlib.sha256(held.encode()).digest()))) > 1:
            raise InputError("this worker's ranks differ in their model or clients. Give all the same job and files.")

    def start(self, tensors: Tensors) -> None:
        ranks = self.ranks
        with self._all_ranks(START):
            for rank in () if ranks.rank else range(1, ranks.count):
                ranks.send(rank, tensors)
            earlier = set(_modules_in(self.served.task))
            super().start(ranks.receive(0) if ranks.rank else tensors)
            # What start() has kept, such as a reference model, is as large as the model, and is sharded too.
            known = earlier | set(self.model.module.modules())
            with user_code("sharding the model"):
                self._shard([self.model.module, *(kept for kept in _modules_in(self.served.task) if kept not in known)])
            ranks.poll(0)

    def _shard(self, models: list[nn.Module]) -> None:
        whole, job, task = self.model.layout, self.job, self.served.task
        if any(hasattr(weight, "quant_state") for weight in models[0].parameters()):
            raise InputError("cluster.parallel cannot shard weights in 4 bits. Remove it, or task.quantize.")
        self.model = ShardedModel(models, self._strategy(models), self.ranks)
        self._slices = Slices(self.ranks, whole, self.model.dims, self.algorithm._like_parameters)
        self.pipeline = build_pipeline(job, copy.copy(self.algorithm), lambda: whole)
        loader = PortionLoader(job, task, self.model, self.ranks)
        self._resident = replace(self._resident, model=self.model, loader=loader)
        self.personal = PersonalModels(self._resident, self.algorithm)  # the old one holds on to the whole model
        self.evaluator = ShardedEvaluator(job, task, self.model, self.ranks, loader)

    def carry_out(self, work: pb.Work, master: Master) -> Outcome:
        with self._all_ranks(WORK + work.SerializeToString()):
            if work.HasField("broadcast"):
                self._own_message.clear()
                self._own_message = self._slices.scatter(self.message)
            relay = Relay(self.ranks, self._slices, master)
            outcome = super().carry_out(work, relay)
            relay.together()
        return outcome

    def _client(self, data: object, plan: Plan, master: Master) -> LocalClient:
        return ShardedClient(self.ranks, self._resident, self._own_message, data, plan, master.stepped)

    def _load_global(self) -> None:
        self.model.reset()
        self.algorithm.load(self.model, self._own_message)

    def _hand_in(
        self, client: LocalClient, trained: Trained, report: pb.ClientReport, group: GroupSum, master: Master
    ) -> Totals | None:
        assert isinstance(client, ShardedClient)
        client.pool_totals()
        gather = self._slices.gather
        optimizer = under("optimizer", gather(prefixed("optimizer", trained.optimizer)))
        whole = Trained(gather(trained.upload), gather(trained.state), optimizer, trained.score)
        return None if self.ranks.rank else super()._hand_in(client, whole, report, group, master)


def follow(program: Program, ranks: Ranks, follower: Follower) -> NoReturn:
    executor: Any = None
    no_master: Any = None
    while True:
        order = follower.orders.get()
        verb, details = order[:1], order[1:]
        if verb == OPEN:
            executor = None
            executor = ShardedExecutor(ranks, None, program, *json.loads(details))
        elif verb == START:
            executor.start({})
        else:
            work = pb.Work.FromString(details)
            with suppress(Disconnected):  # rank 0 will connect again
                executor.carry_out(work, no_master)
