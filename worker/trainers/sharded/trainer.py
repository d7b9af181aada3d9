"""The trainer of a worker whose model is spread over ranks.

The model is built, checked and started whole in host memory. Then each rank moves its slice to its device, and the
algorithm trains on slices. Rank 0 gathers what each client gives, and its executor sums that in host memory.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import nn

from fedloom.aggregation.transforms.codec import RESIDUAL
from fedloom.errors import InputError, user_code
from fedloom.model.flat import FlatModel
from fedloom.model.tensors import Tensors, prefixed, under
from fedloom.plan import Plan
from fedloom.protos import control_pb2 as pb
from fedloom.transport.channel import Disconnected
from fedloom.worker.job import Workload
from fedloom.worker.trainers.batch_plan import BatchPlan
from fedloom.worker.trainers.client import LocalClient
from fedloom.worker.trainers.personal import PersonalModels
from fedloom.worker.trainers.serial import Trainer
from fedloom.worker.trainers.sharded.fsdp import Fsdp
from fedloom.worker.trainers.sharded.model import ShardedModel, Strategy
from fedloom.worker.trainers.sharded.orders import START, WORK, Orders
from fedloom.worker.trainers.sharded.passes import PortionLoader, ShardedClient, ShardedEvaluator
from fedloom.worker.trainers.sharded.ranks import Ranks
from fedloom.worker.trainers.sharded.slices import Slices
from fedloom.worker.trainers.sharded.tensor import TensorParallel
from fedloom.worker.work import ClientOutput, MasterProxy


class _MasterOfAllRanks:
    """The master as every rank sees it, though only rank 0 talks to it.

    When the connection is lost, all ranks give up at the same point, so they are in step for the next connection.
    """

    def __init__(self, ranks: Ranks, slices: Slices, master: MasterProxy) -> None:
        self._ranks = ranks
        self._slices = slices
        self._master = master
        self._end: Disconnected | None = None

    def _on_rank_0(self, call: Callable[[], Any]) -> Any:
        if self._ranks.rank != 0 or self._end:
            return None
        try:
            return call()
        except Disconnected as end:
            self._end = end
            return None

    def check_connection(self) -> None:
        """Raise on all ranks if rank 0 has lost the connection."""
        if any(self._ranks.poll(self._end is not None)):
            raise self._end or Disconnected()

    def begin(self, client: str) -> Tensors:
        stored = self._on_rank_0(lambda: self._master.begin(client))
        self.check_connection()
        # Only rank 0 compresses, so it keeps the whole of what compression has lost.
        residual = {RESIDUAL: stored.pop(RESIDUAL)} if stored and RESIDUAL in stored else {}
        return self._slices.scatter(stored) | residual

    def store(self, client: str, state: Tensors) -> None:
        # Only rank 0 knows whether a client counts, so the others cannot wait for it here.
        self._on_rank_0(lambda: self._master.store(client, state))

    def stepped(self, client: LocalClient) -> None:
        self._on_rank_0(lambda: self._master.stepped(client))
        self.check_connection()

    def tick(self) -> None:
        self._on_rank_0(lambda: self._master.tick())
        self.check_connection()


def _modules_in(value: Any, depth: int = 3) -> Iterator[nn.Module]:
    """The modules that an object holds, in its attributes and in containers, down to this depth."""
    if isinstance(value, nn.Module):
        yield value
        return
    if depth == 0:
        return
    if isinstance(value, list | tuple):
        items = list(value)
    elif isinstance(value, Mapping):
        items = list(value.values())
    else:
        items = list(getattr(value, "__dict__", {}).values())
    for item in items:
        yield from _modules_in(item, depth - 1)


def check_not_quantized(model: nn.Module) -> None:
    if any(hasattr(weight, "quant_state") for weight in model.parameters()):
        raise InputError("cluster.parallel cannot shard weights in 4 bits. Remove it, or task.quantize.")


class ShardedTrainer(Trainer):
    def __init__(self, workload: Workload, plan: Plan, model: FlatModel, orders: Orders) -> None:
        super().__init__(workload, plan, model)
        self.sharding = self.job.cluster.parallel
        self._orders = orders
        self._ranks = orders.ranks
        self._strategy([model.module])  # refuses a model before the master sends its weights

    def _strategy(self, models: list[nn.Module]) -> Strategy:
        if self.sharding == "fsdp":
            return Fsdp(models, self.job, self._ranks)
        return TensorParallel(models, self._ranks)

    @contextmanager
    def starting(self, tensors: Tensors) -> Iterator[Tensors]:
        ranks, task = self._ranks, self.workload.task
        with self._orders.on_all_ranks(START):
            if ranks.rank == 0:
                for rank in range(1, ranks.count):
                    ranks.send(rank, tensors)
            else:
                tensors = ranks.receive(0)
            known = set(_modules_in(task))
            yield tensors
            # What start() has kept, such as a reference model, is as large as the model, and is sharded too.
            known |= set(self.model.module.modules())
            kept = [module for module in _modules_in(task) if module not in known]
            with user_code("sharding the model"):
                self._shard([self.model.module, *kept])
            ranks.poll(0)  # rank 0 reports that it has started only when all have
        self.personal = PersonalModels(self.context, self.algorithm)
        self.needs_only_mean_delta = False  # each delta must be gathered first

    def _shard(self, models: list[nn.Module]) -> None:
        job, task, ranks = self.job, self.workload.task, self._ranks
        check_not_quantized(models[0])
        whole_layout = self.model.layout
        model = ShardedModel(models, self._strategy(models), ranks)
        self._slices = Slices(ranks, whole_layout, model.dims, self.algorithm.parameter_shaped)
        # The executor's plan describes the whole model. The algorithm that trains sees this rank's slices.
        sliced_plan = Plan(job, copy.copy(self.algorithm), lambda: model.layout)
        self.algorithm = sliced_plan.algorithm
        self.optimizer_state = sliced_plan.optimizer_state
        loader = PortionLoader(job, task, model, ranks)
        extra_loss = self.algorithm.extra_loss if self.context.extra_loss else None
        self.context = replace(self.context, model=model, loader=loader, extra_loss=extra_loss)
        evaluator = ShardedEvaluator(job, task, model, ranks, loader)
        if "test_data" in vars(self.evaluator):  # it is loaded already, and a site may have renamed its clients
            evaluator.test_data = self.evaluator.test_data
        self.evaluator = evaluator

    @contextmanager
    def working(self, work: pb.Work, broadcast: Tensors, master: MasterProxy) -> Iterator[MasterProxy]:
        with self._orders.on_all_ranks(WORK + work.SerializeToString()):
            if work.HasField("broadcast"):
                self.message.clear()  # frees the old slices first
                self.message = self._slices.scatter(broadcast)
            shared_master = _MasterOfAllRanks(self._ranks, self._slices, master)
            yield shared_master
            shared_master.check_connection()

    def new_client(self, data: Any, batch_plan: BatchPlan, stored: Tensors, master: MasterProxy) -> LocalClient:
        return ShardedClient(self._ranks, self.context, self.message, data, batch_plan, master.stepped)

    def gather(self, client: LocalClient, output: ClientOutput) -> ClientOutput | None:
        assert isinstance(client, ShardedClient)
        client.pool_totals()
        optimizer = under("optimizer", self._slices.gather(prefixed("optimizer", output.optimizer)))
        upload = self._slices.gather(output.upload)
        state = self._slices.gather(output.state)
        if self._ranks.rank != 0:
            return None
        return ClientOutput(upload, state, optimizer, output.score)
