"""The trainer for `client.lockstep: auto`. It batches what its trial has shown to be right, and the rest is plain.

Each decision here follows from the job, the trial and the clients of one group, so every worker takes the same.
"""

import logging
from collections.abc import Iterator

from torch import Tensor

from fedloom.model.loader import Loaded
from fedloom.worker.trainers.lockstep import choice, limits
from fedloom.worker.trainers.lockstep.feed import Feed
from fedloom.worker.trainers.lockstep.stack import Stack
from fedloom.worker.trainers.lockstep.trainer import LockstepTrainer
from fedloom.worker.trainers.serial import Trainer
from fedloom.worker.work import ClientGroup, PreparedClient, Trained

log = logging.getLogger("fedloom")


class AutoTrainer(LockstepTrainer):
    validates_together = False  # no trial has covered evaluation
    loads_ahead = True  # a data set may keep one client's file open, or in a cache
    found = choice.LockstepChoice(0)

    @property
    def _forbids_draws(self) -> bool:
        return True

    def _rehearse(self) -> None:
        """That waits until the master asks for it."""

    def try_lockstep(self) -> None:
        self.found = choice.choose(self.workload, self.plan, self.context)
        self.group_width = self.found.width
        self._may_share = self.found.may_share
        self._own_dropout = self.found.own_dropout
        if self.found.reason:
            self._warn_once(self.found.reason)
        elif self.plan.private:
            self._starting_weights = Stack(self.context, 1)
            #: By the form of a batch, whether its blind trial has passed.
            self._passed: dict[str, bool] = {}

    def _warn_once(self, reason: str) -> None:
        log.debug("clients train one by one, since %s", reason)

    def train(self, group: ClientGroup) -> Iterator[Trained]:
        if group.work.batched and self.found.width > 1 and len(group.work.clients) > choice.FEWEST_IN_A_PASS:
            return super().train(group)
        return Trainer.train(self, group)

    def _width(self, prepared: PreparedClient, sharing: bool) -> int:
        if not (sharing or self.found.may_stack):
            return 1
        if self.plan.private and not self._has_passed(prepared):  # not even a pass that measures may run before that
            return 1
        width = super()._width(prepared, sharing)
        return min(width, self.found.width) if width >= choice.NARROWEST_STACK else 1

    def _train_together(
        self, clients: list[PreparedClient], sharing: bool, feed: Feed, group: ClientGroup
    ) -> Iterator[Trained]:
        if len(clients) == 1 or self._may_batch(clients):
            yield from super()._train_together(clients, sharing, feed, group)
            return
        for prepared in clients:
            yield from self.train_guarded(prepared, group)

    def _may_batch(self, clients: list[PreparedClient]) -> bool:
        sizes = [prepared.client.examples for prepared in clients]
        if choice.clients_in_a_pass(sizes, self.job.client.batch_size) < choice.FEWEST_IN_A_PASS:
            return False
        return not self.plan.private or all(map(self._has_passed, clients))

    def _has_passed(self, prepared: PreparedClient) -> bool:
        """Whether batches of this client's form pass a trial that sees no client's values."""
        data = prepared.client.data
        try:
            if self._loader.slices(data):
                columns: list[Tensor] = list(data.tensors)
                form = repr([(column.shape[1:], column.dtype) for column in columns])
                like = Loaded(columns, len(data))
            else:
                like = limits.first_batch(self.context, data, prepared.batch_plan)
                form = choice.form_of(like)
        except Exception:  # its own training will report that
            return False
        if form not in self._passed:
            self.load_global()  # so that the next client does not take the starting weights for the global ones
            self._starting_weights.give(0)
            self._passed[form] = choice.passes_blind_trial(self.context, like)
        return self._passed[form]
