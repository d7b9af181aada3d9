"""A site whose model is spread over ranks. Each has one, and rank 0 orders the others to do as it does."""

import gc
import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from fedloom.algorithm import Algorithm
from fedloom.errors import InputError, user_code
from fedloom.model.tensors import Tensors
from fedloom.program import Program
from fedloom.protos import control_pb2 as pb
from fedloom.worker.executors.serial import Master
from fedloom.worker.executors.sharded import rules
from fedloom.worker.executors.sharded.fsdp import Fsdp
from fedloom.worker.executors.sharded.model import ShardedModel, Strategy
from fedloom.worker.executors.sharded.passes import PortionLoader, ShardedClient, ShardedEvaluator
from fedloom.worker.executors.sharded.ranks import Ranks
from fedloom.worker.executors.sharded.recipe import ShardedRecipe
from fedloom.worker.executors.sharded.relay import Relay
from fedloom.worker.executors.sharded.slices import Slices
from fedloom.worker.executors.sharded.sockets import Leader
from fedloom.worker.executors.sharded.tensor import TensorParallel
from fedloom.worker.job import Site

OPEN, START, WORK = b"o", b"s", b"w"


def _modules_in(value: Any, depth: int = 3) -> Iterator[nn.Module]:
    if isinstance(value, nn.Module):
        yield value
    elif depth:
        inner = value if isinstance(value, list | tuple | Mapping) else getattr(value, "__dict__", ())
        for item in inner.values() if isinstance(inner, Mapping) else inner:
            yield from _modules_in(item, depth - 1)


class ShardedSite(Site):
    """The model is built, checked and started whole in host memory. Then each rank moves its slice to its device."""

    client_type = ShardedClient
    model: ShardedModel

    def __init__(self, ranks: Ranks, leader: Leader | None, own: Program, settings: str, index: int) -> None:
        self.ranks, self._leader = ranks, leader or Leader([])
        gc.collect()  # FSDP's cycles hold on to an earlier site's model
        with self._all_ranks(OPEN + json.dumps([settings, index]).encode()):
            super().__init__(own, settings, index, torch.device("cpu"))
            self._strategy([self.model.module])  # refuses a model before the master sends its weights
            self._compare_ranks()
        #: This rank's slices of `message`.
        self.own_message: Tensors = {}

    @contextmanager
    def _all_ranks(self, order: bytes) -> Iterator[None]:
        self._leader.order(order)
        if self.ranks.rank:
            yield
        else:
            with self._leader.together():
                yield

    def _check(self, algorithm: Algorithm) -> None:
        rules.check(self.job, algorithm)

    def _strategy(self, models: list[nn.Module]) -> Strategy:
        if self.job.cluster.parallel == "fsdp":
            return Fsdp(models, self.job, self.ranks)
        return TensorParallel(models, self.ranks)

    def _compare_ranks(self) -> None:
        held = json.dumps([self.job.cluster.parallel, self.fingerprint, self.ids, self.sizes])
        if len(set(self.ranks.exchange(hashlib.sha256(held.encode()).digest()))) > 1:
            raise InputError("this worker's ranks differ in their model or clients. Give all the same job and files.")

    def start(self, tensors: Tensors) -> None:
        ranks = self.ranks
        with self._all_ranks(START):
            for rank in () if ranks.rank else range(1, ranks.count):
                ranks.send(rank, tensors)
            before = dict(vars(self.task))
            super().start(ranks.receive(0) if ranks.rank else tensors)
            # What the task has just kept, such as a reference model, is as large as the model, and is sharded too.
            kept = [value for name, value in vars(self.task).items() if before.get(name) is not value]
            own = set(self.model.module.modules())
            with user_code("sharding the model"):
                self._shard([self.model.module, *(module for module in _modules_in(kept) if module not in own)])
            ranks.poll(0)

    def _shard(self, models: list[nn.Module]) -> None:
        whole = self.model.layout
        self.model = ShardedModel(models, self._strategy(models), self.ranks)
        self._slices = Slices(self.ranks, whole, self.model.dims)
        self.recipe = ShardedRecipe(self.recipe, whole, self._slices, leads=not self.ranks.rank)
        self.loader = PortionLoader(self)
        self.evaluator = ShardedEvaluator(self, lambda: self._relay.together(self.tick))

    @contextmanager
    def working(self, work: pb.Work, master: Master) -> Iterator[Master]:
        with self._all_ranks(WORK + work.SerializeToString()):
            if work.HasField("broadcast"):
                self.own_message.clear()
                self.own_message = self._slices.scatter(self.message)
            self._relay = Relay(self.ranks, self._slices, master)
            yield self._relay
            self._relay.together()

    def load_global(self) -> None:
        self.model.reset()
        self.recipe.algorithm.load(self.model, self.own_message)
