"""The trainer for `privacy.unit: example` or `person`: the serial one, with the gradients of DP-SGD.

It draws no secret of its own. The rule in `worker/budget.py` pays for each client's round, and gives the client the key
from which its batches and its noise follow.
"""

import itertools
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch import Tensor

from fedloom.dpsgd import rules, samples
from fedloom.dpsgd.spending import DpSgd
from fedloom.errors import user_code
from fedloom.model.flat import FlatModel
from fedloom.model.tensors import Tensors
from fedloom.plan import Plan
from fedloom.task import is_built_in
from fedloom.worker.job import Workload
from fedloom.worker.trainers.batch_plan import BatchPlan
from fedloom.worker.trainers.client import LocalClient
from fedloom.worker.trainers.private_client import PrivateClient
from fedloom.worker.trainers.private_scaling import NoisyScaling
from fedloom.worker.trainers.private_trial import TaskTrial, TrialClient, TrialEnded
from fedloom.worker.trainers.serial import Trainer
from fedloom.worker.work import MasterProxy

_TRIED_CLIENTS = 4
_TRIED_EXAMPLES = 64

log = logging.getLogger("fedloom")


class PrivateTrainer(Trainer):
    def __init__(
        self, workload: Workload, plan: Plan, model: FlatModel, dp_sgd: DpSgd, may_try_real_examples: bool
    ) -> None:
        super().__init__(workload, plan, model)
        self.dp_sgd = dp_sgd
        self._may_try_real_examples = may_try_real_examples
        #: The padding row of each embedding that has one, by the parameter's id. Those rows get no noise.
        self.padding_rows: dict[int, int] = {}
        self._scaling = NoisyScaling(self.context)
        dp_sgd.scaled_columns = self._scaling.columns
        self._tried_round = 0
        self._warned: set[str] = set()

    @contextmanager
    def starting(self, tensors: Tensors) -> Iterator[Tensors]:
        built_weights = [parameter.detach().clone() for parameter in self.model.trained]
        with super().starting(tensors):
            yield tensors
        rules.check_layers(self.model.module)
        # The trial's verdict has no noise, so it must not depend on weights that the master has chosen.
        with user_code("trying the task on single examples"), self._weights_swapped(built_weights):
            self._try_task()

    @contextmanager
    def _weights_swapped(self, weights: list[Tensor]) -> Iterator[None]:
        """Inside, the model has these weights, and `weights` holds the model's."""

        def swap() -> None:
            for parameter, other in zip(self.model.trained, weights, strict=True):
                held = parameter.detach().clone()
                parameter.detach().copy_(other)
                other.copy_(held)

        swap()
        try:
            yield
        finally:
            swap()

    def _try_task(self) -> None:
        """Try it on the first clients that have examples, so that every replica finds the same."""
        built_in = is_built_in(type(self.workload.task))
        with_examples = filter(len, map(self.workload.data, self.workload.ids))
        datasets = list(itertools.islice(with_examples, 1 if built_in else _TRIED_CLIENTS))
        if not datasets:
            return
        trial = TaskTrial(self.context)
        (example,) = samples.read(datasets[0], 1)
        if built_in:  # its loss is known to be a mean over examples, and every example takes the same path
            self.padding_rows = trial.padding_rows(example)
        elif self._may_try_real_examples:
            per_client = _TRIED_EXAMPLES // len(datasets)
            trial.on_real([one for data in datasets for one in samples.read(data, per_client)])
            self.padding_rows = trial.padding_rows(example)
        else:
            trial.on_made_up(example)
            for made_up in samples.made_up(example):
                self.padding_rows = self.padding_rows or trial.padding_rows(made_up[0])

    def new_client(self, data: Any, batch_plan: BatchPlan, stored: Tensors, master: MasterProxy) -> LocalClient:
        self._try_extra_loss(batch_plan, stored, master)
        return PrivateClient(self.context, self.dp_sgd, self.message, data, batch_plan, master.tick, self.padding_rows)

    def _try_extra_loss(self, batch_plan: BatchPlan, stored: Tensors, master: MasterProxy) -> None:
        """Try it once in every round, since an extra loss may act only from the second round on."""
        if not self.context.extra_loss or self._tried_round == batch_plan.round:
            return
        data = self.workload.data(batch_plan.client)
        client = TrialClient(self.context, self.dp_sgd, self.message, data, batch_plan, master.tick, {})
        client.begin(b"")
        with suppress(TrialEnded):
            super().train_client(client, batch_plan, _copied(stored))
        self._tried_round = batch_plan.round

    def take_steps(self, client: LocalClient, batch_plan: BatchPlan) -> None:
        if self._scaling.columns and type(client) is PrivateClient:  # a trial has paid nothing
            if client.round == 1:
                cost = self.dp_sgd.scaling_cost(client.examples)
                self._scaling.add(self.workload.data(client.id), cost, client.key_for("scaling"))
            else:
                self._scaling.warn_of_unscaled()
        super().take_steps(client, batch_plan)

    def train_client(self, client: LocalClient, batch_plan: BatchPlan, stored: Tensors) -> None:
        assert isinstance(client, PrivateClient)
        super().train_client(client, batch_plan, _copied(stored))  # the client may have to train again
        client.check_buffers()
        if client.dropped and client.id not in self._warned:
            self._warned.add(client.id)
            log.warning(
                "client %r: %d gradients of single %ss in round %d were not finite, and count as zero. Check its "
                "data and the learning rate. Privacy keeps this from the master",
                client.id,
                client.dropped,
                self.dp_sgd.settings.unit,
                client.round,
            )


def _copied(stored: Tensors) -> Tensors:
    return {name: tensor.clone() for name, tensor in stored.items()}
