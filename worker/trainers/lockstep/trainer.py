"""The lockstep trainer. It cuts a group into stacks, and trains each stack's clients in batched passes.

Whatever goes wrong in a stack, its clients are trained again one by one. That finds the client that is at fault,
and gives the same result on every worker.

Under client-level privacy, a client's delta must not depend on who shares its stack, beyond rounding. So there each
client gets exactly the random numbers that it would get alone, and a stack whose passes draw any trains one by one.
"""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from fedloom.aggregation.sums import total_weight, weight_of
from fedloom.algorithm import has_correction
from fedloom.correction import Correction, check_correction
from fedloom.errors import FedloomError, Interrupted
from fedloom.evaluation.metrics import Totals
from fedloom.model import optimizers, torch_private
from fedloom.model.batched import signature
from fedloom.model.loader import Loader
from fedloom.model.seeding import derive, seed_all
from fedloom.model.streams import seeded
from fedloom.model.tensors import Tensors, is_finite, under
from fedloom.model.vmap_rules import UnbatchableError
from fedloom.protos import control_pb2 as pb
from fedloom.task import is_built_in
from fedloom.transport.channel import Disconnected
from fedloom.worker.trainers.capture import CompileError
from fedloom.worker.trainers.client import LocalClient, tolerate_single_values
from fedloom.worker.trainers.lockstep import limits, rehearsal, shared, steps
from fedloom.worker.trainers.lockstep.draws import without_draws
from fedloom.worker.trainers.lockstep.feed import Feed, StackedBatch
from fedloom.worker.trainers.lockstep.stack import Stack
from fedloom.worker.trainers.lockstep.stepping import Stepper
from fedloom.worker.trainers.lockstep.traces import Traces
from fedloom.worker.trainers.serial import Trainer, needs_only_delta
from fedloom.worker.work import ClientGroup, MeanDelta, PreparedClient, StackedDeltas, Trained

log = logging.getLogger("fedloom")


class _TrainedStack(NamedTuple):
    stack: Stack
    #: Each row's correction.
    corrections: list[Correction]


