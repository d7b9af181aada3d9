"""The serial executor, with fewer passes over a CPU's memory where a client gives nothing but its delta."""

import math
import weakref

import torch
from torch import Tensor

from fedloom.aggregation.pipeline import GroupSum, Pipeline
from fedloom.algorithm import replaces
from fedloom.evaluation.metrics import Totals
from fedloom.model.flat import FlatModel
from fedloom.model.tensors import Tensors
from fedloom.protos import control_pb2 as pb
from fedloom.worker.executors.client import LocalClient
from fedloom.worker.executors.serial import Executor, Master, Outcome, Trained


def only_deltas(pipeline: Pipeline, model: FlatModel) -> bool:
    """Whether all that the job takes from a trained client's model is its delta, and only for the group's mean."""
    layout, job = model.layout, pipeline.job
    return not (
        replaces(pipeline.algorithm, "load", "upload", "uploads")
        or pipeline.keeps_client_state
        or job.client.state != "reset"
        or pipeline.weighting.metric
        or pipeline.private
        or pipeline.packing
        or layout.entries["buffers"]
        or layout.entries["counters"]
        or [buffer.dtype for _, buffer in model.runs] != [layout.dtype()]
    )


class FusedExecutor(Executor):
    """One pass subtracts a client's weights, adds them to the mean, and loads the global ones for the next client."""

    def start(self, tensors: Tensors) -> None:
        super().start(tensors)
        self._only_deltas = only_deltas(self.pipeline, self.model)
        #: The global parameters, if the model has them already.
        self._loaded: weakref.ref[Tensor] | None = None

    def _train_group(self, work: pb.Work, master: Master) -> Outcome:
        self._fusing = self._only_deltas and len(work.clients) > 1 and self.model.device.type == "cpu"
        return super()._train_group(work, master)

    def _load_global(self) -> None:
        loaded, self._loaded = self._loaded() if self._loaded else None, None
        if loaded is not None and loaded is self.message["parameters"]:
            self.model.reset()
        else:
            super()._load_global()

    def _upload(self, client: LocalClient) -> Tensors:
        return {} if self._fusing else super()._upload(client)

    def _hand_in(
        self, client: LocalClient, trained: Trained, report: pb.ClientReport, group: GroupSum, master: Master
    ) -> Totals | None:
        if self._fusing:
            (weights,), start, totals = self.model.checked_runs(), self.message["parameters"], client.totals()
            # With a finite square, the weights are too small for a difference to overflow.
            if math.isfinite(float(torch.dot(weights, weights)) + totals.sums.get("loss", 0)):
                group.add_difference(self._report(client, totals, report), start, weights)
                self._loaded = weakref.ref(start)
                return totals
            trained = trained._replace(upload=super()._upload(client))
        return super()._hand_in(client, trained, report, group, master)
