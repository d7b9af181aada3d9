"""The loss and the metrics of several clients' batches, from one pass."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedloom.config.job import Job
from fedloom.evaluation.means import Loss, Measured
from fedloom.evaluation.metrics import Meter, Reading, Totals
from fedloom.model.batched import Slots, for_each_row, row_of
from fedloom.model.devices import autocast
from fedloom.model.flat import FlatModel
from fedloom.model.tensors import map_tensors
from fedloom.task import Metric, Task


class Passed(NamedTuple):
    #: The clients' losses.
    loss: Tensor
    #: By their place among the weights, the tensors that the pass assigned to the model in place of those.
    assigned: dict[int, Tensor]


class Computed(NamedTuple):
    """All that a pass gives. It is tensors and plain values, so that the pass can be replayed."""

    assigned: dict[int, Tensor]
    measured: Measured
    #: None if nothing will read them.
    output: Any
    target: Any
    #: None if the metrics must be read client by client.
    reading: Reading | None


class Together:
    """Make one for each set of clients. It falls back to reading metrics client by client, which may round otherwise.

    If that outlasted the set, results would depend on which worker had which clients before.
    """

    def __init__(
        self,
        job: Job,
        task: Task,
        model: FlatModel,
        metrics: Mapping[str, Metric],
        own: Sequence[Tensor] = (),
        confusion: bool = False,
        loss: Loss | None = None,
    ) -> None:
        """`own` are the model's tensors of which each client has its own. Pass a `loss` to reuse its probes."""
        self._job = job
        self._task = task
        self._model = model
        self._metrics = metrics
        self._slots = Slots(model.module, own)
        self._loss = loss or Loss(task)
        self._meter = Meter(metrics)
        self._confusion = confusion
        #: Whether the metrics are read client by client. Those with stats() or with Python code cannot run under vmap.
        self._apart = self._meter.has_stats

    def forward(self, batch: Any, examples: int, totals: Sequence[Totals], weights: Sequence[Tensor] = ()) -> Passed:
        """`batch` and `weights` are stacked. Each client's figures are added to its `totals`."""
        if len(totals) > 1:
            return self.count(self.compute(batch, examples, weights), totals, weights)
        with autocast(self._job, self._model.device):  # a single row is quicker without vmap
            batch, weights = row_of((batch, weights), 0)
            assigned, measured, output, target, reading = self._pass(batch, weights, examples)
            self._read_apart(totals[0], (weights, measured, output, target), reading)
        return Passed(measured.loss, map_tensors(lambda tensor: tensor[None], assigned))

    def compute(self, batch: Any, examples: int, weights: Sequence[Tensor]) -> Computed:
        """The first half of `forward`, which runs the model."""

        def one(inputs: tuple[Any, Sequence[Tensor]]) -> Computed:
            return self._pass(*inputs, examples)

        with autocast(self._job, self._model.device):
            return for_each_row(one, (batch, weights), self._model.device)

    def count(self, computed: Computed, totals: Sequence[Totals], weights: Sequence[Tensor]) -> Passed:
        """The second half, which adds each client's figures to its `totals`."""
        assigned, measured, output, target, reading = computed
        if reading is None:
            with autocast(self._job, self._model.device):
                for row, own in enumerate(totals):
                    self._read_apart(own, row_of((weights, measured, output, target), row))
        else:
            reading.add_rows(totals)
            if isinstance(output, Tensor) and isinstance(target, Tensor) and (output.ndim, target.ndim) == (3, 2):
                totals[0].add_confusion(output.flatten(0, 1), target.flatten())  # only their sum is ever shown
        return Passed(measured.loss, assigned)

    def _pass(self, batch: Any, weights: Sequence[Tensor], examples: int) -> Computed:
        module = self._model.module
        reading = None
        with self._slots.holding(weights):
            output, target = self._task.forward(module, batch)
            measured = self._loss(output, target, examples)
            if not self._apart:
                try:
                    reading = self._meter.read(module, output, target, measured)
                except Exception:  # if vmap is not the cause, it is raised again for the client that is
                    self._apart = True
            pairs = enumerate(zip(self._slots.held(), weights, strict=True))
            assigned = {index: now for index, (now, before) in pairs if now is not before}
        if reading is not None and not self._confusion:  # nothing reads them again, so vmap need not stack them
            output = target = None
        return Computed(assigned, measured, output, target, reading)

    def _read_apart(self, totals: Totals, row: tuple[Any, Measured, Any, Any], known: Reading | None = None) -> None:
        weights, measured, output, target = row
        meter = Meter(self._metrics)
        if known is None:
            with self._slots.holding(weights), torch.no_grad():
                known = meter.read(self._model.module, output, target, measured)
        meter.add(known)
        totals.add(meter.totals())
        if self._confusion:
            totals.add_confusion(output, target)