class LockstepTrainer(Trainer):
    validates_together = True
    #: Whether a small client's batches are all loaded before the next client's, even if the master does not ask.
    loads_ahead = False
    #: Whether each client drops what it would drop alone.
    _own_dropout = False

    @contextmanager
    def starting(self, tensors: Tensors) -> Iterator[Tensors]:
        with super().starting(tensors):
            yield tensors
        self._widths: dict[str, limits.Widths] = {}
        self._warned: set[str] = set()
        self._loader = Loader(self.context.task, self.model.device)
        self._needs_only_delta = needs_only_delta(self.plan, self.model)
        self._traces = Traces(self.context, self.algorithm)
        self._rehearse()

    @property
    def _forbids_draws(self) -> bool:
        """Whether each client must get exactly the random numbers that it would get alone."""
        return self.plan.private

    @cached_property
    def _seeds_algorithm(self) -> bool:
        """No built-in algorithm draws a number around a client's steps."""
        return self._forbids_draws and not is_built_in(type(self.algorithm))

    def _watching_draws(self) -> AbstractContextManager[None]:
        return without_draws(self.context) if self._forbids_draws else nullcontext()

    def _rehearse(self) -> None:
        findings = rehearsal.examine(self.workload, self.context)
        if findings.obstacle:
            raise limits.refusal(findings.obstacle)
        self._may_share = findings.may_share and self.needs_only_mean_delta

    def _warn_once(self, reason: str) -> None:
        if reason not in self._warned:
            self._warned.add(reason)
            log.warning("client.lockstep trains some clients one by one, since %s", reason)

    def train(self, group: ClientGroup) -> Iterator[Trained]:
        ids = group.work.clients
        feed = Feed(self._loader, self.model.device, self._own_dropout)
        may_share = self._may_share and shared.may_share(self.context, group.work.round)
        # Two stacks fill side by side. The key says whether a stack's clients share the global weights.
        waiting: dict[bool, list[PreparedClient]] = {False: [], True: []}
        sizes: dict[bool, int] = {}
        for place, id in enumerate(ids):
            prepared = group.prepare(id)
            if prepared:
                with group.guard(prepared.report):
                    sharing = may_share and self._needs_no_weights(prepared)
                    if sharing not in sizes:
                        sizes[sharing] = _even_size(len(ids) - place, self._width(prepared, sharing))
                    if sizes[sharing] > 1 and (group.work.announce or self.loads_ahead):
                        feed.load_ahead(prepared)
                    waiting[sharing].append(prepared)
            del prepared
            is_last = place == len(ids) - 1
            for sharing, clients in waiting.items():
                if clients and (is_last or len(clients) == sizes[sharing]):
                    yield from self._train_together(clients, sharing, feed, group)
                    clients.clear()

    def _needs_no_weights(self, prepared: PreparedClient) -> bool:
        """Whether the client takes a single step that its correction leaves alone. A first step feels no pull."""
        if len(prepared.batch_plan.steps) != 1:
            return False
        if not has_correction(self.algorithm):
            return True
        correction = self._correction(prepared.client.fresh_copy())
        return correction.shift is None and correction.sums is None

    def _correction(self, client: LocalClient) -> Correction:
        return check_correction(self.algorithm.gradient_correction(client), self.model)

    def _width(self, prepared: PreparedClient, sharing: bool) -> int:
        """How many clients with batches like this one's fit in a stack."""
        loaded = limits.first_batch(self.context, prepared.client.data, prepared.batch_plan)
        try:
            kind = signature(loaded.batch)
            if kind not in self._widths:
                self.load_global()
                self._widths[kind] = limits.widths(self.context, loaded)
        except Exception as error:  # The client's own training will tell whether the fault is its own.
            if torch_private.is_out_of_memory(error):
                raise
            return 1
        width = self._widths[kind].shared if sharing else self._widths[kind].stacked
        if width == 1:
            self._warn_once("the model and its batches are too large to gain from it")
        return width

    def _train_together(
        self, clients: list[PreparedClient], sharing: bool, feed: Feed, group: ClientGroup
    ) -> Iterator[Trained]:
        if len(clients) == 1:
            yield from self.train_guarded(clients[0], group)
            return
        # Those with the most steps come first, so that the rows still in training are always the first ones.
        rows = sorted(clients, key=lambda one: (-len(one.batch_plan.steps), -one.client.examples))
        trained: _TrainedStack | Tensor | None = None
        try:
            trained = self._train_rows(rows, sharing, feed)
        except (Disconnected, Interrupted, CompileError):
            raise
        except (Exception, SystemExit) as error:
            # Falling back would make the result depend on the worker, since another might have had enough memory.
            if torch_private.is_out_of_memory(error):
                raise FedloomError(
                    f"{len(clients)} clients in lockstep ran out of memory in round {group.work.round}. "
                    "Lower cluster.group_size, set client.lockstep: false, or put fewer workers on the device."
                ) from error
            reason = limits.reason_of(error)
        if trained is None:
            yield from self._train_one_by_one(clients, reason, group)
        elif isinstance(trained, _TrainedStack):
            row_of = {prepared.client.id: row for row, prepared in enumerate(rows)}
            if self._needs_only_delta:
                self.model.checked_runs()
                deltas = trained.stack.deltas()[[row_of[prepared.client.id] for prepared in clients]]
                if is_finite(deltas):  # or else the executor finds the client at fault
                    yield StackedDeltas(clients, deltas)
                    return
            for prepared in clients:
                with group.guard(prepared.report):
                    self._make_resident(prepared.client, trained, row_of[prepared.client.id])
                if prepared.report.outcome != pb.ClientReport.RAISED:
                    yield prepared
        else:
            yield MeanDelta(clients, trained)

    def _train_one_by_one(
        self, clients: list[PreparedClient], reason: str, group: ClientGroup
    ) -> Iterator[PreparedClient]:
        for prepared in clients:
            fresh = self.new_client(prepared.client.data, prepared.batch_plan, prepared.stored, group.master)
            yield from self.train_guarded(prepared._replace(client=fresh), group)
        if all(prepared.report.outcome == pb.ClientReport.DONE for prepared in clients):
            self._warn_once(reason)  # no client was at fault, so the batching was

    def _make_resident(self, client: LocalClient, trained: _TrainedStack, row: int) -> None:
        """Leave the resident model and the client as the serial trainer would."""
        trained.stack.give(row)
        if "optimizer" in vars(client):
            steps.move_to(client.optimizer, self.model.trained)
            self.model.set_training(True)
        if self._seeds_algorithm:  # with the seed of its last step, from which it would go on drawing
            seed_all(derive(client.seed, client.steps - 1), self.model.device)
        self.algorithm.after_corrected_steps(client, trained.corrections[row])

    def _train_rows(self, rows: Sequence[PreparedClient], sharing: bool, feed: Feed) -> _TrainedStack | Tensor:
        """Gives the clients' weights, or their mean delta if the job needs no more."""
        model = self.model
        seed = rows[0].batch_plan.seed
        seed_all(seed, model.device)
        self.load_global()
        model.set_training(True)
        totals = [Totals() for _ in rows]
        for prepared, own in zip(rows, totals, strict=True):
            prepared.client.reported = own
            prepared.client.watch_message()
        self._traces.begin_stack(rows[0].client.round)
        has_single = any(prepared.batch_plan.has_single() for prepared in rows)
        trained: _TrainedStack | Tensor
        with tolerate_single_values(model.module, has_single), seeded(self.context.streams, seed):
            trained = self._take_shared_step(rows, feed, totals) if sharing else self._take_steps(rows, feed, totals)
        if isinstance(trained, _TrainedStack) and self.needs_only_mean_delta:
            model.checked_runs()
            trained = trained.stack.mean_delta(self._shares(rows))
        for prepared in rows:
            prepared.client.steps = len(prepared.batch_plan.steps)
            prepared.client.clipped_at = prepared.client.steps
        # A kernel may multiply a neighbour's values by zero, which leaves them out only if they are finite.
        tensors = trained.stack.parameters if isinstance(trained, _TrainedStack) else [trained]
        losses = sum(own.sums["loss"] for own in totals)
        if not all(map(is_finite, tensors)) or not math.isfinite(losses):
            raise UnbatchableError("their values were not finite together")
        return trained

    def _shares(self, rows: Sequence[PreparedClient]) -> list[float]:
        """Each client's share of the stack's mean."""
        weights = [weight_of(self.plan.weighting, prepared.client.examples, score=0) for prepared in rows]
        whole = total_weight(weights)
        return [weight / whole for weight in weights]

    def _report_step(self, rows: Sequence[PreparedClient], step: int) -> None:
        # Without `log.every`, one report is enough to show progress, and to notice a lost connection.
        reporting = rows if self.job.log.every else rows[:1]
        for prepared in reporting:
            prepared.client.stepped_to(step)

    def _take_shared_step(self, rows: Sequence[PreparedClient], feed: Feed, totals: Sequence[Totals]) -> Tensor:
        (parts,) = feed.steps(rows)
        shared.mean_gradient(self.context, rows, parts, self._shares(rows), totals, self._watching_draws)
        optimizers.step(rows[0].client.optimizer)
        self._report_step(rows, 1)
        return self.model.changes(self.message)["parameters"]

    def _take_steps(self, rows: Sequence[PreparedClient], feed: Feed, totals: Sequence[Totals]) -> _TrainedStack:
        model, settings = self.model, self.job.client
        stack = Stack(self.context, len(rows))
        each = []
        for row, prepared in enumerate(rows):
            prepared.client.state = under("algorithm", prepared.stored)
            if model.layout.entries["local"]:
                self.personal.load_local(prepared.stored)
                stack.take(row)
            if self._seeds_algorithm and has_correction(self.algorithm):
                seed_all(prepared.client.seed, model.device)
            each.append(self._correction(prepared.client))
        corrections = steps.Corrections(stack, model.layout, self.message.get("parameters"), each)
        optimizer = self._optimizer(stack, rows)
        has_momentum = isinstance(optimizer, steps.Sgd) and optimizer.momentum
        velocities = [torch.zeros_like(parameter) for parameter in stack.parameters] if has_momentum else []
        rate = torch.tensor(rows[0].client.lr, dtype=model.layout.dtype()).to(model.device)
        state = steps.StepState(
            stack.tensors, velocities, corrections.shifts, corrections.sums, corrections.starts, rate
        )
        adjustment = steps.Adjustment(settings.clip, corrections.pull, bool(state.shifts), bool(state.sums))
        stepper = Stepper(stack, state, adjustment, totals, self._traces)
        for step, parts in enumerate(feed.steps(rows)):
            untraced = partial(self._drawing_as, rows, step)
            if isinstance(optimizer, steps.Sgd):
                stepper.descend(optimizer, parts, untraced)
            else:
                stepper.step_with(optimizer, parts, untraced)
            self._report_step(rows[: parts[-1].rows.stop], step + 1)
        corrections.hand_back()
        return _TrainedStack(stack, each)

    @contextmanager
    def _drawing_as(self, rows: Sequence[PreparedClient], step: int, part: StackedBatch) -> Iterator[None]:
        seed_all(derive(rows[part.rows.start].batch_plan.seed, step), self.model.device)
        with self._watching_draws():
            yield

    def _optimizer(
        self, stack: Stack, rows: Sequence[PreparedClient]
    ) -> steps.Sgd | steps.OneOptimizer | steps.OwnOptimizers:
        first, settings = rows[0].client, self.job.client
        spec = settings.optimizer_at(first.round)
        # A user's methods may read the client's optimizer after its steps.
        unread = is_built_in(self.algorithm.upload) and is_built_in(self.algorithm.after_corrected_steps)
        if spec.name in optimizers.ELEMENTWISE and settings.state == "reset" and unread:
            return steps.Sgd.of(spec) or steps.OneOptimizer(stack, spec, first.lr)
        own = steps.OwnOptimizers(stack, spec, first.lr)
        for prepared, optimizer in zip(rows, own.each, strict=True):
            prepared.client.optimizer = optimizer
            self.optimizer_state.before(prepared.client, prepared.stored)
        return own


def _even_size(clients: int, widest: int) -> int:
    """The size that spreads these clients evenly over the fewest stacks."""
    stacks = math.ceil(clients / widest)
    return math.ceil(clients / stacks)
