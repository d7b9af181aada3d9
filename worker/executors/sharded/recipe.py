"""The job's algorithm on a rank's slices, and whole tensors for the master."""

import copy
from types import SimpleNamespace
from typing import Any

import torch

from fedloom.algorithm import Client
from fedloom.algorithms.worker_recipe import WorkerRecipe
from fedloom.model import optimizers
from fedloom.model.layout import Layout
from fedloom.model.tensors import Tensors, prefixed, under
from fedloom.worker.executors.sharded.passes import ShardedClient
from fedloom.worker.executors.sharded.slices import Slices


class ShardedRecipe(WorkerRecipe):
    """Rank 0 sums a group's uploads in host memory. The other ranks' groups stay empty."""

    def __init__(self, sliced: WorkerRecipe, whole: Layout, slices: Slices, leads: bool) -> None:
        job = sliced.job if leads else sliced.job.replace({"compression": None})
        super().__init__(job, copy.copy(sliced.algorithm), lambda: whole)
        self._sliced, self._slices, self._leads = sliced, slices, leads
        self._names = [entry.name for entry in whole.entries["parameters"]]

    def train(self, client: Client, stored: Tensors) -> tuple[Tensors, Tensors]:
        assert isinstance(client, ShardedClient)
        upload, state = self._sliced.train(client, stored)
        client.pool_totals()
        upload = self._slices.gather({name: upload[name] for name in self.algorithm.uploads()})
        if self.job.client.state == "average":
            upload |= self._state_to_average(client)
        return upload, self._slices.gather(state)

    def _state_to_average(self, client: Client) -> Tensors:
        """A rank's own upload packs its slices end to end, so the state is gathered by name and packed again."""
        whole = self._slices.gather(prefixed("optimizer", optimizers.export_state(client.optimizer, self._names)))
        if not self._leads:
            return {}
        state = {name: under(f"optimizer/{name}", whole) for name in self._names}
        optimizer = SimpleNamespace(param_groups=[{"params": self._names}], state=state)
        host = SimpleNamespace(device=torch.device("cpu"))
        whole_client: Any = SimpleNamespace(round=client.round, optimizer=optimizer, model=host)
        return self._optimizer_state.after(whole_client)[1]
